"""The humanoid recipe's scores: tracking, time upright, and a probe of the context."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from recipes.configs.humanoid import HumanoidConfig
from recipes.zero_shot.agent import Agent, init_agent
from recipes.zero_shot.collection import Behaviour, TaskActor, convert_rollouts
from recipes.zero_shot.replay import Motions, ReplayStep
from recipes.zero_shot.simulator import Simulator
from toolkit.envs import Disturbances, Humanoid, Physics
from toolkit.envs.humanoid import RATE, WORLD
from toolkit.metrics import probe, tracking_errors
from toolkit.run.motion_plots import plot_motion_frames

# The wind in newtons, and the relative change in gravity. Training samples from `test`'s ranges.
SPLITS = {"calm": ((0, 0), (0, 0)), "test": ((0, 30), (0, 0.2)), "ood": ((30, 45), (0.2, 0.3))}
CONTEXT_TARGET_SIZE = 3  # the centre of mass's velocity


def make_simulators(robot: Humanoid, episode_steps: int) -> dict[str, Simulator]:
    """Build a simulator for each range of wind and gravity in `SPLITS`.

    Args:
        robot: The humanoid and its motion clips.
        episode_steps: An episode's time limit.

    Returns:
        The simulators by split name.
    """
    poses = jax.vmap(robot.action)(robot.clips.qpos[:, 7:])
    env, motions = Physics(robot), Motions(robot.reference(), poses, robot.clips.last)
    columns = {
        "privileged": robot.privileged_size + WORLD,
        "context_target_size": CONTEXT_TARGET_SIZE,
    }
    return {
        name: Simulator.of(env, Disturbances.of(robot, episode_steps, *ranges), motions, **columns)
        for name, ranges in SPLITS.items()
    }


@eqx.filter_jit
def track_motions(
    agent: Agent, simulator: Simulator, trials: int, noise: Array, key: PRNGKeyArray
) -> tuple[ReplayStep, Float[Array, "trials 3"]]:
    """Run trials that track the motions, each for the length of an episode's time limit.

    Args:
        agent: The agent.
        simulator: A simulator with motions.
        trials: Number of trials.
        noise: Standard deviation of the action noise.
        key: Random key.

    Returns:
        The trials' steps, and each trial's wind along x and y, and gravity.
    """
    motions, distribution = simulator.motions, simulator.distribution
    assert motions is not None
    tracking = agent.track(motions)
    actor = TaskActor(agent, Behaviour(tracking[:1], noise, is_tracking=True), tracking)
    keys = jax.random.split(key, trials)
    steps, info, _, params = distribution.collect_rollouts(
        actor, distribution.max_episode_steps, keys
    )
    hidden = jnp.column_stack([params.wind[:, :2], params.gravity])
    return convert_rollouts(agent, steps, info, motions), hidden


def score_tracking(
    config: HumanoidConfig,
    robot: Humanoid,
    simulator: Simulator,
    agent: Agent,
    key: PRNGKeyArray,
    noise: float = 0.0,
    plot_path: Path | None = None,
) -> dict[str, float]:
    """Measure how well an agent tracks the motions, until its first fall in each trial.

    Args:
        config: The recipe's settings.
        robot: The humanoid and its motion clips.
        simulator: A simulator with those motions.
        agent: The agent.
        key: Random key.
        noise: Standard deviation of the action noise.
        plot_path: Where to draw the trial of median length, if anywhere.

    Returns:
        The tracking errors, `seconds_upright`, and the count of steps that `diverged`.
    """
    assert simulator.motions is not None
    states, noise_scale = np.asarray(simulator.motions.states), jnp.array(noise, jnp.float32)
    steps = jax.device_get(track_motions(agent, simulator, config.episodes, noise_scale, key)[0])
    lengths = (np.cumsum(steps.episode_step == 0, axis=1) == 1).sum(axis=1)
    pairs = [
        (steps.observation[index, :length], states[steps.frame[index, :length]])
        for index, length in enumerate(lengths)
    ]
    if plot_path is not None:
        plot_motion_frames(plot_path, robot, *pairs[np.argsort(lengths)[len(pairs) // 2]])
    return _compute_metrics(robot, pairs) | {"diverged": int(steps.diverged.sum())}


def evaluate_splits(
    config: HumanoidConfig,
    run_directory: Path,
    agent: Agent,
    robot: Humanoid,
    splits: Mapping[str, Simulator],
    key: PRNGKeyArray,
) -> dict[str, Any]:
    """Evaluate motion tracking against two baselines, and draw strip.png.

    `default_pose` is an untrained actor, whose mean action is that pose. `untrained` adds
    collection's mean noise.

    Args:
        config: The recipe's settings.
        run_directory: The directory for strip.png.
        agent: The agent.
        robot: The humanoid and its motion clips.
        splits: The result of `make_simulators`.
        key: Random key.

    Returns:
        `tracking[split][policy][metric]` and, with a context, the R² of its `probe`.
    """
    untrained = replace(agent, networks=init_agent(agent.config, agent.layout, key=key).networks)
    policies = {
        "agent": (agent, 0),
        "untrained": (untrained, config.action_noise / 2),
        "default_pose": (untrained, 0),
    }
    results: dict[str, Any] = {"tracking": {split: {} for split in splits}}
    for split, simulator in splits.items():
        for name, (policy, noise) in policies.items():
            path = run_directory / "strip.png" if (split, name) == ("test", "agent") else None
            scores = score_tracking(config, robot, simulator, policy, key, noise, path)
            results["tracking"][split][name] = scores
    if agent.networks.context is not None:
        results["probe"] = _probe_context(config, agent, splits["test"], key)
    return results


def _probe_context(
    config: HumanoidConfig, agent: Agent, simulator: Simulator, key: PRNGKeyArray
) -> dict:
    sizes, batches = (config.episodes, jnp.zeros(())), []
    for batch_key in jax.random.split(key, 4):  # not all at once, which would compile again
        steps, hidden = track_motions(agent, simulator, *sizes, batch_key)
        batches.append((np.asarray(steps.context)[:, -1], hidden))
    explained = probe(*map(np.vstack, zip(*batches, strict=True))).tolist()
    return dict(zip(("wind_x", "wind_y", "gravity"), explained, strict=True))


def _compute_metrics(
    robot: Humanoid, pairs: list[tuple[np.ndarray, np.ndarray]]
) -> dict[str, float]:
    """The errors over all the steps before each trial's first fall, and how long that took."""
    errors = [tracking_errors(*map(robot.joints, pair)) for pair in pairs if len(pair[0]) > 2]
    weights = [len(episode) for episode, _ in pairs if len(episode) > 2]
    means = {
        name: float(np.average([episode[name] for episode in errors], weights=weights))
        for name in errors[0]
    }
    return means | {
        "seconds_upright": float(np.mean([len(episode) - 1 for episode, _ in pairs])) / RATE
    }


def print_results(results: Mapping[str, Any]) -> None:
    """Print the tracking metrics and the probe's R² in `results`, from `evaluate_splits`."""
    for split, by_policy in results.get("tracking", {}).items():
        for name, metrics in by_policy.items():
            print(f"{split:5}{name:13}", ", ".join(f"{k} {v:.4g}" for k, v in metrics.items()))
    if "probe" in results:
        print("The context's R²:", ", ".join(f"{k} {v:.2f}" for k, v in results["probe"].items()))
