"""What the files in recorded/ that users would have stored were made from."""

import numpy as np

import segloader as sl
from segloader import normalize

SPECS = {
    "plain": sl.PatchSpec((16, 32, 32), 3),
    "full": sl.PatchSpec(
        (8, 32, 48),
        4,
        spacing=(2.5, 0.8, 0.75),
        normalize=[
            normalize.CT(low=-90.0, high=310.5, mean=80.25, std=41.0),
            normalize.HistogramMatch(levels=(0.1, 0.5, 0.9), landmarks=(0.0, 0.4, 1.0)),
            normalize.Quantiles(0.02, 0.97),
            normalize.Window(-100, 200),
            normalize.ZScore(nonzero=True),
            None,
        ],
        orientation="RAS",
        label_map={7: 1, 200: 3},
        ignore_label=255,
        regions=[(1, 2, 3), (2, 3), (3,)],
        deep_supervision=[(1, 2, 2), (2, 4, 4)],
        interpolation="cubic",
    ),
    "slices": sl.PatchSpec(
        (64, 64),
        2,
        normalize=None,
        orientation=None,
        labels="sparse",
        context=2,
        deep_supervision=1,
    ),
}

# The cached case, as (z, y, x).
IMAGE = (np.arange(4 * 5 * 6).reshape(4, 5, 6) * 37 % 501 - 200).astype(np.int16)
LABEL = (np.arange(4 * 5 * 6).reshape(4, 5, 6) // 7 % 3).astype(np.uint8)

# What the saved models are given.
PATCHES = np.sin(np.arange(2 * 4 * 4 * 4 * 2, dtype=np.float32)).reshape(2, 4, 4, 4, 2)
CLASSES = (np.arange(2 * 4 * 4 * 4) // 5 % 3).reshape(2, 4, 4, 4)
VOLUMES = IMAGE[None, None].astype(np.float32)
POINTS = 2 + 2 * np.cos(np.arange(2 * 3 * 3 * 3, dtype=np.float32)).reshape(1, 2, 3, 3, 3)
