"""The value behind a storage, which every view of that storage shares."""

import collections
import functools
import math
import threading
from typing import TYPE_CHECKING, Any

import jax
from jax.sharding import NamedSharding

from hitorch._device.layout import Layout
from hitorch._device.meshes import Placement, placement_from

if TYPE_CHECKING:
    from hitorch._device.tracing import Trace

# A write reads the whole array and stores a new one. Without this lock, threads that write to
# separate parts of one tensor would lose each other's updates.
WRITE_LOCK = threading.RLock()


class Usage:
    """Bytes that live tensors hold on one device."""

    current = 0
    peak = 0


USAGE: dict[int, Usage] = collections.defaultdict(Usage)
_ON_FIRST_DEVICE = (USAGE[0],)


@functools.lru_cache(maxsize=4096)
def _shares(layout: Layout, placement: Placement | None) -> tuple[tuple[Usage, ...], int]:
    """The local devices that hold a part of a storage, and the size of each part."""
    if placement is None:
        return (USAGE[layout.device],), layout.nbytes
    holders = [USAGE[n] for n, each in enumerate(jax.local_devices()) if each in placement.devices]
    part = math.prod(placement.sharding.shard_shape(layout.shape))
    return tuple(holders), part * layout.dtype.itemsize


class Buffer:
    """`array` is None until the first write, and while `trace` holds the value in `traced`.

    `placement` says how `array` is split over a mesh, or will be once there is one. Under a trace,
    it says how the value is to be split if it leaves the program. Whoever sets `array` directly
    has to supply one that fits.
    """

    __slots__ = (
        "__weakref__",
        "array",
        "counted",
        "layout",
        "placement",
        "trace",
        "traced",
        "untyped",
        "usages",
    )

    def __init__(
        self,
        layout: Layout,
        array: Any = None,
        trace: "Trace | None" = None,
        placement: Placement | None = None,
    ) -> None:
        self.layout = layout
        self.trace = trace
        self.placement = placement
        self.array: Any = None
        self.traced: Any = None
        # Made through the storage interface, so the first tensor set on it chooses the layout.
        self.untyped = False
        self.counted = 0
        self.usages: tuple[Usage, ...] = ()
        if trace is None:
            self.assign(layout, array, placement)
        else:
            self.traced = array
            trace.adopt(self)

    def assign(self, layout: Layout, array: Any, placement: Placement | None = None) -> None:
        """Take a concrete array, of a size that may be new. By default it tells its placement."""
        if placement is None and type(getattr(array, "sharding", None)) is NamedSharding:
            placement = placement_from(array.sharding)
        self.layout, self.array, self.placement = layout, array, placement
        self.trace = self.traced = None
        for usage in self.usages:
            usage.current -= self.counted
        if placement is None and not layout.device:
            self.usages, self.counted = _ON_FIRST_DEVICE, layout.nbytes
        else:
            self.usages, self.counted = _shares(layout, placement)
        for usage in self.usages:
            usage.current += self.counted
            if usage.current > usage.peak:
                usage.peak = usage.current

    def __del__(self) -> None:
        for usage in self.usages:
            usage.current -= self.counted
