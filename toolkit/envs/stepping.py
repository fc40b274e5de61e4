"""Step a gymnax environment through its wrappers, without gymnax's automatic reset.

`step_env` and `reset_env` bypass wrappers. `step` does not, but at the end of an episode it returns
the next episode's first observation, and a wrapper that transforms observations often leaves
`info["final_observation"]` untransformed. So the functions here call a copy of the wrappers around
an environment whose `step` does not reset. The user's objects are not changed.
"""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from gymnax.environments.environment import Environment
from jaxtyping import Array, PRNGKeyArray, PyTree

# observation, state, reward, terminated, truncated, info
StepResult = tuple[PyTree, PyTree, Any, Any, Any, dict[str, Any]]

_INNER_OBSERVATION = "_inner_observation"  # an `info` key: the observation that a wrapper received


def is_wrapped(env: Any) -> bool:
    """Check whether `step` or `reset` can differ from what `step_env` and `reset_env` define.

    Args:
        env: A gymnax environment or wrapper.

    Returns:
        False only for an `Environment` that overrides neither `step` nor `reset`.
    """
    return not isinstance(env, Environment) or any(
        name in vars(env) or getattr(type(env), name) is not getattr(Environment, name)
        for name in ("step", "reset")
    )


def reset_episode(env: Any, key: PRNGKeyArray, params: Any) -> tuple[PyTree, PyTree]:
    """Start an episode, through every wrapper.

    Args:
        env: A gymnax environment or wrapper.
        key: Random key.
        params: The environment's parameters.

    Returns:
        The first observation and the state.
    """
    if not is_wrapped(env):
        return env.reset_env(key, params)
    return _copy_wrappers(env, auto_reset=True).reset(key, params)


def step_episode(
    env: Any, key: PRNGKeyArray, state: PyTree, action: Any, params: Any
) -> StepResult:
    """Take one step through every wrapper. The caller resets an episode that has ended.

    Args:
        env: A gymnax environment or wrapper.
        key: Random key.
        state: From `reset_episode` or the previous step.
        action: The action, in the outermost wrapper's units.
        params: The environment's parameters.

    Returns:
        The observation reached, the state, the reward, `terminated`, `truncated` and `info`.
    """
    if not is_wrapped(env):
        return _step_unwrapped(env, key, state, action, params)
    *outputs, info = _copy_wrappers(env, auto_reset=False).step(key, state, action, params)
    return *outputs, {name: value for name, value in info.items() if name != _INNER_OBSERVATION}


def step_with_reset(
    env: Any, key: PRNGKeyArray, state: PyTree, action: Any, params: Any
) -> StepResult:
    """Call gymnax's `step`, with every wrapper also applied to `info["final_observation"]`.

    Args:
        env: A gymnax environment or wrapper.
        key: Random key.
        state: From `reset_episode` or the previous step.
        action: The action, in the outermost wrapper's units.
        params: The environment's parameters.

    Returns:
        What `env.step` returns. At the end of an episode, the observation and state are the next's.
    """
    if not is_wrapped(env):
        return env.step(key, state, action, params)
    result = _copy_wrappers(env, auto_reset=True).step(key, state, action, params)
    observation, next_state, reward, terminated, truncated, info = result
    # Both calls give the inner environment the same key, so XLA can merge their transitions.
    last_observation = step_episode(env, key, state, action, params)[0]
    is_done = jnp.logical_or(terminated, truncated)
    final_observation = select_tree(is_done, last_observation, observation)
    # A wrapper that ends an episode before the environment does may leave the reset to its caller.
    is_inner_done = jnp.logical_or(info.get("terminated", True), info.get("truncated", True))
    is_pending = is_done & ~is_inner_done & _is_equal(observation, last_observation)
    restart = reset_episode(env, jax.random.fold_in(key, 2), params)
    observation, next_state = select_tree(is_pending, restart, (observation, next_state))
    info = {**info, "final_observation": final_observation}
    return observation, next_state, reward, terminated, truncated, info


def find_state_fields(state: PyTree, name: str) -> dict[str, Any]:
    """Find a field in a state and in all the states that it wraps.

    Args:
        state: An environment's or a wrapper's state.
        name: The attribute or dictionary key to find.

    Returns:
        Each value by its path, such as "state.env_state.frame", outermost first.
    """

    def visit(node: PyTree, path: str) -> Iterator[tuple[str, Any]]:
        value = node.get(name) if isinstance(node, Mapping) else getattr(node, name, None)
        if value is not None:
            yield f"{path}.{name}", value
        for keys, child in jax.tree.leaves_with_path(node, is_leaf=lambda leaf: leaf is not node):
            if keys:
                yield from visit(child, path + jax.tree_util.keystr(keys))

    return dict(visit(state, "state"))


def _step_unwrapped(
    env: Any, key: PRNGKeyArray, state: PyTree, action: Any, params: Any
) -> StepResult:
    observation, state, reward, terminated, info = env.step_env(key, state, action, params)
    return observation, state, reward, terminated, env.is_truncated(state, params), info


def _step_without_reset(
    env: Any, key: PRNGKeyArray, state: PyTree, action: Any, params: Any = None
) -> StepResult:
    """`Environment.step`, less the reset."""
    params = env.default_params if params is None else params
    result = _step_unwrapped(env, jax.random.split(key)[0], state, action, params)
    observation, state, reward, terminated, truncated, info = result
    info = {**info, "terminated": terminated, "truncated": truncated}
    info |= {"final_observation": observation, _INNER_OBSERVATION: observation}
    return observation, state, reward, terminated, truncated, info


class _WithoutReset(Environment):
    """Placed just before `Environment` in a class's bases, so `super().step` reaches it too."""

    step: Any = _step_without_reset


class _FinalObservationAdapter:
    """Makes one wrapper's observation and `info["final_observation"]` agree, for the next wrapper.

    At the end of an episode, a wrapper that has changed `final_observation` has computed the last
    observation there. Any other has applied its transformation to the observation alone.
    """

    def __init__(self, env: Any) -> None:
        self._adapted_env = env

    def __getattr__(self, name: str) -> Any:
        return getattr(self._adapted_env, name)

    def step(self, *arguments: Any, **options: Any) -> StepResult:
        result = self._adapted_env.step(*arguments, **options)
        observation, state, reward, terminated, truncated, info = result
        final, inner = info.get("final_observation"), info.get(_INNER_OBSERVATION)
        if _get_shapes(final) == _get_shapes(observation):
            use_final = terminated | truncated
            if _get_shapes(inner) == _get_shapes(final):
                use_final &= ~_is_equal(inner, final)
            observation = select_tree(use_final, final, observation)
        info = {**info, "final_observation": observation, _INNER_OBSERVATION: observation}
        return observation, state, reward, terminated, truncated, info


def _copy_wrappers(env: Any, auto_reset: bool) -> Any:
    """A shallow copy of `env` and, recursively, of each environment that it wraps."""
    if hasattr(env, "__dict__"):
        attributes = dict(vars(env))
        if is_wrapped(env):
            for name, value in attributes.items():
                if hasattr(value, "step") and hasattr(value, "action_space"):
                    attributes[name] = _copy_wrappers(value, auto_reset)
        env = object.__new__(_derive_class(type(env), auto_reset))
        vars(env).update(attributes)
    return env if auto_reset else _FinalObservationAdapter(env)


@cache
def _derive_class(base: type, auto_reset: bool) -> type:
    if issubclass(base, Environment):
        bases: tuple[type, ...] = base, _WithoutReset
        return base if auto_reset else type(base.__name__, tuple(bases), {})
    # A wrapper that defines only these hooks would forward `step` and `reset` past them.
    methods: dict[str, Any] = {}
    if hasattr(base, "reset_env") and not hasattr(base, "reset"):
        methods["reset"] = Environment.reset
    has_hook = any(hasattr(base, name) for name in ("step_env", "reset_env", "is_truncated"))
    if has_hook and not hasattr(base, "step"):
        methods["step"] = Environment.step if auto_reset else _step_without_reset
    return type(base.__name__, (base,), methods) if methods else base


def _is_equal(first: PyTree, second: PyTree) -> Array:
    return jnp.stack(jax.tree.leaves(jax.tree.map(jnp.array_equal, first, second))).all()


def _get_shapes(tree: PyTree) -> tuple[Any, list[tuple[int, ...]]]:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [jnp.shape(leaf) for leaf in leaves]


def select_tree(condition: Any, on_true: PyTree, on_false: PyTree) -> PyTree:
    """Choose between two trees of the same structure.

    Args:
        condition: A boolean scalar.
        on_true: The result if `condition` is true.
        on_false: The result otherwise.

    Returns:
        The chosen tree.
    """
    return jax.tree.map(lambda *leaves: jnp.where(condition, *leaves), on_true, on_false)
