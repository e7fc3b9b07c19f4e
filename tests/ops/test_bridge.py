"""Tensors crossing between torch and TensorFlow."""

import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from segloader.ops import bridge, to_tensorflow, to_torch
from segloader.ops.bridge import Loans

tf = pytest.importorskip("tensorflow")


@pytest.mark.parametrize("dtype", bridge.DTYPES)
def test_memory_is_shared_both_ways(device, dtype):
    source = torch.arange(6, device=device).view(2, 1, 3).to(getattr(torch, dtype))
    shared = to_tensorflow(source)
    back = to_torch(shared)
    assert shared.dtype.name == dtype and shared.shape == (2, 1, 3)
    assert shared.numpy().astype(complex).tolist() == source.tolist()
    assert (back.data_ptr(), back.dtype, back.device) == (
        source.data_ptr(),
        source.dtype,
        source.device,
    )


def test_a_write_on_one_side_shows_on_the_other():
    source = torch.zeros(4)
    shared = to_tensorflow(source)
    source[1] = 5
    assert float(tf.reduce_sum(shared)) == 5
    variable = tf.Variable([1.0, 2.0])
    to_torch(variable)[0] = 7
    assert variable.numpy().tolist() == [7, 2]


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.view(-1)[1:],  # misaligned
        lambda x: x.view(-1)[4:],  # aligned to 16 bytes only
        lambda x: x.T,
        lambda x: x[:, ::2],
        lambda x: x[0].expand(3, -1),
        lambda x: x[:1].T,
        lambda x: x[3, 3],
        lambda x: x[:0],
        lambda x: torch.complex(x, x).conj(),
        lambda x: torch.complex(x, x).conj().imag,
        lambda x: x.requires_grad_(),
    ],
)
def test_any_view_survives_tensorflows_kernels(device, view):
    source = view(torch.arange(400.0, device=device).view(20, 20))
    shared = to_tensorflow(source)
    np.testing.assert_array_equal(shared * shared, (source * source).numpy(force=True))
    assert torch.equal(to_torch(shared), source)


def test_memory_outlives_the_tensor_it_came_from(device):
    shared = to_tensorflow(torch.full((1000,), 3.0, device=device))
    back = to_torch(tf.fill([1000], 4.0))
    for _ in range(5):
        torch.zeros(1000, device=device), tf.fill([1000], 0.0)
    assert float(tf.reduce_sum(shared)) == 3000 and back.sum() == 4000


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: to_tensorflow(np.ones(3)), TypeError, "takes a torch tensor"),
        (lambda: to_tensorflow(torch.ones(3).to_sparse()), TypeError, "to_dense"),
        (lambda: to_tensorflow(torch.ones(3).to(torch.float8_e5m2)), TypeError, "float8"),
        (lambda: to_tensorflow(torch.ones(3, device="meta")), ValueError, "on meta"),
        (lambda: to_torch(torch.ones(3)), TypeError, "TensorFlow tensor"),
        (lambda: to_torch(tf.ragged.constant([[1], []])), TypeError, "dense"),
        (lambda: to_torch(tf.constant("text")), TypeError, "string"),
        (lambda: tf.function(to_torch, autograph=False)(tf.ones(3)), TypeError, "tf.py_function"),
        (lambda: bridge.tensorflow_device(torch.device("cuda:99")), RuntimeError, "GPU 99"),
    ],
)
def test_what_cannot_cross_is_an_error(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_gpus_that_the_frameworks_number_differently_are_refused(monkeypatch):
    second = [SimpleNamespace(name="/physical_device:GPU:1")]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda kind: second)
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: second)
    with pytest.raises(RuntimeError, match="CUDA_VISIBLE_DEVICES"):
        bridge._check_gpu.__wrapped__(0)


def test_lent_memory_is_held_until_tensorflow_lets_go_and_has_been_waited_for():
    loans, events = Loans(), []
    memory = np.zeros(16).view(type("Watched", (np.ndarray,), {"__del__": lambda _: freed()}))

    def freed():
        events.append("freed")

    source = loans.lend(torch.from_numpy(memory), lambda: events.append("waited"))
    assert source.data_ptr() == memory.ctypes.data
    shared = tf.experimental.dlpack.from_dlpack(torch.utils.dlpack.to_dlpack(source))
    del memory, source
    gc.collect()
    loans.settle()
    del shared
    assert events == []
    loans.settle()
    assert events == ["waited", "freed"]


def test_borrowed_memory_is_held_while_torch_has_any_view_of_it():
    loans, events = Loans(), []
    owner = tf.range(8.0)
    tensor, held = to_torch(owner), weakref.ref(owner)
    loans.hold(owner, tensor, lambda: events.append(("waited", held() is not None)))
    view = tensor.detach()[2:]
    del tensor, owner
    gc.collect()
    loans.settle()
    del view
    assert events == []
    loans.settle()
    loans.settle()
    assert events == [("waited", True)] and held() is None


def slowly(tensor):
    """The same values, after TensorFlow has kept its stream busy."""
    busy = tf.eye(4096)
    for _ in range(20):
        busy = busy @ busy
    return tensor * busy[0, 0]


@pytest.mark.gpu
class TestStreams:
    def test_tensorflow_waits_for_torch(self, cuda):
        with torch.cuda.stream(torch.cuda.Stream()):
            source = torch.zeros(1000, device=cuda)
            torch.cuda._sleep(200_000_000)
            assert float(tf.reduce_sum(to_tensorflow(source.fill_(1)))) == 1000

    def test_torch_waits_for_tensorflow(self, cuda):
        result = to_torch(slowly(tf.ones(1000)))
        assert result.is_cuda and result.sum() == 1000

    def test_torch_does_not_reuse_what_tensorflow_has_yet_to_read(self, cuda):
        result = slowly(to_tensorflow(torch.ones(1000, device=cuda)))
        others = [torch.zeros(1000, device=cuda) for _ in range(100)]
        assert float(tf.reduce_sum(result)) == 1000 and not torch.stack(others).any()
