"""Fast, repeatable tf.data loaders for medical image segmentation."""

from importlib.util import find_spec

import lazy_loader

from segloader import errors as errors

__version__ = "0.2.0"
__getattr__, _, __all__ = lazy_loader.attach_stub(__name__, __file__)
if find_spec("torch") is None:  # or `help` and `import *` would fail
    __all__.remove("ops")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
