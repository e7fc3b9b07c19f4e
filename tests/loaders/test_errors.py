"""Bad data is refused when a loader is built, and failures in `fit` end the process."""

import json
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import segloader as sl
from tests.scans import noise_case, raw_spec, write_case


@pytest.mark.parametrize("loader", ["TrainLoader", "ValidationLoader", "TestLoader"])
def test_one_error_lists_every_bad_case(tmp_path, loader):
    good, image = noise_case(tmp_path, "good"), np.indices((12, 20, 22)).sum(0).astype(np.float32)
    (tmp_path / "junk.nii.gz").write_bytes(b"no image" * 100)
    cases = [
        good,
        sl.Case("lost", tmp_path / "gone.nii.gz", good.label),
        sl.Case("junk", tmp_path / "junk.nii.gz", good.label),
        sl.Case("astray", good.images, noise_case(tmp_path, "wider", spacing=(2, 2, 2)).label),
        write_case(tmp_path, "white", image, (image > 9).astype(np.uint8) * 255),
    ]
    with pytest.raises(sl.DataError) as error:
        getattr(sl, loader)(cases, raw_spec((4, 4), 3))
    title, *lines = str(error.value).splitlines()
    assert title.startswith("4 of 5 cases")
    for line, words in zip(
        lines, ["gone.nii.gz", "junk.nii.gz", "wider_label.mha", "label_map={255: 1}"], strict=True
    ):
        assert words in line


def test_an_unlisted_value_is_never_merged_with_a_listed_one(tmp_path):
    label = np.array([[[0, 1, 2, 4]]], np.uint8)
    case = write_case(tmp_path, "a", label.astype(np.float32), label)
    _, classes = sl.TrainLoader([case], raw_spec((1, 4), 4, label_map={4: 3}))[0]
    assert classes.tolist() == [[0, 1, 2, 3]]
    with pytest.raises(sl.DataError, match="Add 2 to label_map"):
        sl.TrainLoader([case], raw_spec((1, 4), 4, label_map={4: 2}))


def test_every_odd_file_has_its_outcome_through_a_loader(shared):
    folders, wrong = sorted((shared / "odd_files").glob("*/expected.json")), []
    for path in folders:
        expected = json.loads(path.read_text(encoding="utf-8"))
        label_map = {int(value): number for value, number in expected.get("label_map", {}).items()}
        arrays = dict(np.load(path.with_suffix(".npz"))) if expected["outcome"] == "reads" else {}
        spec = raw_spec(
            arrays["label"].shape if arrays else (4, 4),
            expected["num_classes"],
            label_map=label_map,
        )
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                loader, refusal = (
                    sl.ValidationLoader(path.with_name("cases.csv"), spec, samples_per_volume=1),
                    "",
                )
            except sl.DataError as error:
                refusal = str(error)
        if arrays:
            number = [loader.plan(n).case for n in range(len(loader))].index(expected["ids"][0])
            image, label = loader[number]
            classes = np.vectorize(lambda value, known=label_map: known.get(value, value))(
                arrays["label"]
            )
            right = (
                not refusal
                and np.allclose(image, arrays["image"], atol=1e-3)
                and (label == classes).all()
            )
        else:
            heard = [str(w.message) for w in caught if w.category is sl.DataWarning]
            said = refusal if expected["outcome"] == "refused" else "\n".join([refusal, *heard])
            right = all(name in said for name in expected["names"]) and any(
                word in said.lower() for word in expected["any_of"]
            )
        if not right:
            wrong.append(path.parent.name)
    assert len(folders) >= 75 and wrong == []


FIT = """
import os, signal, sys, time
import keras
import segloader as sl
import segloader.loaders.feeds.tensorflow.dataset

# Each failure gets a process of its own. They share the imports, which start nothing.
for failure in sys.argv[2:]:
    if not os.fork():
        break
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
else:
    os._exit(0)
os.dup2(os.open(failure, os.O_WRONLY | os.O_CREAT), 2)
signal.signal(signal.SIGINT, signal.default_int_handler)

def fragile(image, label, rng):
    time.sleep(0.005)
    if failure == "step" and started:
        raise KeyError("no such atlas")
    return image, label

def before_batch(batch, logs):
    if batch == 3:
        started.append(batch)
        signal.alarm(60)  # only a hang takes this long
        if failure == "callback":
            raise OSError("disk full")
        # Ctrl-C lands here: inside its own get_next_as_optional, TensorFlow 2.22 may abort.
        if failure == "interrupt":
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(60)

started = []
augment = sl.augment.Augmentation(image=[sl.augment.Rotate(30)], array=[fragile])
train = sl.TrainLoader(sys.argv[1], sl.PatchSpec((8, 16, 16), 3), augment=augment)
model = keras.Sequential([keras.Input(train.image_shape), keras.layers.Dense(3, "softmax")])
model.compile("sgd", "categorical_crossentropy")
callback = keras.callbacks.LambdaCallback(on_train_batch_begin=before_batch)
dataset = train.dataset(2, read_threads=4)
model.fit(dataset, epochs=10**6, shuffle=False, verbose=0, callbacks=[callback])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks after importing TensorFlow")
def test_a_failure_in_fit_ends_the_process(tmp_path):
    failures = {
        "callback": ["disk full"],
        "interrupt": ["KeyboardInterrupt"],
        "step": ["the step fragile failed on case phantom_", "no such atlas"],
    }
    listed = Path(__file__).parents[2] / "test_data" / "train.csv"
    codes = subprocess.check_output([sys.executable, "-c", FIT, listed, *failures], cwd=tmp_path)
    for (failure, words), code in zip(failures.items(), codes.split(), strict=True):
        errors = (tmp_path / failure).read_text()
        assert int(code) in (1, -signal.SIGINT), errors
        assert all(word in errors for word in words), errors


def test_a_3d_spec_on_pictures_gets_a_warning(tmp_path):
    case = noise_case(tmp_path, shape=(1, 9, 9))
    with pytest.warns(sl.DataWarning, match="mostly padding"):
        sl.TrainLoader([case], raw_spec((4, 8, 8)))


def test_a_proposed_spec_must_fit_its_cases(tmp_path):
    with pytest.raises(sl.DataError, match="holds the value 2, but num_classes is 2"):
        sl.PatchSpec.from_cases([noise_case(tmp_path)], num_classes=2)


def test_a_scan_is_no_list(tmp_path):
    with pytest.raises(sl.DataError, match="is an image"):
        sl.read_cases(noise_case(tmp_path).label)
