"""The value behind a storage, which every view of that storage shares."""

import threading
from typing import TYPE_CHECKING, Any

from hitorch._device.layout import Layout

if TYPE_CHECKING:
    from hitorch._device.tracing import Trace

# A write reads the whole array and stores a new one. Without this lock, threads that write to
# separate parts of one tensor would lose each other's updates.
WRITE_LOCK = threading.RLock()


class Usage:
    """Bytes held by live tensors."""

    current = 0
    peak = 0


USAGE = Usage()


class Buffer:
    """`array` is None until the first write, and while `trace` holds the value in `traced`."""

    __slots__ = ("__weakref__", "array", "counted", "layout", "trace", "traced", "untyped")

    def __init__(self, layout: Layout, array: Any = None, trace: "Trace | None" = None) -> None:
        self.layout = layout
        self.trace = trace
        self.array: Any = None
        self.traced: Any = None
        # Made through the storage interface, so the first tensor set on it chooses the layout.
        self.untyped = False
        self.counted = 0
        if trace is None:
            self.assign(layout, array)
        else:
            self.traced = array
            trace.adopt(self)

    def assign(self, layout: Layout, array: Any) -> None:
        """Take a concrete array, of a size that may be new."""
        self.layout = layout
        self.array = array
        self.trace = self.traced = None
        USAGE.current += layout.nbytes - self.counted
        self.counted = layout.nbytes
        if USAGE.current > USAGE.peak:
            USAGE.peak = USAGE.current

    def __del__(self, usage: Usage = USAGE) -> None:
        usage.current -= self.counted
