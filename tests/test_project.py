"""The package as a whole: its surface, its private imports and its installation."""

import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import hitorch

ROOT = Path(__file__).parent.parent


def test_public_surface():
    public = {name for name in vars(hitorch) if not name.startswith("_")}
    assert public - set(hitorch._SUBMODULES) == set(hitorch.__all__)
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    assert [name for name in hitorch.__all__ if f"hitorch.{name}" not in manual] == []


def test_private_torch_and_jax_modules_appear_in_compat_only():
    private = re.compile(r"\b(torch|jax)(\.(?!ops\b)[a-z]\w*)*\._[A-Za-z]")
    files = [p for p in (ROOT / "src").rglob("*.py") if "_compat" not in p.parts]
    lines = [(p.name, line) for p in files for line in p.read_text().splitlines()]
    assert [each for each in lines if private.search(each[1])] == []


@pytest.mark.full
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_example_runs_when_installed_elsewhere(source, tmp_path):
    def run(*command):
        return subprocess.run(
            command, cwd=tmp_path, check=True, capture_output=True, text=True
        ).stdout

    run(sys.executable, "-m", "venv", "env")
    python = str(tmp_path / "env/bin/python")
    # Borrow torch and JAX. A folder added this way has its own .pth files ignored.
    packages = run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip()
    Path(packages, "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(python, "-m", "pip", "wheel", "--no-deps", str(ROOT))
        (requirement,) = map(str, tmp_path.glob("hitorch-*-py3-none-any.whl"))
    run(python, "-m", "pip", "install", "--no-deps", "--ignore-installed", requirement)
    assert Path(packages, "hitorch/py.typed").exists()
    assert run(python, "-I", "-c", "import hitorch; print(hitorch.__file__)").startswith(packages)
    assert "median step" in run(python, "-I", str(ROOT / "examples/train.py"), "--steps", "5")
