import gc
import time
import tracemalloc

import keras
import numpy as np
import pytest
import tensorflow as tf

import segloader as sl
from segloader import profiling
from segloader._core.probe import STAGES
from tests.profiling.helpers import train_loader


def test_a_passing_allocation_is_charged_to_its_stage():
    def greedy(image, label, rng):
        block = np.ones(64 * 2**20, np.uint8)
        time.sleep(0.05)
        return image * block[0], label

    spec = sl.PatchSpec((32, 64, 64), 3)
    table = profiling.stage_memory(train_loader(greedy, spec=spec), batch_size=2, batches=2)
    assert list(table.index) == list(STAGES)
    assert 64 <= table.loc["augment np", "allocated"] < 68
    one_hot = 2 * 32 * 64 * 64 * 3 * 4 / 2**20
    assert one_hot <= table.loc["conv. img.", "allocated"] < one_hot + 1
    assert table.loc["get sample", "allocated"] < 1
    assert table.loc["augment np", "resident"] > table.loc["get sample", "resident"] + 32
    assert not tracemalloc.is_tracing()


def live(key, *holders):
    return profiling.device_memory(*holders).loc[key, "live"]


def test_tensorflows_tensors_variables_and_models_are_counted():
    with tf.device("CPU:0"):
        held = [tf.ones(2**20), {"a": tf.Variable(np.ones(2**20, np.float64))}]
        model = keras.Sequential([keras.Input((1024,)), keras.layers.Dense(256, use_bias=False)])
    held.append(held)
    assert live(("tensorflow", "CPU:0"), held, model) == 13
    assert live(("tensorflow", "CPU:0"), globals()) == 0
    assert np.isnan(live(("tensorflow", "CPU:0")))


def test_torchs_views_are_counted_once():
    torch = pytest.importorskip("torch")
    whole, layer = torch.ones(2**20), torch.nn.Linear(1024, 256, bias=False)
    held = whole[:10], whole.view(4, -1), torch.eye(2).to_sparse(), torch.ones(9, device="meta")
    assert live(("torch", "cpu"), held, layer) == 5


def test_no_other_threads_objects_are_touched(train, tmp_path, monkeypatch):
    """Holding a tuple that another thread is still building makes that thread fail."""
    for name in ("get_objects", "get_referrers"):
        monkeypatch.delattr(gc, name)
    assert len(profiling.device_memory(locals()))
    assert profiling.profile(train, tmp_path / "a.prof", batch_size=1, batches=1).exists()


def test_a_loader_gives_up_its_buffers_and_works_on():
    loader = train_loader(spec=sl.PatchSpec((32, 64, 64), 3))
    expected = train_loader(spec=loader.spec)[0]
    tracemalloc.start()
    try:
        loader[0]
        held = tracemalloc.get_traced_memory()[0]
        profiling.release_memory(loader)
        assert held - tracemalloc.get_traced_memory()[0] >= sum(a.nbytes for a in expected)
    finally:
        tracemalloc.stop()
    assert all(map(np.array_equal, loader[0], expected))
