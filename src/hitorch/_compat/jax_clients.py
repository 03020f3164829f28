"""The step at which JAX starts a platform's client, with options read from the environment."""

import os
import re
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

CLIENT_MODULE = "jaxlib.xla_client"
ClientOptions = Mapping[str, object]

_THREAD_COUNT = "PJRT_NPROC"
_DEVICE_COUNT = re.compile(r"xla_force_host_platform_device_count=(\d+)")


def intercept_clients(
    module: ModuleType, adjusted: Callable[[str, ClientOptions], ClientOptions]
) -> None:
    """`module` is the `CLIENT_MODULE`. `adjusted` is given a plugin's name and its options."""
    original = module.make_c_api_client

    def make_c_api_client(
        plugin_name: str, options: ClientOptions | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        return original(plugin_name, options and adjusted(plugin_name, options), *args, **kwargs)

    module.make_c_api_client = make_c_api_client  # type: ignore[attr-defined]


def spare_cpu_threads(module: ModuleType) -> None:
    """Two threads for each simulated device, unless the user has chosen a number.

    A launch holds a thread while its device's queue is full, and a collective holds one for each
    device. If there are too few for both, XLA waits 40 seconds and then aborts the process.
    """
    original = module.make_cpu_client

    def make_cpu_client(*args: Any, num_devices: int | None = None, **kwargs: Any) -> Any:
        flagged = _DEVICE_COUNT.findall(os.environ.get("XLA_FLAGS", "")) or [1]
        devices = num_devices or int(flagged[-1])
        if devices == 1 or os.environ.keys() & {_THREAD_COUNT, "NPROC"}:
            return original(*args, num_devices=num_devices, **kwargs)
        os.environ[_THREAD_COUNT] = str(max(2 * devices, _usable_cores()))
        try:
            return original(*args, num_devices=num_devices, **kwargs)
        finally:
            del os.environ[_THREAD_COUNT]

    module.make_cpu_client = make_cpu_client  # type: ignore[attr-defined]


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
