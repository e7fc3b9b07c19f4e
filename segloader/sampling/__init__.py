"""Which case and position patch number i has."""

import sys

from segloader.sampling.plan import PatchPlan
from segloader.spec import normalisers, patch_spec
from segloader.spec.patch_spec import PatchSpec

__all__ = ["PatchPlan", "PatchSpec"]

# As pickles from 0.1.0 name them.
sys.modules.update({f"{__name__}.spec": patch_spec, f"{__name__}.normalisers": normalisers})
