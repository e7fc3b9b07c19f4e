"""A warning for torch's `DataLoader`, which would take an endless stream for a fixed set."""

import sys
import warnings


def warn_if_torch_asks() -> None:
    """Call this from `__len__`, which torch's samplers call in the trainer's own process."""
    frame, level = sys._getframe(2), 3
    if not frame.f_globals.get("__name__", "").startswith("torch.utils.data."):
        return
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("torch."):
        frame, level = frame.f_back, level + 1
    warnings.warn(
        "torch's DataLoader gives the same patches in every epoch, as it always asks for the same "
        'numbers. Loop over loader.batches(batch_size, framework="torch") in its place.',
        stacklevel=level,
    )
