"""The user's custom components of a method, which a run records by name."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import partial
from types import FunctionType
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from toolkit.errors import require

_MAX_DEPTH = 3
_MAIN_MODULE = re.compile(r"\b__(?:mp_)?main__\.")


@dataclass(frozen=True, kw_only=True)
class AbstractComponents:
    """Base of each method's `Components`: optional factories, which replace its built-in parts."""

    def __post_init__(self) -> None:
        for name, factory in self._get_factories().items():
            require(callable(factory), f"components.{name} must be callable, not {factory!r}")

    def get_names(self) -> dict[str, str]:
        """Return the qualified name and bound arguments of each factory that is set, by field."""
        return {name: _describe(factory) for name, factory in self._get_factories().items()}

    def check_used(self, is_used: Mapping[str, object]) -> None:
        """Raise `InputError` for a factory that the settings would ignore.

        Args:
            is_used: By field name, whether the method builds that part. Other fields always are.
        """
        unused = [name for name in self._get_factories() if not is_used.get(name, True)]
        require(not unused, f"these settings do not use components.{', components.'.join(unused)}")

    def check_saved(self, settings: Mapping[str, Any], run_directory: object) -> None:
        """Raise `InputError` if a run was trained with other components. Nothing is imported.

        Args:
            settings: The run's config.json, from `read_config`.
            run_directory: Its path, for the message.
        """
        saved, current = settings.get("components", {}), self.get_names()
        differences = [
            f"{name} ({saved.get(name, 'built-in')} there, {current.get(name, 'built-in')} here)"
            for name in saved | current
            if not _names_match(saved.get(name, ""), current.get(name, ""))
        ]
        require(
            not differences,
            f"{run_directory} was trained with other components, so pass the same ones as "
            f"components=: {', '.join(differences)}",
        )

    def _get_factories(self) -> dict[str, Any]:
        factories = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: factory for name, factory in factories.items() if factory is not None}


def measure_output_size(encoder: Callable[[Array], Array], input_size: int) -> int:
    """Infer an observation encoder's output size, without running it.

    Args:
        encoder: Maps one observation to a vector.
        input_size: Length of an observation.

    Returns:
        The length of the output vector.
    """
    shape = eqx.filter_eval_shape(encoder, jnp.zeros(input_size)).shape
    require(len(shape) == 1, f"an observation_encoder must return a vector, not the shape {shape}")
    return shape[0]


def _names_match(first: str, second: str) -> bool:
    """A script's classes are in `__main__` when it runs, and in its module when it is imported."""

    def matches(pattern: str, name: str) -> bool:
        parts = map(re.escape, _MAIN_MODULE.split(pattern))
        return re.fullmatch(r"[\w.]+\.".join(parts), name) is not None

    return matches(first, second) or matches(second, first)


def _describe(value: Any, depth: int = 0) -> str:
    """A description that is the same in every process, so it holds no address."""
    if value is None or isinstance(value, bool | int | float | str):
        return repr(value)
    if isinstance(value, list | tuple):
        return f"[{', '.join(_describe(item, depth) for item in value)}]"
    if eqx.is_array(value) and value.size and jnp.issubdtype(value.dtype, jnp.number):
        array = np.asarray(value, float)  # three digits, since another processor rounds otherwise
        summary = array.min(), array.max(), np.linalg.norm(array)
        return "array({}, min={:.3g}, max={:.3g}, norm={:.3g})".format(array.shape, *summary)
    positional, named = (), {}
    if isinstance(value, partial):
        name, positional, named = _describe(value.func, depth), value.args, value.keywords
    elif hasattr(value, "__qualname__"):
        name = f"{value.__module__}.{value.__qualname__}"
        if isinstance(value, FunctionType) and value.__name__ == "<lambda>":
            name += f"[{', '.join(value.__code__.co_names)}]"  # the names that its body uses
        if isinstance(value, FunctionType) and "<locals>" in value.__qualname__:
            cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            named = {variable: cell.cell_contents for variable, cell in cells}
    else:  # an instance
        name = _describe(type(value))
        named = {
            field: getattr(value, field) for field in getattr(value, "__dataclass_fields__", ())
        }
    if depth == _MAX_DEPTH or not (positional or named):
        return name
    arguments = [_describe(argument, depth + 1) for argument in positional]
    arguments += [f"{key}={_describe(named[key], depth + 1)}" for key in sorted(named)]
    return f"{name}({', '.join(arguments)})"
