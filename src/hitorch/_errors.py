"""The exceptions and warnings that hitorch raises under its own name."""


class UnsupportedOperator(NotImplementedError):
    """An operator, or this use of it, cannot run on the `jax` device."""

    __module__ = "hitorch"


class TraceError(RuntimeError):
    """A function does something that a compiled program cannot repeat."""

    __module__ = "hitorch"


class FallbackWarning(UserWarning):
    """An operator without a lowering ran on the CPU."""

    __module__ = "hitorch"


class RecompilationWarning(UserWarning):
    """A function keeps compiling again."""

    __module__ = "hitorch"
