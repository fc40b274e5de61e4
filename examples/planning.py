"""Steer a sliding puck to a goal, by sampling each action's future from a horizon model."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray

from toolkit.data import Trajectories
from toolkit.flow import Midpoint, MLPField
from toolkit.ghm import MCHC, HorizonModel, horizon_loss, sample_each

STATE_SIZE = 4  # position and velocity in the plane
ACTION_SIZE = 2
EPISODE_COUNT = 5000
EPISODE_LENGTH = 6
BATCH_SIZE = 256
TARGET_UPDATE_RATE = 0.05
CANDIDATE_COUNT = 64
SAMPLES_PER_CANDIDATE = 8
EVALUATION_GOAL_COUNT = 8
EVALUATION_STEPS = 50


def step_puck(state: Array, action: Array) -> Array:
    """Simulate one time step.

    Args:
        state: The puck's position, then its velocity.
        action: The force on it, in [−1, 1]².

    Returns:
        The next state.
    """
    velocity = state[2:]
    acceleration = 2 * action - velocity
    return state + 0.1 * jnp.concatenate([velocity, acceleration])


def collect_dataset(state_key: PRNGKeyArray, action_key: PRNGKeyArray) -> Trajectories:
    """Collect short episodes that each repeat one random action.

    Args:
        state_key: Random key for the initial states.
        action_key: Random key for the actions.

    Returns:
        The episodes.
    """
    states = [jax.random.normal(state_key, (EPISODE_COUNT, STATE_SIZE))]
    actions = jax.random.uniform(action_key, (EPISODE_COUNT, ACTION_SIZE), minval=-1)
    for _ in range(EPISODE_LENGTH - 1):
        states.append(jax.vmap(step_puck)(states[-1], actions))
    time_steps = jnp.arange(EPISODE_COUNT * EPISODE_LENGTH) % EPISODE_LENGTH
    return Trajectories.from_arrays(
        observations=jnp.stack(states, axis=1).reshape(-1, STATE_SIZE),
        actions=jnp.repeat(actions, EPISODE_LENGTH, axis=0),
        terminals=time_steps == EPISODE_LENGTH - 1,
    )


def train_model(
    model: HorizonModel, data: Trajectories, updates: int, key: PRNGKeyArray
) -> HorizonModel:
    """Fit a horizon model to a dataset.

    Args:
        model: The initial model.
        data: The episodes to learn from.
        updates: Number of gradient steps.
        key: Random key.

    Returns:
        The trained model.
    """
    objective = MCHC(discount=0.8, jump_discount=0.6, exact_ends=True)
    optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, updates))

    def train_step(carry: tuple, keys: PRNGKeyArray) -> tuple:
        model, target_model, optimizer_state = carry
        batch_key, loss_key = keys
        targets = objective.draw(data, BATCH_SIZE, key=batch_key)
        gradients = jax.grad(horizon_loss)(model, target_model, targets, key=loss_key)
        weight_updates, optimizer_state = optimizer.update(gradients, optimizer_state)
        model = optax.apply_updates(model, weight_updates)
        target_model = optax.incremental_update(model, target_model, TARGET_UPDATE_RATE)
        return (model, target_model, optimizer_state), None

    carry = model, model, jax.jit(optimizer.init)(model)
    (model, _, _), _ = jax.lax.scan(train_step, carry, jax.random.split(key, (updates, 2)))
    return model


def plan_action(model: HorizonModel, state: Array, goal: Array, key: PRNGKeyArray) -> Array:
    """Select an action by random shooting.

    Args:
        model: Samples future states.
        state: The current state.
        goal: The position to reach.
        key: Random key.

    Returns:
        The candidate action whose sampled futures are nearest to the goal.
    """
    candidate_key, sample_key = jax.random.split(key)
    candidates = jax.random.uniform(candidate_key, (CANDIDATE_COUNT, ACTION_SIZE), minval=-1)
    states = jnp.tile(state, (SAMPLES_PER_CANDIDATE, 1))

    def compute_cost(action: Array) -> Array:
        actions = jnp.tile(action, (SAMPLES_PER_CANDIDATE, 1))
        future_states = sample_each(model, states, actions, key=sample_key)
        return jnp.square(future_states[:, :2] - goal[None]).sum()

    return candidates[jax.vmap(compute_cost)(candidates).argmin()]


def evaluate_planner(model: HorizonModel, goals: Array, key: PRNGKeyArray) -> float:
    """Run the planner from the origin to each goal.

    Args:
        model: The model to plan with.
        goals: One position per row.
        key: Random key.

    Returns:
        The mean distance between the puck's final position and its goal.
    """
    step_keys = jax.random.split(key, EVALUATION_STEPS)

    def compute_final_distance(goal: Array) -> Array:
        def step(state: Array, key: PRNGKeyArray) -> tuple:
            action = plan_action(model, state, goal, key)
            return step_puck(state, action), None

        final_state, _ = jax.lax.scan(step, jnp.zeros(STATE_SIZE), step_keys)
        return jnp.linalg.norm(final_state[:2] - goal)

    return float(jax.vmap(compute_final_distance)(goals).mean())


def main(updates: int = 2000, seed: int = 0) -> dict[str, float]:
    """Train a horizon model, and plan with it.

    Args:
        updates: Number of gradient steps.
        seed: Random seed.

    Returns:
        The mean final distance to the goal, `before` and `after` training.
    """
    keys = jax.random.split(jax.random.key(seed), 6)
    state_key, action_key, evaluation_key, model_key, goal_key, train_key = keys
    data = collect_dataset(state_key, action_key)

    field = MLPField(STATE_SIZE, STATE_SIZE + ACTION_SIZE, hidden=[64, 64], key=model_key)
    initial_model = HorizonModel(field, Midpoint(steps=4))
    trained_model = train_model(initial_model, data, updates, train_key)

    goals = jax.random.normal(goal_key, (EVALUATION_GOAL_COUNT, 2))
    return {
        "before": evaluate_planner(initial_model, goals, evaluation_key),
        "after": evaluate_planner(trained_model, goals, evaluation_key),
    }


if __name__ == "__main__":
    print(main())
