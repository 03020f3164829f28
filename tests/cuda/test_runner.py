"""`python -m hitorch`, against what `python` does with the same program."""

import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent


def python(*arguments, cwd=None, **environment):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=600,
        cwd=cwd,
        env={**os.environ, "HF_HUB_OFFLINE": "1", **environment},
    )


def test_a_redirected_process():
    result = python(
        "-m", "hitorch", "-m", "pytest", "-q", "-p", "no:cacheprovider", HERE / "redirected.py"
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_nothing_is_redirected_unless_asked():
    assert not torch.ones(1, device="jax").is_cuda
    assert torch.ones(1, device="jax").device.type != "cuda"
    assert torch.cuda.is_available.__module__ == "torch.cuda"
    assert type(torch.zeros) is type(len)


PROGRAM = """
    import atexit, pickle, sys
    from neighbour import fail

    class Result:
        pass

    atexit.register(lambda: print(len(pickle.dumps(Result()))))
    print(__name__, __file__, __package__, sys.argv, sys.path[0])
    fail(sys.argv[1])
"""
NEIGHBOUR = """
    def fail(how):
        raise eval(how)
"""


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (["tool/__main__.py", "ValueError('no')", "--info", "-m"], 1),
        full(["tool/__main__.py", "SystemExit(3)"], 3),
        full(["tool/__main__.py", "KeyboardInterrupt()"], -signal.SIGINT),
        full(["-m", "tool", "SystemExit('stop')", "-h"], 1),
        full(["tool", "SystemExit()"], 0),
        full(["-c", "import sys; print(sys.argv, repr(sys.path[0]))", "x"], 0),
        full(["broken.py"], 1),
    ],
)
def test_arguments_status_and_traceback_pass_through(arguments, status, tmp_path):
    (tmp_path / "tool").mkdir()
    (tmp_path / "tool/__main__.py").write_text(textwrap.dedent(PROGRAM))
    for folder in (tmp_path, tmp_path / "tool"):
        (folder / "neighbour.py").write_text(textwrap.dedent(NEIGHBOUR))
    (tmp_path / "broken.py").write_text("def (")
    expected = python(*arguments, cwd=tmp_path)
    actual = python("-m", "hitorch", *arguments, cwd=tmp_path)
    assert actual.returncode == expected.returncode == status
    assert (actual.stdout, actual.stderr) == (expected.stdout, expected.stderr)


@pytest.mark.full
@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 2, "usage:"),
        (["--verbose", "x.py"], 2, "cannot understand '--verbose x.py'"),
        (["missing.py"], 2, "can't open file"),
        (["-m", "missing.part"], 1, "No module named missing.part"),
    ],
)
def test_bad_command_lines(arguments, status, message, tmp_path):
    result = python("-m", "hitorch", *arguments, cwd=tmp_path)
    assert result.returncode == status
    assert message in result.stderr and "Traceback" not in result.stderr


@pytest.mark.full
def test_spawned_processes_are_redirected_too(tmp_path):
    program = """
        import torch

        def work(rank):
            print(torch.ones(1, device="cuda").device)

        if __name__ == "__main__":
            torch.multiprocessing.spawn(work)
    """
    (tmp_path / "spawner.py").write_text(textwrap.dedent(program))
    result = python("-m", "hitorch", "spawner.py", cwd=tmp_path)
    assert result.stdout == "jax:0\n", result.stderr


def test_info():
    result = python("-m", "hitorch", "--info")
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"torch: {torch.__version__}\n" in result.stdout
    assert "devices: cpu:0" in result.stdout
    assert result.stdout.count("ok, equal to the CPU") == 2


@pytest.mark.full
def test_info_reports_a_broken_backend():
    result = python("-m", "hitorch", "--info", JAX_PLATFORMS="missing")
    assert result.returncode == 1
    assert "JAX_PLATFORMS: missing" in result.stdout and "devices: FAILED" in result.stdout
