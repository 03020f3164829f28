"""The process group and DDP, checked in one launch of real processes."""

from pathlib import Path

import pytest
from process_support import check_names, torchrun

WORKER = Path(__file__).with_name("collectives_worker.py")


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    return torchrun(WORKER, tmp_path_factory.mktemp("reports"))


@pytest.mark.parametrize("check", check_names(WORKER))
def test_two_processes(failures, check):
    assert not failures[check], failures[check]


@pytest.mark.full
def test_three_processes_with_two_devices_each(tmp_path):
    assert not "".join(torchrun(WORKER, tmp_path, processes=3, devices=2).values())
