"""What a patch is, and which case and position patch number i has."""

from segloader.sampling.plan import PatchPlan
from segloader.sampling.spec import PatchSpec

__all__ = ["PatchPlan", "PatchSpec"]
