"""The walker, against dm_control's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from toolkit.envs import Physics, Walker


@pytest.fixture(scope="module")
def episode():
    """300 steps of dm_control's walker, with every task's reward for each."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MUJOCO_GL", "disable")
        import mujoco
        from dm_control import suite

    worlds = {name: suite.load("walker", name, {"random": 0}) for name in ("stand", "walk", "run")}
    world, rng, rows = worlds["stand"], np.random.default_rng(0), []
    physics = world.physics
    for step in range(300):
        if step % 30 == 0:
            world.reset()
        before = physics.data.qpos.copy(), physics.data.qvel.copy(), rng.uniform(-1, 1, 6)
        observation = np.hstack([*world.step(before[2]).observation.values()])
        rewards = {name: env.task.get_reward(physics) for name, env in worlds.items()}
        mujoco.mj_subtreeVel(physics.model.ptr, physics.data.ptr)
        rewards["spin"] = np.clip(physics.named.data.subtree_angmom["torso"][1] / 10, 0, 1)
        rows.append((*before, observation, rewards))
    return jax.tree.map(lambda *values: jnp.asarray(np.array(values)), *rows)


def test_rewards_match_dm_control(episode):
    *_, observations, expected = episode
    for name, rewards in jax.jit(jax.vmap(Walker().rewards))(observations).items():
        np.testing.assert_allclose(rewards, expected[name], atol=1e-4)
        assert np.ptp(rewards) > 0.15


@pytest.mark.parametrize("backend", ["c", pytest.param("mjx", marks=pytest.mark.slow)])
def test_step_matches_dm_control(episode, backend, key):
    env, (qpos, qvel, actions, expected, rewards) = (
        Physics(Walker("stand"), backend=backend),
        episode,
    )

    def step(qpos, qvel, action):
        state = env.reset(key)[1]
        inner = env.task.state(state.inner.data.replace(qpos=qpos, qvel=qvel))
        observation, _, reward, *_ = env.step(key, state.replace(inner=inner), action)
        return observation, reward

    observations, actual_rewards = jax.jit(jax.vmap(step))(qpos, qvel, actions)
    np.testing.assert_allclose(observations, expected, atol=5e-3)
    np.testing.assert_allclose(actual_rewards, rewards["stand"], atol=1e-3)


def test_reset_covers_the_joint_ranges(key):
    walker = Walker()
    starts = jax.jit(jax.vmap(lambda key: walker.reset(key).data.qpos))(jax.random.split(key, 2000))
    degrees = [[0, 0, -180, *[-20, -150, -45] * 2], [0, 0, 180, *[100, 0, 45] * 2]]
    np.testing.assert_allclose([starts.min(0), starts.max(0)], np.radians(degrees), atol=0.02)
