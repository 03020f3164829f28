"""The sweep of transformers' architectures can fail, resume and run in parts."""

import pytest
from support.devices import run_python

# In a process of its own, as the package turns the Hub off.
PROGRAM = """
import sys; sys.path.insert(0, {tests!r})
import torch
from architectures import checks, sweep
from conformance.outcomes import Outcome, run_check

table = checks.all_checks()
keys = list(table)
parts = [sweep.pending(keys, {{}}, sweep.parse_options(["--part", f"{{n}}/3"])) for n in (1, 2, 3)]
assert all(parts) and sorted(sum(parts, [])) == sorted(keys)

key, *others = (("transformers", "gpt2", mode) for mode in ("eager", "compiled", "whole"))
results = {{key: run_check(key, table[key])}}
options = sweep.parse_options(["--resume", "--only", "gpt2"])
assert sweep.pending(keys, results, options) == others
results |= {{each: Outcome(*each, "pass") for each in others}}
assert sweep.report(keys, results)[1]

expected = checks.on_cpu("gpt2", "GPT2Model")[2]
expected["wte.weight.grad"] *= 1.2
results[key] = run_check(key, table[key])
assert results[key].kind == "wrong" and not sweep.report(keys, results)[1]

expected["wte.weight.grad"] /= 1.2
expected["result.last_hidden_state"] *= 1.01
assert run_check(key, table[key]).kind == "wrong"
"""


@pytest.mark.full
def test_the_sweep(request):
    run_python(PROGRAM.format(tests=str(request.path.parent)))
