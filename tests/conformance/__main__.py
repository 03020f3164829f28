"""Run chosen checks in this process: python -m conformance 'add|linalg\\..*' -m float32 errors"""

import argparse
import re
import time
import traceback
import warnings

from conformance import operators
from conformance.comparison import Wrong

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("entries", help="a regular expression for whole entry names")
parser.add_argument("-m", "--modes", nargs="*")
parser.add_argument("-t", "--traceback", action="store_true")
options = parser.parse_args()
warnings.simplefilter("ignore")

passed = failed = 0
started = time.perf_counter()
for (entry, mode), check in operators.checks().items():
    if re.fullmatch(options.entries, entry) and (not options.modes or mode in options.modes):
        try:
            check()
            passed += 1
        except Exception as error:
            failed += 1
            kind = "WRONG" if isinstance(error, Wrong) else type(error).__name__
            notes = " ".join(getattr(error, "__notes__", ()))
            print(f"{entry} [{mode}] {kind}: {str(error)[:300]} | {notes[:300]}", flush=True)
            if options.traceback:
                traceback.print_exc()
print(f"{passed} passed, {failed} failed in {time.perf_counter() - started:.0f} s")
