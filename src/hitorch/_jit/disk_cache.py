"""Keeping executables on disk."""

import os
import stat
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache


def enable_compilation_cache(directory: str | os.PathLike[str] | None = None) -> Path:
    """Turn on JAX's persistent cache, so that a later process compiles nothing. Returns its folder.

    The default is `hitorch` in the user's cache folder. The files hold machine code that will be
    run, so a folder that anyone else may write to is refused.
    """
    if directory is None:
        directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "hitorch")
    folder = Path(directory).expanduser().resolve()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if os.name == "posix" and (
        status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    ):
        raise PermissionError(
            f"Other users can write to {folder}, and executables in it would run as you. "
            "Choose a folder of your own, or restrict this one with chmod 700."
        )
    jax.config.update("jax_compilation_cache_dir", str(folder))
    # JAX's default keeps only what took a second to compile, which no eager operator does.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)
    compilation_cache.reset_cache()
    return folder
