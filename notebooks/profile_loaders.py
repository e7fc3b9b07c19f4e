# %% [markdown]
# # Is the GPU waiting for data?
#
# We diagnose a MONAI pipeline, and then the same recipe on segloader. Run the cells in Jupyter
# (through jupytext) or VS Code, or the file as a script. It needs MONAI, but no GPU: a number
# stands for one. Run it on a quiet machine, since a busy one gives no verdict.

# %%
import math
import os
import time
from pathlib import Path

import segloader as sl
from segloader import augment, profiling

QUICK = os.environ.get("SEGLOADER_QUICK") == "1"
HERE = Path(globals().get("__file__", "notebook")).resolve().parent
DATA = next(p / "test_data" for p in (HERE, *HERE.parents) if (p / "test_data").is_dir())
OUT = Path("profiles/notebook")
OUT.mkdir(parents=True, exist_ok=True)

SIDE, SPACING = (16, 2.0) if QUICK else (64, 0.5)  # of a patch, in voxels and millimetres
BATCH = 2
GPU_STEP = 0.02  # seconds; a compiled Keras model, or your own training step, would do as well
SECONDS = 0.01 if QUICK else 2
cases = sl.read_cases(DATA / "train.csv")

# %% [markdown]
# ## A MONAI pipeline
#
# The scans are resampled and normalised once, and kept in memory. Each patch is cut out, turned,
# scaled and flipped, and then gets noise and gamma.


# %%
def monai_loader():
    from monai import data, transforms

    both, modes = ["image", "label"], ["bilinear", "nearest"]
    recipe = transforms.Compose(
        [
            transforms.LoadImaged(both, ensure_channel_first=True),
            transforms.Spacingd(both, (SPACING,) * 3, mode=modes),
            transforms.NormalizeIntensityd("image", channel_wise=True),
            transforms.SpatialPadd(both, (SIDE,) * 3),
            transforms.RandSpatialCropd(both, (SIDE,) * 3),
            transforms.RandAffined(
                both, prob=1, rotate_range=[math.radians(30)] * 3, scale_range=[0.2] * 3, mode=modes
            ),
            transforms.RandFlipd(both, prob=0.5),
            transforms.RandGaussianNoised("image", prob=1, std=0.1),
            transforms.RandAdjustContrastd("image", prob=1, gamma=(0.7, 1.5)),
        ]
    )
    files = [{"image": list(case.images), "label": case.label} for case in cases]
    return data.DataLoader(data.CacheDataset(files, recipe, progress=False), batch_size=BATCH)


try:
    theirs = monai_loader()
except ImportError:
    print("MONAI is not installed, so only segloader is diagnosed.")
else:
    print(profiling.diagnose(theirs, GPU_STEP, seconds=SECONDS))

    # Each transform has its row, in seconds per batch. `snakeviz` opens the profile.
    print(profiling.time_steps(theirs).head(5)[["mean", "share", "cpu", "gil"]].round(4))
    profiling.profile(theirs, OUT / "monai.prof")

# %% [markdown]
# ## The same recipe on segloader
#
# Resampling, cutting, turning, scaling and flipping are one interpolation here.

# %%
spec = sl.PatchSpec((SIDE,) * 3, num_classes=3, spacing=(SPACING,) * 3, labels="sparse")
recipe = augment.Augmentation(
    image=[augment.Rotate(30), augment.Scale((0.8, 1.2)), augment.Flip()],
    array=[augment.GaussianNoise(0.1), augment.Gamma((0.7, 1.5))],
)
ours = sl.TrainLoader(cases, spec, augment=recipe)

diagnosis = profiling.diagnose(ours, GPU_STEP, batch_size=BATCH, seconds=SECONDS)
print(diagnosis)
print(diagnosis.steps.head(5)[["mean", "share", "cpu", "gil"]].round(4))
calls = profiling.read_profile(profiling.profile(ours, OUT / "segloader.prof", batch_size=BATCH))
print(calls.nlargest(5, "tottime").drop(columns="file"))

# %% [markdown]
# A faster GPU would need more cores. This is the pace that each number of them should give.

# %%
print(diagnosis.scaling.round(4))

# %% [markdown]
# ## Look at the patches
#
# A fast loader of wrong patches helps nobody. The outlines should follow the anatomy.

# %%
figure = profiling.preview(ours)
figure.savefig(OUT / "preview.png")
figure  # noqa: B018

# %% [markdown]
# ## Keep watch in training
#
# `watch` goes round any loader in a loop of your own. With Keras's `fit`, list
# `profiling.WaitLogger()` among the callbacks.

# %%
batches = profiling.watch(ours.batches(BATCH))
for _image, _label in batches:
    time.sleep(GPU_STEP)  # your training step
print(batches)
