"""Keep MJX's arrays on a device of the calling process.

`mjx.put_model` and `mjx.make_data` default to `jax.devices()[0]`, which belongs to process 0. In
any other process their results hold no data. Brax and users' tasks call them with no `device`, so
the default itself is replaced.
"""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

_MODULE_NAME = "mujoco.mjx._src.io"

LocalDevices = Callable[..., Sequence[Any]]


def set_mjx_default_device(local_devices: LocalDevices) -> None:
    """Make MJX default to this process's first device, now or as soon as MJX is imported.

    It does not import MJX, since importing MuJoCo fixes its GL library. Later calls do nothing.

    Args:
        local_devices: `jax.local_devices`. This package does not import JAX.
    """
    if any(isinstance(finder, _PatchingFinder) for finder in sys.meta_path):
        return
    sys.meta_path.insert(0, _PatchingFinder(local_devices))
    if _MODULE_NAME in sys.modules:
        _patch_module(sys.modules[_MODULE_NAME], local_devices)


class _PatchingFinder:
    """An import hook that patches the one module after it has been executed."""

    def __init__(self, local_devices: LocalDevices) -> None:
        self.local_devices = local_devices

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(fullname, path) if fullname == _MODULE_NAME else None
        if spec is not None:
            execute_module = spec.loader.exec_module

            def execute_and_patch(module: Any) -> None:
                execute_module(module)
                _patch_module(module, self.local_devices)

            spec.loader.exec_module = execute_and_patch
        return spec


def _patch_module(module: Any, local_devices: LocalDevices) -> None:
    resolve = module._resolve_impl_and_device

    def resolve_local_device(impl: Any, device: Any = None) -> tuple[Any, Any]:
        impl, default_device = resolve(impl, device)
        if device is None:
            device = local_devices(backend=default_device.client)[0]
        return impl, device

    module._resolve_impl_and_device = resolve_local_device
