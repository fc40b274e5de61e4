"""Train a walker without rewards, then have it stand, walk, run and spin with no more training."""

from dataclasses import replace
from functools import partial
from typing import Any

from recipes.configs.control import FREE, PRESETS, ControlConfig
from toolkit.cli import launch
from toolkit.errors import require


def main(config: ControlConfig) -> dict[str, Any]:
    """Train or resume a zero-shot agent in `config.regime`, then evaluate it on each task.

    Args:
        config: The recipe's settings.

    Returns:
        The contents of results.json.
    """
    # These take seconds to import, so they are imported after argument validation.
    import jax.numpy as jnp

    from recipes.zero_shot import Simulator, run_experiment
    from recipes.zero_shot.control import score_agent, score_random_policy
    from toolkit.data import Trajectories
    from toolkit.envs import Physics, PhysicsParams, TaskPool, Walker

    data = Trajectories.load(config.data) if config.data else None
    walker = Walker() if config.env == "walker" else None
    env, params = Physics(walker or config.env), PhysicsParams(config.episode_steps)
    simulator, online = Simulator.of(env, TaskPool(params, {})), config.regime == "online"
    if data is not None:
        sizes = simulator.layout.observation_size, simulator.layout.action_size
        require(
            data.sizes == sizes,
            f"{config.data} has observations and actions of sizes {data.sizes}, "
            f"and the {config.env}'s are {sizes}",
        )

    def compute_rewards(observation: Any) -> Any:
        assert walker is not None
        return jnp.stack([walker.rewards(observation)[name] for name in config.training_rewards])

    scoring = config, simulator.distribution, walker
    results = run_experiment(
        config if online else replace(config, curiosity=0.0),
        data or simulator,
        config.directory,
        lambda run, agent, key: score_random_policy(*scoring, agent, key),
        evaluate_fn=partial(score_agent, *scoring),
        explorer=None if online else config.make_explorer_config(),
        rewards=compute_rewards if config.training_rewards else None,
        free=FREE,
        extra_settings={"online": online},
        environment_fingerprints={},  # the config names the environment
    )
    for name, value in results.get("returns", {}).items():
        print(f"{name:8}{value:7.1f}  (a random policy: {results['random_returns'][name]:.1f})")
    return results


if __name__ == "__main__":
    launch(main, PRESETS, __doc__)
