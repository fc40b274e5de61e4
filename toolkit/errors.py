"""Errors whose message is one line for the user, so that a command needs no traceback."""

from importlib.util import find_spec


class ToolkitError(Exception):
    """Base of the errors that a recipe prints as one line."""


class InputError(ToolkitError, ValueError):
    """A setting, file or directory cannot be used."""


class MissingCutsError(InputError):
    """A dataset lacks the array of flags at which its episodes were to be cut."""


class DivergedError(ToolkitError, FloatingPointError):
    """Training produced a NaN or an infinity."""


class SimulatorError(ToolkitError, RuntimeError):
    """A process that ran an environment exited unexpectedly."""


class StorageError(ToolkitError, OSError):
    """A run's files cannot be stored: the disk is full, or returns other data."""


def require(condition: object, message: str) -> None:
    """Raise `InputError(message)` if `condition` is false."""
    if not condition:
        raise InputError(message)


def require_extra(extra: str, *modules: str) -> None:
    """Check that an optional dependency is installed.

    Args:
        extra: Name of the package extra, for the installation command in the error.
        modules: Names of the modules that it provides.

    Raises:
        InputError: A module is not installed.
    """
    for module in modules:
        require(
            find_spec(module),
            f"{module} is not installed: in the project directory, uv pip install -e '.[{extra}]'",
        )
