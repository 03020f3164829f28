"""torch's functional collectives, which have no public name yet. They take long to import."""

from torch.distributed import _functional_collectives as functional_collectives

__all__ = ["functional_collectives"]
