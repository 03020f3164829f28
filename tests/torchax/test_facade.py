"""Runs the tests in facade/, which `pytest tests/torchax/facade` also does."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("marks", ["not full", pytest.param("full", marks=pytest.mark.full)])
def test_facade(marks):
    folder = Path(__file__).parent / "facade"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", marks, folder]
    result = subprocess.run(command, capture_output=True, text=True, timeout=1800)
    assert result.returncode == 0, result.stdout + result.stderr
