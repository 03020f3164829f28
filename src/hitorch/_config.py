"""Settings read from the environment, each time they are needed."""

import os


def cpu_fallback_allowed() -> bool:
    value = os.environ.get("HITORCH_FALLBACK") or "warn"
    if value not in ("warn", "error"):
        raise ValueError(f"HITORCH_FALLBACK is {value!r}; set it to 'warn' or 'error'.")
    return value == "warn"
