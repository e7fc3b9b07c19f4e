"""Where a loader's time and memory go, whether training waits for it, and what it delivers."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
