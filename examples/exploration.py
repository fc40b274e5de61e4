"""Solve MountainCar with no reward: take the action whose successor features are most novel."""

import gymnax
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray

from toolkit.novelty import E3B
from toolkit.sf import SuccessorHead

ENV, ENV_PARAMS = gymnax.make("MountainCar-v0")
ONE_HOT_ACTIONS = jnp.eye(3)
OBSERVATION_OFFSET = jnp.array([-0.52, 0])  # at rest at the bottom of the valley
OBSERVATION_SCALE = jnp.array([2, 40])
TASK = jnp.zeros(1)  # a constant, since there is only one policy
NOVELTY = E3B(size=2)
DISCOUNT = 0.8
GREEDY_LOGIT = 2.5  # the most novel action has probability 0.86
EPISODES_PER_UPDATE = 4


def collect_episode(head: SuccessorHead, key: PRNGKeyArray) -> tuple[Array, Array, Array]:
    """Run one episode of the exploration policy.

    Args:
        head: Predicts each action's successor features.
        key: Random key.

    Returns:
        Each step's normalised state, its one-hot action, and whether it reached the goal.
    """

    def step(carry: tuple, key: PRNGKeyArray) -> tuple:
        observation, env_state, novelty_state = carry
        state = OBSERVATION_SCALE * (observation - OBSERVATION_OFFSET)
        predictions = jax.vmap(head, (None, 0, None))(state, ONE_HOT_ACTIONS, TASK)
        successor_features = predictions.mean(axis=1)
        _, bonuses = jax.vmap(NOVELTY.step, (None, 0))(novelty_state, successor_features)
        action = jax.random.categorical(key, GREEDY_LOGIT * ONE_HOT_ACTIONS[bonuses.argmax()])

        observation, env_state, _, at_goal, _ = ENV.step_env(key, env_state, action, ENV_PARAMS)
        novelty_state, _ = NOVELTY.step(novelty_state, state)
        return (observation, env_state, novelty_state), (state, ONE_HOT_ACTIONS[action], at_goal)

    observation, env_state = ENV.reset_env(key, ENV_PARAMS)
    step_keys = jax.random.split(key, ENV_PARAMS.max_steps_in_episode)
    _, episode = jax.lax.scan(step, (observation, env_state, NOVELTY.start()), step_keys)
    return episode


def compute_td_loss(head: SuccessorHead, states: Array, actions: Array) -> Array:
    """Compute the temporal-difference loss of one episode, with the states as features.

    Args:
        head: The network to train.
        states: The episode's normalised states.
        actions: Its one-hot actions.

    Returns:
        The mean squared TD error.
    """
    predictions = jax.vmap(head, (0, 0, None))(states, actions, TASK)
    next_predictions = jax.lax.stop_gradient(predictions[1:])
    td_targets = (1 - DISCOUNT) * states[1:, None] + DISCOUNT * next_predictions
    return jnp.square(predictions[:-1] - td_targets).mean()


def main(updates: int = 1000, seed: int = 0) -> dict[str, float]:
    """Train the successor features on the exploration policy's episodes.

    Args:
        updates: Number of gradient steps, each on new episodes.
        seed: Random seed.

    Returns:
        The fraction of episodes that reach the goal: `early` in the first 5 updates, and `late`
        in the last 100.
    """

    optimizer = optax.adam(optax.cosine_decay_schedule(3e-3, updates))

    def compute_batch_loss(head: SuccessorHead, states: Array, actions: Array) -> Array:
        return jax.vmap(compute_td_loss, (None, 0, 0))(head, states, actions).mean()

    def train_step(carry: tuple, key: PRNGKeyArray) -> tuple:
        head, optimizer_state = carry
        episode_keys = jax.random.split(key, EPISODES_PER_UPDATE)
        states, actions, at_goal = jax.vmap(collect_episode, (None, 0))(head, episode_keys)
        gradients = jax.grad(compute_batch_loss)(head, states, actions)
        weight_updates, optimizer_state = optimizer.update(gradients, optimizer_state)
        head = optax.apply_updates(head, weight_updates)
        success_rate = at_goal.any(axis=1).mean()
        return (head, optimizer_state), success_rate

    head_key, key = jax.random.split(jax.random.key(seed))
    head = SuccessorHead(
        state_size=2, action_size=3, task_size=1, output_size=2, width=32, ensemble=1, key=head_key
    )
    optimizer_state = jax.jit(optimizer.init)(head)
    update_keys = jax.random.split(key, updates)
    _, success_rates = jax.lax.scan(train_step, (head, optimizer_state), update_keys)
    return {"early": float(success_rates[:5].mean()), "late": float(success_rates[-100:].mean())}


if __name__ == "__main__":
    print(main())
