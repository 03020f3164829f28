"""The folder of a run: its steps, and how one appears and disappears all at once."""

import contextlib
import os
import re
import secrets
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from hitorch._checkpoint.manifest import MANIFEST

# While a step is overwritten, its old folder has the suffix for a moment.
_REPLACED = ".replaced"
_STEP = re.compile(rf"(0|[1-9][0-9]*)({re.escape(_REPLACED)})?")
_SCRATCH = ".hitorch-scratch-"
_LOCK = ".hitorch-lock"


def local_path(directory: str | os.PathLike[str]) -> Path:
    if re.match(r"\w+://", name := os.fspath(directory)):
        raise ValueError(
            f"directory must be a folder, not the URL {name}: a checkpoint is made atomic by "
            "renaming it. Use a local or mounted file system."
        )
    # Absolute, as the program may change its folder while a save runs.
    return Path(name).expanduser().resolve()


def step_folders(directory: Path) -> dict[int, Path]:
    """The folder of each step, in the order of the steps."""
    found: dict[int, Path] = {}
    for path in sorted(directory.iterdir()) if directory.is_dir() else ():
        if (match := _STEP.fullmatch(path.name)) and path.is_dir():
            found.setdefault(int(match[1]), path)
    return dict(sorted(found.items()))


def sync_folder(folder: Path) -> None:
    """Make the names in a folder survive a power cut, where the file system can be asked to."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _scratch_name(directory: Path) -> Path:
    return directory / f"{_SCRATCH}{secrets.token_hex(8)}"


def _remove(folder: Path) -> None:
    """Renamed first, so that a kill leaves no half of a step."""
    shutil.rmtree(folder.rename(_scratch_name(folder.parent)), ignore_errors=True)


@contextlib.contextmanager
def scratch_folder(directory: Path) -> Iterator[Path]:
    """A folder to write a step in. Other programs that save here wait until it is done with."""
    directory.mkdir(parents=True, exist_ok=True)
    with open(directory / _LOCK, "ab") as lock:
        if sys.platform != "win32":
            import fcntl

            # Unlike `flock`, this is not inherited by DataLoader workers. Not every file system
            # has locks.
            with contextlib.suppress(OSError):
                fcntl.lockf(lock, fcntl.LOCK_EX)
        for abandoned in directory.glob(f"{_SCRATCH}*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        for old in directory.glob(f"*{_REPLACED}"):
            if _STEP.fullmatch(old.name):
                _remove(old) if old.with_suffix("").exists() else old.rename(old.with_suffix(""))
        scratch = _scratch_name(directory)
        scratch.mkdir()
        try:
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def commit(scratch: Path, step: int) -> None:
    final = scratch.with_name(str(step))
    for folder, _, _ in os.walk(scratch):
        sync_folder(Path(folder))
    old = final.rename(final.with_suffix(_REPLACED)) if final.is_dir() else None
    scratch.rename(final)
    sync_folder(final.parent)
    if old is not None:
        _remove(old)


def prune(directory: Path, step: int, keep: int) -> None:
    """Leave `keep` steps up to `step`. A numbered folder that is no checkpoint is left alone."""
    folders = step_folders(directory)
    ours = [path for n, path in folders.items() if n <= step and (path / MANIFEST).exists()]
    for folder in ours[:-keep]:
        _remove(folder)
