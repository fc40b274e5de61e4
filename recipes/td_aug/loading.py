"""Open the trained stages of a TD-Aug run."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray
from numpy.typing import ArrayLike

from recipes.td_aug import networks
from recipes.td_aug.agent import Policy, as_finite_array, subtract_origin
from recipes.td_aug.algorithm import TDAug
from recipes.td_aug.components import BUILT_IN, Components
from recipes.td_aug.preprocessor import Preprocessor
from toolkit.errors import require
from toolkit.ghm import AtDiscount
from toolkit.nn import Autoencoder, Standardizer
from toolkit.policies import ActionPrior
from toolkit.run import load_agent, load_model, read_run


class Horizon(eqx.Module):
    """A trained horizon model, in the data's units. `vmap` it over a batch.

    Attributes:
        model: The `HorizonModel`, which works on standardised states and actions in [−1, 1].
        normalizer: The state normaliser.
        preprocessor: It encodes frames, and scales actions.
        columns: The entries of a state that the model generates. None means all.
    """

    model: Callable[..., Array]
    normalizer: Standardizer
    preprocessor: Preprocessor
    columns: tuple[int, ...] | None = eqx.field(static=True)

    def __call__(
        self, observation: ArrayLike, action: ArrayLike, *, key: PRNGKeyArray
    ) -> Float[Array, " size"]:
        """Sample a state that lies a geometric number of steps ahead.

        Args:
            observation: A vector, or a uint8 frame.
            action: The action taken there or, with chunks, `chunk` actions.
            key: Random key.

        Returns:
            The state's `columns`. For frames it is a latent state, and if the data had an `origin`,
            it is relative to that.
        """
        observation = subtract_origin(
            as_finite_array("observation", observation), self.preprocessor.origin
        )
        actions = jnp.asarray(as_finite_array("action", action), float).reshape(
            self.preprocessor.chunk, -1
        )
        if self.preprocessor.action_normalizer is not None:
            actions = jax.vmap(self.preprocessor.action_normalizer)(actions)
        state = self.normalizer(self.preprocessor.encode_observation(jnp.asarray(observation)))
        return self.normalizer.select(self.columns).invert(
            self.model(state, actions.ravel(), key=key)
        )


def load_policy(folder: str | Path, components: Components = BUILT_IN) -> Policy:
    """Open the policy in a run's newest checkpoint.

    Args:
        folder: The directory of a run, or of an exported model.
        components: Those that the run was trained with.

    Returns:
        The policy, which takes and returns the data's units.

    Raises:
        InputError: It is not a TD-Aug run, has no policy yet, or has other components.
    """
    return load_agent(TDAug, folder, components)


def load_horizon_model(run_directory: str | Path, components: Components = BUILT_IN) -> Horizon:
    """Open the horizon model of a run that has also saved its policy.

    Args:
        run_directory: The run's directory.
        components: Those that the run was trained with.

    Returns:
        The model, which takes and returns the data's units.
    """
    config, sizes = _read_sizes(run_directory, components)
    require(
        config.has_horizon_model,
        f"{run_directory} has no horizon model: its augment is {config.augment}",
    )
    model = networks.make_horizon_model(config, *sizes, components, key=jax.random.key(0))
    model, normalizer = _restore_stage(run_directory, "horizon", model, sizes[0])
    if config.augment == "tdhc":
        model = AtDiscount(model, config.get_chunk_discount(config.discount))
    preprocessor = load_policy(run_directory, components).preprocessor
    if preprocessor.encoder is not None:  # Contrastive RL's policy has a separate encoder
        preprocessor = replace(
            preprocessor, encoder=load_autoencoder(run_directory, components).encoder
        )
    return Horizon(model, normalizer, preprocessor, config.imagined_columns)


def load_prior(
    run_directory: str | Path, components: Components = BUILT_IN
) -> tuple[ActionPrior, Standardizer]:
    """Open the action prior of a run.

    Args:
        run_directory: The run's directory.
        components: Those that the run was trained with.

    Returns:
        The prior, which samples a flat chunk of actions in [−1, 1], and the normaliser of
        its state.
    """
    config, sizes = _read_sizes(run_directory, components)
    prior = networks.make_prior(config.prior, *sizes, components, key=jax.random.key(0))
    return _restore_stage(run_directory, "prior", prior, sizes[0])


def load_autoencoder(run_directory: str | Path, components: Components = BUILT_IN) -> Autoencoder:
    """Open the autoencoder of a run on frames.

    Args:
        run_directory: The run's directory.
        components: Those that the run was trained with.

    Returns:
        The autoencoder.
    """
    config, sizes = _read_sizes(run_directory, components)
    model = networks.make_autoencoder(config.autoencoder, components, key=jax.random.key(0))
    return _restore_stage(run_directory, "autoencoder", model, sizes[0])[0]


def _read_sizes(run_directory: str | Path, components: Components) -> tuple[Any, tuple[int, int]]:
    """The run's config, and the lengths of a state and of a chunk of actions."""
    config, spec, _ = read_run(TDAug, run_directory, components)
    has_frames = len(spec.observation_shape) > 1
    state_size = config.autoencoder.size if has_frames else spec.observation_shape[0]
    return config, (state_size, config.chunk * spec.action_size)


def _restore_stage(
    run_directory: str | Path, stage: str, model: Any, state_size: int
) -> tuple[Any, Standardizer]:
    template = networks.NormalizedModel(model, Standardizer.identity(state_size))
    restored = load_model(run_directory, stage, template)
    return restored.model, restored.normalizer
