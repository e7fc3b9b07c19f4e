"""Which case and position patch number i has."""

from segloader.sampling.plan import PatchPlan
from segloader.spec.patch_spec import PatchSpec

__all__ = ["PatchPlan", "PatchSpec"]
