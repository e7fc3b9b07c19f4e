"""TensorFlow's claim on the GPU, and Triton's need of a compiler, with stand-ins for both."""

import contextlib
import subprocess
import sys
from types import SimpleNamespace as Fake

import numpy as np
import pytest

from segloader.decoding.summary import Voxels
from segloader.engines import make_engine

torch = pytest.importorskip("torch")

from segloader.ops import bridge  # noqa: E402

ADVICE = "TF_FORCE_GPU_ALLOW_GROWTH=true"


@pytest.fixture
def gpu(monkeypatch):
    """One GPU that both frameworks see, with TensorFlow's default settings."""
    gpu = Fake(name="/physical_device:GPU:0", growth=None, shares=None, visible=True)
    config = Fake(
        get_visible_devices=lambda kind: [gpu] * gpu.visible,
        list_logical_devices=lambda kind: [gpu],
        get_logical_device_configuration=lambda device: device.shares,
        experimental=Fake(get_memory_growth=lambda device: device.growth),
    )
    monkeypatch.setitem(sys.modules, "tensorflow", Fake(config=config))
    monkeypatch.delenv("TF_FORCE_GPU_ALLOW_GROWTH", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda number: (2**34, 2**34))
    bridge._check_gpu.cache_clear()
    yield gpu
    bridge._check_gpu.cache_clear()


@pytest.mark.parametrize(
    ("variable", "settings", "warns"),
    [
        (None, {}, True),
        ("1", {}, True),  # TensorFlow takes only "true"
        ("false", {"growth": True}, True),
        ("true", {}, False),
        (None, {"growth": True}, False),
        (None, {"shares": [Fake(memory_limit=8000)]}, False),
        (None, {"visible": False}, False),
    ],
)
def test_the_engine_says_what_to_set(gpu, monkeypatch, recwarn, variable, settings, warns):
    vars(gpu).update(settings)
    if variable:
        monkeypatch.setenv("TF_FORCE_GPU_ALLOW_GROWTH", variable)
    make_engine("cuda")
    assert any(ADVICE in str(warning.message) for warning in recwarn) == warns


def test_tensorflow_imported_after_the_loader_was_built(gpu, monkeypatch, recwarn):
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "tensorflow")
        engine = make_engine("cuda")
    assert not recwarn
    with pytest.warns(RuntimeWarning, match=ADVICE):
        bridge.tensorflow_device(torch.device(engine.device))  # as dataset() does

    def full(*_, **__):
        raise torch.cuda.OutOfMemoryError

    monkeypatch.setattr(torch.Tensor, "to", full)
    with pytest.raises(torch.cuda.OutOfMemoryError, match=ADVICE):
        engine.volumes(Voxels(np.zeros((1, 2, 2, 2), np.uint8), None, {}), 0)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (RuntimeError("Failed to find C compiler."), r"C compiler.*Python\.h"),
        (subprocess.CalledProcessError(1, "gcc"), r"C compiler.*Python\.h"),
        (FileNotFoundError(2, "No such file", "cc"), r"C compiler.*Python\.h"),
        (RuntimeError("illegal memory access"), "^illegal memory access$"),
    ],
)
def test_triton_without_a_compiler(monkeypatch, error, message):
    pytest.importorskip("triton")
    from segloader.ops.sampling import cuda

    def launch(*_, **__):
        raise error

    monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
    with pytest.raises(RuntimeError, match=message):
        cuda._launch({(1,): launch}, (), torch.ones(1, 1, 2, 2, 2), torch.ones(1, 3))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
def test_tensorflow_leaves_torch_room_on_this_gpu():
    pytest.importorskip("tensorflow")
    assert not bridge.tensorflow_takes_all(0), bridge.ADVICE
