# %% [markdown]
# # Is training waiting for data?
#
# We give a loader one needlessly slow step, find it, and check that the cure works. Run the cells
# in Jupyter (through jupytext) or VS Code, or the file as a script. It needs the `profiling` extra.

# %%
import os
from pathlib import Path

import keras
from scipy import ndimage

import segloader as sl
from segloader import augment, profiling

QUICK = os.environ.get("SEGLOADER_QUICK") == "1"
HERE = Path(globals().get("__file__", "notebook")).resolve().parent
DATA = next(p / "test_data" for p in (HERE, *HERE.parents) if (p / "test_data").is_dir())
OUT = Path("profiles/notebook")
OUT.mkdir(parents=True, exist_ok=True)
BATCH = 2


def median_filter(image, label, rng):
    return ndimage.median_filter(image, size=(3, 3, 3, 1)), label


def train_loader(*array_steps):
    recipe = augment.Augmentation(image=[augment.Rotate(30)], array=array_steps)
    return sl.TrainLoader(
        DATA / "train.csv", spec, samples_per_volume=2 if QUICK else 8, augment=recipe
    )


spec = sl.PatchSpec((16, 16, 16) if QUICK else (32, 48, 48), num_classes=3, spacing=(1, 1, 1))
slow = train_loader(augment.GaussianNoise(0.1), median_filter)

# %% [markdown]
# ## Look first
#
# A fast loader of wrong patches helps nobody. The outlines should follow the anatomy.

# %%
figure = profiling.preview(slow)
figure.savefig(OUT / "preview.png")
figure  # noqa: B018

# %% [markdown]
# ## Where the time goes
#
# The five stages are seconds per batch. On one thread they add up to about `step`.

# %%
loaders = {
    "train": slow,
    "validation": sl.ValidationLoader(DATA / "validation.csv", spec),
    "test": sl.TestLoader(DATA / "test.csv", spec),
}
stages = profiling.time_loaders(loaders, batch_size=BATCH, read_threads=1, batches=8)
print(stages.round(4).to_string())
figure = profiling.plot_stages(stages)
figure.savefig(OUT / "stages.png")
figure  # noqa: B018

# %% [markdown]
# `augment np` stands out, and the long table names the step.

# %%
print(profiling.time_steps(slow, batch_size=BATCH).head().round(4).to_string())

# %% [markdown]
# ## Does it matter?
#
# Only if the model is quicker than the loader. This tiny one is, as a real one on a GPU may be.
# `diagnose` trains for a moment with each change, and then puts the weights back.

# %%
model = keras.Sequential([keras.Input(slow.image_shape), keras.layers.Dense(3, "softmax")])
model.compile("adam", "categorical_crossentropy")
print(profiling.diagnose(slow, model, batch_size=BATCH, seconds=0.1 if QUICK else 2))

# %% [markdown]
# ## Cure it, and compare
#
# The built-in `Blur` smooths too. `snakeviz profiles/notebook/before.prof` shows the calls.

# %%
fast = train_loader(augment.GaussianNoise(0.1), augment.Blur(0.7))
before = profiling.profile(slow, OUT / "before.prof", batch_size=BATCH)
after = profiling.profile(fast, OUT / "after.prof", batch_size=BATCH)
print(profiling.read_profile(after).head(10).drop(columns="file").to_string())
changes = profiling.compare_profiles(before, after)
print(changes[["function", "tottime_before", "tottime_after"]].iloc[[0, 1, -2, -1]].to_string())

# %% [markdown]
# ## Threads and memory
#
# Open the timeline in Perfetto or chrome://tracing to see what each thread did.

# %%
profiling.trace(fast, OUT / "timeline.json", batch_size=BATCH)
print(profiling.stage_memory(fast, batch_size=BATCH).round(2))
print(profiling.device_memory())
figure = profiling.plot_threads(profiling.time_threads(fast, batch_size=BATCH))
figure.savefig(OUT / "threads.png")
figure  # noqa: B018

# %% [markdown]
# ## Keep watch in training
#
# The callback logs each epoch's share of waiting, beside the loss.

# %%
history = model.fit(
    fast.dataset(BATCH), epochs=2, shuffle=False, verbose=2, callbacks=[profiling.WaitLogger()]
)
print(history.history["wait_fraction"])
