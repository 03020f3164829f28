"""The memory of this process, as Linux counts it, in bytes."""

from pathlib import Path


def _status(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{field}:"))


def resident():
    return _status("VmRSS")


def peak():
    return _status("VmHWM")


def reset_peak():
    Path("/proc/self/clear_refs").write_text("5")
