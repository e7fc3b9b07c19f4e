# %% [markdown]
# # Train a U-Net and predict whole scans
#
# This notebook trains a 3D U-Net on MR scans of the hippocampus, on a CPU. It saves the model and
# its spec, predicts the test scans and plots them. Run it cell by cell, or as
# `python notebooks/train_unet.py`; it needs matplotlib. `segloader train` does such a study in one
# command, and this is a start for a loop of your own.
#
# The scans are Task04 of the Medical Segmentation Decathlon (Simpson et al., arXiv:1902.09063),
# scanned and traced at Vanderbilt University Medical Center, under CC BY-SA 4.0. Class 1 is the
# anterior hippocampus and class 2 the posterior.
#
# `SEGLOADER_DATA` names the folder with `train.csv`, `validation.csv` and `test.csv`.
# `SEGLOADER_QUICK=1` makes a few steps on the phantoms in `test_data/`, to see that all cells run.

# %%
import os
from pathlib import Path

import keras
import matplotlib.pyplot as plt
import numpy as np

import segloader as sl
from segloader import augment
from segloader.training import Dice, DiceCrossEntropy, VolumeDice, unet

ROOT = Path(sl.__file__).parents[1] if "__file__" not in globals() else Path(__file__).parents[1]
QUICK = os.environ.get("SEGLOADER_QUICK") == "1"
SHARED = Path(os.environ.get("SEGLOADER_SHARED", ROOT.resolve().parent / "shared"))
DATA = ROOT / "test_data" if QUICK else SHARED / "data/hippocampus"
DATA = Path(os.environ.get("SEGLOADER_DATA", DATA))
OUT = Path("runs/train_unet")
EPOCHS = 1 if QUICK else 5

OUT.mkdir(parents=True, exist_ok=True)
keras.utils.set_random_seed(0)

# %% [markdown]
# ## Patches
#
# The spec is all that training and prediction must share. The augmentation is light and has no
# flips, because the two classes differ by where they lie.

# %%
spec = sl.PatchSpec((32, 48, 32), num_classes=3, spacing=(1, 1, 1), labels="sparse")
steps = augment.Augmentation(
    image=[augment.Rotate(10, p=0.5), augment.Scale((0.9, 1.1), p=0.5)],
    array=[augment.GaussianNoise(0.1, p=0.15)],
)
train = sl.TrainLoader(
    DATA / "train.csv", spec, samples_per_volume=1 if QUICK else 4, augment=steps
)
validation = sl.TestLoader(DATA / "validation.csv", spec)
batches = train.dataset(2)

# %% [markdown]
# ## The model
#
# Its depth and strides follow the spec. Any Keras model with the same input and output will do.

# %%
model = unet(spec, train.image_shape[-1])

# %% [markdown]
# ## Training
#
# `VolumeDice` predicts the validation scans after every epoch, and the checkpoint keeps the model
# that does best on them.

# %%
total = EPOCHS * len(batches)
rate = keras.optimizers.schedules.CosineDecay(
    5e-4, total - total // 50, warmup_target=5e-3, warmup_steps=total // 50
)
model.compile(keras.optimizers.Adam(rate), DiceCrossEntropy(), metrics=[Dice(spec.num_classes)])
keep_best = keras.callbacks.ModelCheckpoint(
    OUT / "model.keras", monitor="val_volume_dice", mode="max", save_best_only=True
)
callbacks = [VolumeDice(validation), keep_best]
model.fit(batches, epochs=EPOCHS, shuffle=False, callbacks=callbacks, verbose=2)
spec.save(OUT / "spec.json")
print(f"Best validation Dice: {keep_best.best:.4f}")

# %% [markdown]
# ## Prediction
#
# From here on, only the two saved files are needed.

# %%
model = keras.saving.load_model(OUT / "model.keras")
test = sl.TestLoader(DATA / "test.csv", sl.PatchSpec.load(OUT / "spec.json"))
scores = test.predict(model, OUT / "predictions")
scores.to_csv(OUT / "scores.csv")
print(scores.mean().round(3).to_string())
dice = scores.filter(regex="^dice_").mean(axis="columns").sort_values()
print(f"Mean test Dice: {dice.mean():.4f}")

# %% [markdown]
# ## The worst, the median and the best case
#
# The prediction is filled in and the label outlined, in the sagittal slice with the most label.

# %%
cases = {case.id: case for case in test.cases}
colours = plt.get_cmap("tab10")
figure, panels = plt.subplots(1, 3, figsize=(13, 4), layout="constrained")
for panel, name in zip(panels, dice.index[[0, len(dice) // 2, -1]], strict=True):
    scan = sl.load_case(cases[name])
    path = next((OUT / "predictions").glob(f"{name}.*"))
    predicted = sl.load_case(sl.Case(name, cases[name].images, path)).label
    x = (scan.label > 0).sum(axis=(0, 1)).argmax()
    view = {"origin": "lower", "aspect": scan.spacing[0] / scan.spacing[1]}
    panel.imshow(scan.image[:, :, x, 0], cmap="gray", **view)
    filled = np.ma.masked_equal(predicted[:, :, x], 0)
    panel.imshow(filled, cmap=colours, vmin=0, vmax=10, alpha=0.4, **view)
    for number in range(1, spec.num_classes):
        panel.contour(scan.label[:, :, x] == number, [0.5], colors=[colours(number)])
    panel.set_title(f"{name}: Dice {dice[name]:.3f}")
    panel.set_axis_off()
figure.savefig(OUT / "overlays.png")
print(f"The model, its spec, the predictions and overlays.png are in {OUT}")
