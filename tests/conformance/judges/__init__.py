"""Entries whose right answer is not one fixed value: random, unset or unique only up to a choice.

A judge takes a `Trial` and raises `Wrong`. It replaces the comparison of values, and of gradients
where the entry has them; shapes and dtypes are compared in any case.
"""

import dataclasses
import importlib
import pkgutil
from collections.abc import Callable
from typing import Any

JUDGES = {}


@dataclasses.dataclass
class Trial:
    mode: str
    sample: Any  # on the CPU
    actual: Any  # the device's result, or gradients, copied to the CPU
    expected: Any
    run: Callable  # run(sample, device) gives that result for any sample


def judge(*entries):
    def register(fn):
        JUDGES.update(dict.fromkeys(entries, fn))
        return fn

    return register


for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
