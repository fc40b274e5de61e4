"""Open a run's trained model, and export it without the rest of the training state."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from shutil import rmtree
from typing import Any

import jax

from toolkit.data import EnvironmentSpec
from toolkit.errors import InputError, require
from toolkit.paths import expand_path
from toolkit.run.algorithm import AbstractAlgorithm
from toolkit.run.checkpoints import Checkpoints
from toolkit.run.components import AbstractComponents
from toolkit.run.directory import has_seed_directories, read_config, write_exported_config
from toolkit.run.migrations import upgrade_arrays, upgrade_settings, upgrade_spec
from toolkit.run.optimization import TrainState


def load_agent[Agent](
    algorithm: type[AbstractAlgorithm[Agent]],
    run_directory: str | Path,
    components: AbstractComponents | None = None,
) -> Agent:
    """Open the agent in the newest checkpoint of a run, or of an exported model.

    Args:
        algorithm: The class of the method that trained it.
        run_directory: The directory of one seed's run, or of an exported model.
        components: The custom components that the run was trained with, if any.

    Returns:
        The `model` of the last stage's `TrainState`.

    Raises:
        InputError: The run is another method's, has no checkpoint yet, or has other components.
    """
    config, spec, stage = read_run(algorithm, run_directory, components)
    template = algorithm.init_agent(config, spec, components, key=jax.random.key(0))
    return load_model(run_directory, stage, template)


def read_run(
    algorithm: type[AbstractAlgorithm],
    run_directory: str | Path,
    components: AbstractComponents | None = None,
) -> tuple[Any, EnvironmentSpec, str]:
    """Read what is needed to rebuild a run's models.

    Args:
        algorithm: The class of the method that trained it.
        run_directory: The directory of one seed's run, or of an exported model.
        components: The custom components that the run was trained with, if any.

    Returns:
        The run's config, the spec of its data or environment, and the name of its last stage.

    Raises:
        InputError: The run is another method's, or has other components.
    """
    settings, saved_spec = _read_settings(expand_path(run_directory))
    require(
        saved_spec["method"] == algorithm.name,
        f"{run_directory} holds a run of {saved_spec['method']}, not of {algorithm.name}",
    )
    components = components or AbstractComponents()
    require(
        isinstance(components, AbstractComponents),
        f"components must be the method's Components; got a {type(components).__name__}",
    )
    components.check_saved(settings, run_directory)
    names = {field.name for field in fields(EnvironmentSpec)} & saved_spec.keys()
    spec = EnvironmentSpec(**{name: saved_spec[name] for name in names})
    return algorithm.restore_config(settings), spec, saved_spec["stage"]


def load_model[Model](run_directory: str | Path, stage: str, template: Model) -> Model:
    """Open the model of any stage.

    Args:
        run_directory: The directory of one seed's run.
        stage: Name of a stage whose state is a `TrainState`.
        template: An untrained model of the same structure.

    Returns:
        `template`, with the arrays of the stage's newest checkpoint.
    """
    checkpoints = Checkpoints.of(run_directory, stage)
    require(
        checkpoints.steps or not read_config(run_directory).get("exported"),
        f"{run_directory} is an exported model, which has no stage '{stage}': open its run instead",
    )
    return checkpoints.restore(TrainState(template)).model


def export_model(run_directory: str | Path, output_directory: str | Path) -> None:
    """Copy a run's config and its agent, without the optimiser state, target model and buffers.

    Args:
        run_directory: The directory of one seed's run.
        output_directory: The directory to create, which `load_agent` then opens.
    """
    run_directory, output_directory = expand_path(run_directory), expand_path(output_directory)
    settings, spec = _read_settings(run_directory)
    require(not output_directory.exists(), f"{output_directory} exists already")
    step, arrays = Checkpoints.of(run_directory, spec["stage"]).read_newest()
    arrays = upgrade_arrays(arrays, {})
    model = {name: array for name, array in arrays.items() if name.split(".")[0] == "model"}
    require(model, f"the stage '{spec['stage']}' of {run_directory} holds no TrainState")
    try:
        Checkpoints.of(output_directory, spec["stage"]).save(step, model)
        write_exported_config(run_directory, output_directory, settings | {"spec": spec})
    except OSError as error:
        rmtree(output_directory, ignore_errors=True)
        raise InputError(f"cannot write {output_directory}: {error.strerror or error}") from error


def _read_settings(run_directory: Path) -> tuple[dict[str, Any], Mapping[str, Any]]:
    saved = read_config(run_directory)
    require(
        not has_seed_directories(saved),
        f"{run_directory} holds several seeds: name one seed's subdirectory",
    )
    spec = upgrade_spec(saved, run_directory)
    require(spec, f"{run_directory} holds no policy or agent: no method has trained in it")
    return upgrade_settings(saved, {}), spec or {}
