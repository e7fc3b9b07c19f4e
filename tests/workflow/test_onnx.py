"""Exported folders, and ONNX files as networks."""

import subprocess
import sys

import keras
import numpy as np
import pytest

import segloader as sl
from segloader.cli import main
from tests.inference.scans import assert_same_image, plain_spec, random_label, voxels, write_case

onnx = pytest.importorskip("onnx")

WITHOUT_TENSORFLOW = """import sys
sys.modules.update(tensorflow=None, keras=None)
from segloader.cli import main
sys.exit(main(sys.argv[1:]))"""


@pytest.fixture
def case(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_case(tmp_path, "a", random_label())


def write_network(shape):
    """Logits that read the label off the scan, with the weights in a second file as torch's."""
    helper, real = onnx.helper, onnx.TensorProto.FLOAT
    weights = {"w": np.float32([0, 2, 4]).reshape(3, 1, 1, 1, 1), "b": np.float32([0, -1, -4])}
    graph = helper.make_graph(
        [helper.make_node("Conv", ["x", "w", "b"], ["y"])],
        "network",
        [helper.make_tensor_value_info("x", real, shape)],
        [helper.make_tensor_value_info("y", real, None)],
        [onnx.numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
    onnx.save(model, "n.onnx", save_as_external_data=True, location="n.data", size_threshold=0)
    return "n.onnx"


def test_an_export_predicts_the_same_without_tensorflow(case, tmp_path, capsys):
    keras.utils.set_random_seed(0)
    image = keras.Input((6, 8, 3))
    label = keras.layers.Softmax()(keras.layers.Conv2D(3, 3, padding="same")(image))
    network = keras.Model(image, {"depth": keras.layers.Dense(1)(image), "label": label})
    spec = sl.PatchSpec(
        (6, 8),
        3,
        context=1,
        spacing=(1.5, 0.5),
        normalize=sl.normalize.Window(0, 2),
        antialias=True,
    )
    sl.Segmenter(network, spec, mirror="x").save("model")
    assert main(["export", "model", "-o", "onnx"]) == 0
    assert main(["predict", "model", "images", "first"]) == 0
    command = [sys.executable, "-c", WITHOUT_TENSORFLOW, "predict", "onnx", "images", "second"]
    subprocess.run(command, check=True, timeout=300)
    assert len(np.unique(voxels("first/a.nii.gz"))) > 1
    assert_same_image("second/a.nii.gz", "first/a.nii.gz")
    readme = (tmp_path / "onnx/README.md").read_text("utf-8")
    assert all(part in readme for part in ("(1.5, 0.5) mm", "(6, 8)", "from 0 to 2", "class 2"))
    assert readme.index("Smooth") < readme.index("Normalise") < readme.index("Resample it")
    assert main(["export", "model", "-o", "model"]) == 1
    assert "would be lost" in capsys.readouterr().err


def test_an_export_that_gives_other_scores_is_refused(tmp_path):
    class Unsteady(keras.Layer):
        def call(self, x):
            return x * (1 if hasattr(x, "numpy") else 2)  # otherwise once it is traced

    layers = [keras.Input((6, 8, 1)), Unsteady(), keras.layers.Dense(3, "softmax")]
    with pytest.raises(sl.DataError, match="from Keras's"):
        sl.Segmenter(keras.Sequential(layers), plain_spec((6, 8))).export(tmp_path / "onnx")
    assert not (tmp_path / "onnx").exists()


@pytest.mark.parametrize("shape", [(1, 1, 4, 6, 5), ("batch", 1, "z", "y", "x")])
def test_an_onnx_file_is_handed_on_as_a_folder(case, tmp_path, shape):
    model = sl.Segmenter(write_network(shape), plain_spec(), from_logits=True)
    (tmp_path / "n.data").unlink()
    for _ in range(2):
        model.save("model")
    sl.Segmenter.load("model").predict([case], "out")
    assert_same_image("out/a.nii.gz", case.label)
    assert "by a softmax" in (tmp_path / "model/README.md").read_text("utf-8")

    (tmp_path / "model/README.md").write_text("My notes")
    with pytest.raises(sl.DataError, match="would be lost"):
        model.save("model")
    (tmp_path / "model/network_0.onnx").write_bytes(b"")
    with pytest.raises(sl.DataError, match=r"network_0\.onnx is damaged"):
        sl.Segmenter.load("model")


@pytest.mark.parametrize(
    ("shape", "told"), [((1, 1, 5, 6, 4), "takes windows of"), ((2, 1, 4, 6, 5), "1 or free")]
)
def test_a_network_that_does_not_fit_is_refused(case, shape, told):
    with pytest.raises((ValueError, sl.DataError), match=told):
        sl.Segmenter(write_network(shape), plain_spec())
    with pytest.raises(sl.DataError, match="no whole ONNX file"):
        sl.Segmenter("none.onnx", plain_spec())
