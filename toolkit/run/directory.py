"""Locking a run directory, which has one process and one config."""

import json
import platform
from collections.abc import Collection, Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from toolkit.errors import InputError, require
from toolkit.paths import expand_path
from toolkit.run.checkpoints import Checkpoints
from toolkit.run.files import PARTIAL, write_json
from toolkit.run.migrations import is_exported_model, upgrade_settings

SEED_DIRECTORIES = "in subfolders"
_CONFIG, _LOCK = "config.json", ".lock"
_PACKAGES = ("successor-toolkit", "jax", "jaxlib", "equinox", "optax", "numpy")
_MODEL_KEYS = ("components", "spec")  # `record_model` adds these to the settings
_MAX_RELATIVE_PATH = 100  # characters, of any file in a run


def read_config(directory: str | Path) -> dict[str, Any]:
    """Read the settings in a run's config.json.

    Args:
        directory: The run directory.

    Returns:
        The settings, without the package versions. Lists become tuples, as in configs.

    Raises:
        InputError: `directory` is not a run directory.
    """
    directory = expand_path(directory)
    try:
        saved = _decode_json((directory / _CONFIG).read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{directory} is not a run directory: {error}") from error
    require(
        isinstance(saved, dict) and "packages" in saved,
        f"{directory} is not a run directory: its {_CONFIG} is another program's",
    )
    return {name: value for name, value in saved.items() if name != "packages"}


def has_seed_directories(config: Mapping[str, Any]) -> bool:
    """Whether `config`, from `read_config`, is that of a directory with one run for each seed."""
    return config.get("seeds") == SEED_DIRECTORIES


def lock_run_directory(
    directory: Path, config: Mapping[str, Any], free: Collection[str], record: bool
) -> BaseFileLock:
    """Create and lock a run directory.

    Args:
        directory: The run directory.
        config: The run's JSON-serialisable settings.
        free: Dotted names of settings that may change, since they do not affect training.
        record: Whether to write `config` and the package versions to config.json.

    Returns:
        The acquired lock, which the caller releases.

    Raises:
        InputError: The directory is locked or unwritable, or holds another run or other files.
    """
    lock = FileLock(directory / _LOCK, blocking=False)
    try:
        with suppress(FileNotFoundError):  # fail now if a checkpoint's path would be too long
            (directory / ("x" * _MAX_RELATIVE_PATH)).stat()
        directory.mkdir(parents=True, exist_ok=True)
        _check_settings(
            directory, config, free
        )  # before the lock's file is added to an unrelated directory
        lock.acquire()
        _check_settings(directory, config, free)  # another process may have written it meanwhile
        if record:
            packages = {"python": platform.python_version()} | {
                n: _get_version(n) for n in _PACKAGES
            }
            saved = read_config(directory) if (directory / _CONFIG).exists() else {}
            model = {key: saved[key] for key in _MODEL_KEYS if key in saved}
            write_json(directory / _CONFIG, {**model, **config, "packages": packages})
    except Timeout as error:
        raise InputError(f"another process is running in {directory}") from error
    except OSError as error:
        raise InputError(f"cannot write to the directory {directory}: {error.strerror}") from error
    return lock


def record_model(directory: Path, components: Mapping[str, str], spec: Mapping[str, Any]) -> None:
    """Add to a run's config.json what a loader needs to rebuild its model.

    Args:
        directory: The run directory.
        components: Result of `AbstractComponents.get_names`.
        spec: The sizes of the data or the environment.
    """
    saved = json.loads((directory / _CONFIG).read_bytes())
    config = {key: value for key, value in saved.items() if key not in _MODEL_KEYS}
    model = {"components": dict(components)} if components else {}
    write_json(directory / _CONFIG, config | model | {"spec": dict(spec)})


def write_exported_config(
    run_directory: Path, output_directory: Path, settings: Mapping[str, Any]
) -> None:
    """Write the config.json of an exported model, which marks it as one.

    Args:
        run_directory: The run that it comes from, whose package versions are kept.
        output_directory: The exported model's directory.
        settings: The run's settings, with its `spec`.
    """
    packages = json.loads((run_directory / _CONFIG).read_bytes())["packages"]
    write_json(output_directory / _CONFIG, {**settings, "exported": True, "packages": packages})


def _check_settings(directory: Path, config: Mapping[str, Any], free: Collection[str]) -> None:
    if not (directory / _CONFIG).exists():
        other_files = {path.name for path in directory.iterdir()} - {_LOCK, _CONFIG + PARTIAL}
        require(
            not other_files,
            f"{directory} is not a run directory, and is not empty: choose another",
        )
        return
    saved = read_config(directory)
    require(
        not is_exported_model(saved, directory),
        f"{directory} holds an exported model, which has no optimiser state: open it with "
        "load_policy or load_agent, and train in another directory",
    )
    config = _decode_json(json.dumps(config))
    saved = upgrade_settings(saved, config)
    saved = {name: saved[name] for name in saved if name in config or name not in _MODEL_KEYS}
    saved_settings, new_settings = _flatten_settings(saved), _flatten_settings(config)

    def is_allowed(name: str) -> bool:
        if name.split(".")[-1] == "steps" and name in saved_settings and name in new_settings:
            return new_settings[name] >= min(
                saved_settings[name], _find_saved_step(directory, name.rpartition(".")[0])
            )
        return name in free or saved_settings.get(name) == new_settings.get(name)

    changes = [
        f"{n} ({saved_settings.get(n)} there, {new_settings.get(n)} here)"
        for n in saved_settings | new_settings
        if not is_allowed(n)
    ]
    require(
        not changes,
        f"{directory} holds a run with other settings, so choose another directory: "
        + ", ".join(changes),
    )


def _get_version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:  # a checkout on PYTHONPATH
        return None


def _find_saved_step(directory: Path, stage: str) -> int:
    """The last saved step of `stage` or, if there is no such stage, the maximum over stages."""
    stages = [*directory.glob("checkpoints/*"), *directory.glob("seed*/checkpoints/*")]
    named = [path for path in stages if path.name == stage]
    return max((step for path in named or stages for step in Checkpoints(path).steps), default=0)


def _decode_json(text: str | bytes) -> Any:
    def freeze(fields: dict[str, Any]) -> dict[str, Any]:
        return {name: tuple(v) if isinstance(v, list) else v for name, v in fields.items()}

    return json.loads(text, object_hook=freeze)


def _flatten_settings(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for name, value in config.items():
        nested = isinstance(value, Mapping)
        flat |= _flatten_settings(value, f"{prefix}{name}.") if nested else {prefix + name: value}
    return flat
