"""Checks and fingerprints of the inputs of training."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from recipes.configs.zero_shot import ZeroShotConfig
from recipes.zero_shot.collection import Rewards
from recipes.zero_shot.components import BUILT_IN, Components
from recipes.zero_shot.simulator import Simulator, get_layout
from toolkit.data import Trajectories
from toolkit.data.scales import has_discrete_actions
from toolkit.data.tables import measure_typical_steps, sample_indices
from toolkit.errors import require
from toolkit.run.environment_fingerprints import fingerprint_environment
from toolkit.run.fingerprints import Fingerprint, fingerprint_arrays

REWARD_PROBES = 1024


def check_inputs(
    config: ZeroShotConfig,
    source: Simulator | Trajectories,
    rewards: Rewards | None,
    components: Components = BUILT_IN,
) -> None:
    """Check that the method can train on `source`.

    Args:
        config: The method's settings.
        source: A simulator to learn from online, or a dataset.
        rewards: Training rewards as a function of an observation (Appendix E.2), or None.
        components: Factories that replace the built-in parts.

    Raises:
        InputError: The settings, the source, the rewards and the components are incompatible.
    """
    require(
        rewards or not config.reward_fraction + config.reward_weight,
        "reward_fraction and reward_weight need training rewards",
    )
    components.check_used({"bfm": config.bfm, "context_sequence": config.context_objective})
    layout = get_layout(source)
    has_parts = layout.privileged or layout.described or layout.context_target_size
    require(
        not (components.observation_encoder and has_parts),
        f"components.observation_encoder requires a layout with no parts; got {layout}",
    )
    has_motions = isinstance(source, Simulator) and source.motions is not None
    require(has_motions or not config.imitation + config.pose_weight, "imitation needs motions")
    if isinstance(source, Simulator):
        return
    require(not source.has_frames, "observations must be vectors, not frames")
    require(not config.context_objective, "context_objective requires a simulator, not a dataset")
    require(
        not has_discrete_actions(source),
        "the data's actions are small non-negative integers, like the class labels of discrete "
        "actions. If they are continuous quantities, rescale them to −1 and 1",
    )
    if source.origin is not None:  # reward functions take raw observations, in float32
        steps = measure_typical_steps(np.diff(source.observations[:10_000], axis=0))
        require(
            (np.spacing(abs(np.asarray(source.origin))) <= steps / 20).all(),
            f"the data's observations lie near {source.origin}, where float32 cannot resolve "
            "their steps: subtract that offset from the data, and from later observations",
        )


def fingerprint_source(
    source: Simulator | Trajectories,
    rewards: Rewards | None,
    environment: Mapping[str, Fingerprint] | None,
) -> dict[str, Fingerprint]:
    """Fingerprint the inputs of training, which exclude the environment's reward.

    Args:
        source: A simulator to learn from online, or a dataset.
        rewards: Training rewards as a function of an observation, or None.
        environment: A simulator's fingerprints. With None, they are computed from seeded rollouts.

    Returns:
        The fingerprints by name.
    """
    if isinstance(source, Trajectories):
        arrays = source.observations, source.actions, source.last, source.terminated
        fingerprints = {"data": fingerprint_arrays(arrays)}
        probes = source.observations[sample_indices(*source.observations.shape)]
    else:
        if environment is None:
            environment = fingerprint_environment(source.distribution)
        fingerprints = {name: environment[name] for name in environment if name != "rewards"}
        fingerprints["motions"] = fingerprint_arrays(source.motions)
        noise = np.random.RandomState(0).randn(REWARD_PROBES, source.layout.observation_size)
        probes = jnp.asarray(noise * np.geomspace(0.1, 100, REWARD_PROBES)[:, None], jnp.float32)
    if rewards is not None:
        with jax.default_matmul_precision("highest"):
            values = jnp.nan_to_num(jax.jit(jax.vmap(rewards))(probes), posinf=0, neginf=0)
        fingerprints["training rewards"] = fingerprint_arrays(values)
    return fingerprints
