"""The stage that learns a latent space for frames (the paper's Section 6.2)."""

from dataclasses import replace
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, PRNGKeyArray

from recipes.configs.td_aug_stages import AutoencoderConfig
from recipes.td_aug.components import BUILT_IN, Components, FrameEncoder
from recipes.td_aug.networks import NormalizedModel, make_autoencoder, make_optimizer
from toolkit.data import Trajectories
from toolkit.nn import Decoder, Standardizer
from toolkit.run import Stage, TrainState, init_train_state, minimize_loss, spread

ENCODING_BATCH_SIZE = 64


class Pixels(NamedTuple):
    """The frames that a dataset of latent states encodes, and their decoder.

    Attributes:
        config: The autoencoder's settings.
        data: The dataset, with frames as observations.
        decoder: The trained decoder.
    """

    config: AutoencoderConfig
    data: Trajectories
    decoder: Decoder

    @property
    def decode(self) -> Partial:
        """From a state to a uint8 frame."""
        return Partial(_decode, self.decoder)


def autoencoder_stage(
    settings: AutoencoderConfig,
    data: Trajectories,
    *,
    components: Components = BUILT_IN,
    key: PRNGKeyArray,
) -> Stage:
    """Build the stage that learns to reconstruct frames.

    Args:
        settings: The autoencoder's settings.
        data: A dataset of uint8 frames.
        components: Factories that replace the built-in parts.
        key: Random key.

    Returns:
        A stage whose state's `model` is a `NormalizedModel` of an `Autoencoder`.
    """
    optimizer = make_optimizer(settings)

    def update(state: TrainState, data: Trajectories, key: PRNGKeyArray) -> tuple[TrainState, dict]:
        frames = data.observations[spread(data.sample_rows(settings.batch_size, key=key))]
        return minimize_loss(
            state, lambda trained: jax.vmap(trained.model.loss)(frames).mean(), optimizer
        )

    init_key, key = jax.random.split(key)
    model = make_autoencoder(settings, components, key=init_key)
    state = init_train_state(
        NormalizedModel(model, Standardizer.identity(settings.size)), optimizer
    )
    return Stage(update, state, data, settings.steps, key)


def encode_frames(encoder: FrameEncoder, data: Trajectories) -> Trajectories:
    """Encode a dataset's frames.

    Args:
        encoder: The map from a frame to a latent state.
        data: A dataset of uint8 frames.

    Returns:
        The dataset, with latent states as observations.
    """
    return replace(data, observations=_encode(encoder, data.observations))


@eqx.filter_jit
def _encode(encoder: FrameEncoder, frames: Array) -> Array:
    indices = jnp.arange(len(frames))  # mapping over the frames themselves would copy them all
    return jax.lax.map(lambda row: encoder(frames[row]), indices, batch_size=ENCODING_BATCH_SIZE)


def _decode(decoder: Decoder, state: Array) -> Array:
    return jnp.rint(jnp.clip(decoder(state), 0, 255)).astype(jnp.uint8)
