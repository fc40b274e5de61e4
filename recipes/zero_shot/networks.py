"""The method's networks, and the layout of their inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, PRNGKeyArray

from recipes.configs.zero_shot import ZeroShotConfig
from recipes.zero_shot.components import BUILT_IN, Components
from toolkit.context import ContextModel
from toolkit.imitation import Discriminator
from toolkit.nn import Pooling, normalize, with_precision
from toolkit.novelty import RND
from toolkit.policies import DeterministicPolicy
from toolkit.run.components import measure_output_size
from toolkit.sf import TDJEPA, AbstractBFM, ForwardBackward, SuccessorHead


@dataclass(frozen=True)
class Layout:
    """The sizes of an observation's parts, and of an action.

    Attributes:
        observation_size: Length of an observation.
        action_size: Length of an action.
        privileged: If above 0, the critics read this many leading columns, and the actor the rest.
        described: If above 0, tasks and motions depend on only this many leading columns.
        context_target_size: If above 0, the context predicts the changes of only this many columns,
            which follow the `described` ones.
    """

    observation_size: int
    action_size: int
    privileged: int = 0
    described: int = 0
    context_target_size: int = 0

    @property
    def state_size(self) -> int:
        """The number of leading columns that the critics read."""
        return self.privileged or self.observation_size

    @property
    def described_size(self) -> int:
        """The number of leading columns that tasks and motions depend on."""
        return self.described or self.state_size

    @property
    def change_size(self) -> int:
        """The number of columns whose changes the context predicts."""
        return self.context_target_size or self.state_size

    @property
    def change_columns(self) -> slice:
        """The columns whose changes the context predicts."""
        first = self.described if self.context_target_size else 0
        return slice(first, first + self.change_size)


class Networks(eqx.Module):
    """All the weights. `bonus_critic` is the critic of `rnd`'s or the `discriminator`'s reward."""

    actor: DeterministicPolicy
    bfm: AbstractBFM | None
    bonus_critic: SuccessorHead | None
    rnd: RND | None
    discriminator: Discriminator | None
    context: ContextModel | None
    observation_encoder: Callable[[Array], Array] | None = None


def _normalized_relu(x: Array) -> Array:
    """With a smooth activation, the features start linear, and orthonormality keeps them so."""
    return jax.nn.relu(normalize(x))


def make_networks(
    config: ZeroShotConfig, layout: Layout, key: PRNGKeyArray, components: Components = BUILT_IN
) -> Networks:
    """Build the networks that `config` uses.

    Args:
        config: The method's settings.
        layout: The sizes of an observation's parts, and of an action.
        key: Random key.
        components: Factories that replace the built-in parts.

    Returns:
        The untrained networks, at `config.precision`. Unused ones are None.
    """
    keys, hidden = jax.random.split(key, 7), (config.width, config.width)
    state, action, task = layout.state_size, layout.action_size, config.task_size
    context_size = config.context.size if config.context_objective else 0
    observed_size = layout.observation_size - layout.privileged
    task_input_size = layout.described_size
    encoder = None
    if components.observation_encoder is not None:
        encoder = components.observation_encoder(state, key=jax.random.fold_in(key, 7))
        state = observed_size = task_input_size = measure_output_size(encoder, state)
    input_size = observed_size + config.history * (observed_size + action) + context_size + task
    sizes = state + context_size, action, task

    bfm = bonus_critic = rnd = discriminator = context = None
    if components.bfm is not None:
        bfm = components.bfm(*sizes, task_inputs=task_input_size, key=keys[0])
    elif config.bfm:
        shared: dict[str, Any] = {
            "width": config.width,
            "encoder_width": config.encoder_width,
            "key": keys[0],
        }
        shared |= {"task_inputs": task_input_size, "orthonormality": config.orthonormality}
        shared["encoder_activation"] = _normalized_relu
        bfm = (
            ForwardBackward(*sizes, **shared)
            if config.bfm == "fb"
            else TDJEPA(*sizes, **shared, latent_size=config.encoder_width)
        )
    if config.bonus_weight:
        bonus_critic = SuccessorHead(*sizes, output_size=1, width=config.width, key=keys[1])
    if config.curiosity:
        rnd = RND(task_input_size, key=keys[2])
    if config.imitation:
        discriminator = Discriminator(task_input_size + task, hidden, key=keys[3])
    if config.context_objective:
        context = ContextModel(
            (components.context_sequence or Pooling)(config.context.width, key=keys[4]),
            state,
            action,
            change_size=layout.change_size,
            context_size=context_size,
            embedding_size=config.context.width,
            hidden=config.context.hidden,
            key=keys[5],
        )
    actor = DeterministicPolicy(input_size, action, hidden, key=keys[6])
    networks = Networks(actor, bfm, bonus_critic, rnd, discriminator, context, encoder)
    return with_precision(networks, config.precision)
