"""Write recorded/. This script is run against the release, 0.1.0, never against today's code:

    git worktree add ../release 357d744
    PYTHONPATH=../release python tests/release/record.py [streams] [interface] [stored] [examples]

A test here that fails has found a change that users would notice. Mend the code; record again only
to pin something more.
"""

import json
import os
import pstats
import re
import runpy
import shutil
import sys
import tempfile
from importlib import import_module
from inspect import isclass, ismodule
from pathlib import Path

import interface
import numpy as np
import SimpleITK as sitk
import stored
import streams

import segloader as sl

RELEASE = Path(sl.__file__).parents[1]
RECORDED = Path(__file__).parent / "recorded"


def write_json(name, content):
    """With a line for each innermost record, so that a difference can be read."""

    def text(value, depth):
        if len(line := json.dumps(value)) < 100 or depth == 3 or isinstance(value, str):
            return line
        indent = "\n" + " " * (depth + 1)
        if isinstance(value, list):
            return "[" + ",".join(indent + text(item, 3) for item in value) + "]"
        items = (f"{indent}{json.dumps(key)}: {text(v, depth + 1)}" for key, v in value.items())
        return "{" + ",".join(items) + "}"

    (RECORDED / name).write_text(text(content, 0) + "\n", "utf-8")


def ties(loader, number):
    """The patch's voxels that lie halfway between two of the scan's."""
    plan = loader.plan(number)
    case = next(case for case in loader.cases if case.id == plan.case)
    sizes = sl.load_case(case, orientation=loader.spec.orientation).spacing[-plan.ndim :]
    offsets = np.moveaxis(np.indices(plan.shape), 0, -1) - (np.array(plan.shape) - 1) / 2
    index = plan.centre[-plan.ndim :] + offsets * plan.spacing @ np.transpose(plan.matrix) / sizes
    return (abs(index % 1 - 0.5) < 1e-4).any(axis=-1)


def record_streams():
    facts, arrays = {}, {}
    for stream, make in streams.streams().items():
        loader, count = make()
        facts[stream], found = streams.observe(loader, count)
        for name, array in found.items():
            if not streams.is_image(name):
                array = array.astype(np.int8)
                if (tied := np.stack([ties(loader, number) for number in range(count)])).any():
                    array[tied] = streams.TIE
            arrays[stream + name] = array
    for kind, arguments in streams.WINDOWS.items():
        arrays |= {f"test, {kind}/{k}": v for k, v in streams.windows(*arguments).items()}
    np.savez_compressed(RECORDED / "patches.npz", **arrays)
    write_json("plans.json", facts)
    write_json("orders.json", {k: streams.order(*v) for k, v in streams.ORDERS.items()})
    recipes = {k: sl.augment.nnunet(streams.spec_of(v)) for k, v in streams.NNUNET.items()}
    write_json("nnunet.json", {k: [*map(repr, (*v.image, *v.array))] for k, v in recipes.items()})


def record_interface():
    reference = runpy.run_path(str(RELEASE / "docs" / "make_reference.py"))
    names = {"segloader.cli:main": interface.parameters(interface.main)}
    names |= dict.fromkeys(["segloader.errors:DataError", "segloader.errors:DataWarning"])
    for suffix in [*reference["MODULES"], ".loaders", ".sampling"]:
        module = import_module(f"segloader{suffix}")
        for name in module.__all__:
            path, thing = f"{module.__name__}:{name}", getattr(module, name)
            called = not ismodule(thing) and callable(thing)
            called = called and reference["signature"](name, thing) != name
            names[path] = interface.parameters(thing) if called else None
            if isclass(thing) and suffix not in (".loaders", ".sampling"):
                for title, _, member in reference["members"](thing):
                    is_method = not isinstance(member, property)
                    names[f"{path}.{title}"] = interface.parameters(member) if is_method else None
    write_json("signatures.json", names)
    write_json("commands.json", interface.commands())


def record_stored():
    import keras

    for name, spec in stored.SPECS.items():
        spec.save(RECORDED / f"spec_{name}.json")

    shutil.rmtree(RECORDED / "cache", ignore_errors=True)
    sitk.WriteImage(sitk.GetImageFromArray(stored.IMAGE), "image.nii.gz")
    sitk.WriteImage(sitk.GetImageFromArray(stored.LABEL), "label.nii.gz")
    case = sl.Case("small", ["image.nii.gz"], "label.nii.gz")
    loader = sl.TrainLoader([case], sl.PatchSpec((2, 4, 4), 3), cache=RECORDED / "cache")

    profile = sl.profiling.profile(loader, "train.prof", batch_size=2)
    pstats.Stats(str(profile)).strip_dirs().dump_stats(RECORDED / "train.prof")
    table = sl.profiling.read_profile(RECORDED / "train.prof")

    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input(stored.PATCHES.shape[1:]), keras.layers.Dense(3)])
    loss = sl.training.DiceCrossEntropy(from_logits=True, dice_weight=0.7, batch_dice=False)
    model.compile("adam", loss, weighted_metrics=[sl.training.Dice(3, from_logits=True)])
    model.train_on_batch(stored.PATCHES, stored.CLASSES)
    model.save(RECORDED / "segmenter.keras")

    volume, points = keras.Input(stored.VOLUMES.shape[1:]), keras.Input(stored.POINTS.shape[1:])
    sampler = sl.ops.GridSample3D(offset=(-1, 0.5, 0), inv_scale=(1.2, 1, 0.5))
    warp = keras.Model([volume, points], sampler(volume, points))
    warp.save(RECORDED / "warp.keras")

    results = {
        "profile": [list(table.columns), len(table), table.ncalls.sum(), table.tottime.sum()],
        "segmenter": model.evaluate(stored.PATCHES, stored.CLASSES, verbose=0, return_dict=True),
        "warp": warp([stored.VOLUMES, stored.POINTS]).numpy().ravel(),
    }
    write_json("results.json", streams.plain(results))


def record_examples():
    for page in [RELEASE / "README.md", *(RELEASE / "docs").glob("*.md")]:
        text = page.read_text("utf-8")
        blocks = re.findall(r"(<!-- not run -->\s*)?```python\n(.*?)```", text, re.S)
        if code := "\n".join(code for skipped, code in blocks if not skipped):
            (RECORDED / "examples").mkdir(exist_ok=True)
            (RECORDED / "examples" / f"{page.stem}.txt").write_text(code, "utf-8")


if __name__ == "__main__":
    if sl.__version__ != "0.1.0" or not (RELEASE / "segloader" / "io" / "shelf.py").exists():
        sys.exit(f"{RELEASE} is not the release.\n\n{__doc__}")
    RECORDED.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["SEGLOADER_CACHE"] = folder
        for part in sys.argv[1:] or ["streams", "interface", "stored", "examples"]:
            globals()[f"record_{part}"]()
