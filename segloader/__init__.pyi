from . import augment as augment
from . import inference as inference
from . import io as io
from . import normalize as normalize
from . import ops as ops
from . import profiling as profiling
from . import targets as targets
from . import training as training
from .cases.case import Case as Case
from .cases.reading import read_cases as read_cases
from .decoding.decode import Volume as Volume
from .decoding.decode import load_case as load_case
from .errors import DataError as DataError
from .errors import DataWarning as DataWarning
from .loaders.test import TestLoader as TestLoader
from .loaders.train import TrainLoader as TrainLoader
from .loaders.train import ValidationLoader as ValidationLoader
from .profiling import preview as preview
from .sampling.plan import PatchPlan as PatchPlan
from .spec.patch_spec import PatchSpec as PatchSpec
from .workflow.segmenter import Segmenter as Segmenter
from .workflow.study import train as train

__version__: str
