"""Prediction with torch modules and `batches`, and the jobs that a Slurm array shares out."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import segloader as sl
from segloader.cli import main
from tests.inference.scans import names, oracle, plain_spec, random_label, voxels, write_case

PHANTOMS = Path(__file__).parents[2] / "test_data" / "train.csv"


@pytest.fixture
def cases(tmp_path):
    return [write_case(tmp_path, name, random_label(seed=n)) for n, name in enumerate("abc")]


def oracle_module(torch):
    """Scores `k * x - k * k / 2` are highest for the class k that x equals."""
    layer = torch.nn.Conv3d(1, 3, 1, dtype=torch.float64)
    layer.weight.data.view(-1)[:], layer.bias.data[:] = (
        torch.arange(3),
        -(torch.arange(3) ** 2) / 2,
    )
    return torch.nn.Sequential(layer, torch.nn.Dropout(0.9), torch.nn.Dropout(0.9).eval())


def test_a_module_gets_tensors_with_their_channels_first(cases):
    torch = pytest.importorskip("torch")

    loader, module = sl.TestLoader(cases, plain_spec()), oracle_module(torch)
    for model, options in [
        (module, {"mirror": "x"}),
        ([module, oracle], {"from_logits": True}),
        (lambda planes: [module[0](planes.double()), planes], {"framework": "torch"}),
    ]:
        scores = loader.predict(model, None, tolerance=None, **options)
        assert (scores[["dice_1", "dice_2"]] == 1).all(axis=None)
    assert [layer.training for layer in module.modules()] == [True, True, True, False]
    with pytest.raises(RuntimeError, match="to have 2 channels"):
        loader.predict(torch.nn.Conv3d(2, 3, 1), None)
    with pytest.raises(TypeError, match="ndarray"):
        loader.predict(module, None, framework="numpy")


def test_a_module_that_takes_arrays_is_in_evaluation_mode_meanwhile(cases):
    torch = pytest.importorskip("torch")

    class OnArrays(torch.nn.Sequential):
        def forward(self, images):
            assert torch.is_grad_enabled()
            return super().forward(torch.from_numpy(images).movedim(-1, 1).double()).movedim(1, -1)

    module = OnArrays(norm := torch.nn.BatchNorm3d(1, dtype=torch.float64), oracle_module(torch))
    options = {"tolerance": None, "from_logits": True, "framework": "numpy"}
    scores = sl.TestLoader(cases, plain_spec()).predict(module, None, **options)
    assert (scores[["dice_1", "dice_2"]] == 1).all(axis=None)
    assert module.training and norm.training and norm.num_batches_tracked == 0


def test_one_set_of_workers_serves_the_windows_of_every_case(tmp_path):
    labels = {"a": random_label()[:3, :4], "b": random_label()}
    cases = [write_case(tmp_path, name, label) for name, label in labels.items()]
    loader, pools = sl.TestLoader(cases, plain_spec((4, 4)), pad_to_multiple=4), set()
    for case, label in labels.items():
        for processes in (0, 1):
            batches = loader.batches(2, case=case, processes=processes)
            assert np.array_equal(voxels(loader.stitch(case, map(oracle, batches))), label)
        pools.add(batches._pool)
    assert len(pools) == 1


def test_shards_of_predict_share_out_the_cases(cases, tmp_path):
    loader, out = sl.TestLoader(cases, plain_spec()), tmp_path / "out"
    first = loader.predict(oracle, out, shard=(0, 2))
    assert names(out) == ["a.nii.gz", "c.nii.gz"]
    second = loader.predict(oracle, out, shard=(1, 2), skip_existing=True)
    assert pd.concat([first, second]).sort_index().equals(loader.predict(oracle, None))
    assert loader.predict(oracle, out, shard=(3, 4)).empty


@pytest.mark.parametrize("orientation", [None, "RAS"])
def test_shards_of_cache_fill_leave_a_loader_nothing_to_decode(tmp_path, orientation):
    spec = sl.PatchSpec((8, 8), 3, **({"orientation": orientation} if orientation else {}))
    spec.save(tmp_path / "spec.json")
    fill = ["cache", "fill", str(PHANTOMS), "--folder", str(cache := tmp_path / "cache")]
    fill += ["--spec", str(tmp_path / "spec.json")] if orientation else []
    for shard, total in [("1/3", 3), ("2/3", 5), ("9/10", 5), ("0/3", 8)]:
        assert main([*fill, "--shard", shard]) == 0
        assert len(entries := set(cache.glob("*.safetensors"))) == total
    sl.TrainLoader(PHANTOMS, spec, cache=cache)
    assert set(cache.glob("*.safetensors")) == entries


@pytest.mark.parametrize("sizing", [None, {"spacing": (4, 4, 4), "antialias": True}])
def test_cache_fill_takes_the_files_of_roi_and_maps(cases, tmp_path, sizing):
    rows = [{"image": case.images[0], "label": case.label, "side": case.label} for case in cases]
    pd.DataFrame(rows).to_csv(listed := tmp_path / "list.csv", index=False)
    spec = sl.PatchSpec((4, 4, 4), 3, **sizing or {})
    spec.save(tmp_path / "spec.json")
    fill = ["cache", "fill", str(listed), "--folder", str(cache := tmp_path / "cache")]
    fill += ["--spec", str(tmp_path / "spec.json")] if sizing else []
    fill += ["--roi=side", "--map=side", "--map=side:Mask()", "--map=side:Quantiles(0, high=0.9)"]
    assert [main([*fill, "--shard", shard]) for shard in ("0/2", "1/2", "4/5")] == [0, 0, 0]
    entries = set(cache.glob("*.safetensors"))
    kinds = {"a": None, "b": sl.normalize.Mask(), "c": sl.normalize.Quantiles(0, 0.9)}
    maps = {name: sl.targets.Map("side", normalize=kind) for name, kind in kinds.items()}
    sl.TrainLoader(listed, spec, cache=cache, roi="side", targets=maps)
    assert len(entries) > 6 and set(cache.glob("*.safetensors")) == entries


@pytest.mark.parametrize("wrong", ["Mask", "print(1)", "Quantiles(2)", "Window(x)", "Mask("])
def test_cache_fill_names_a_wrong_normaliser(wrong, capsys):
    with pytest.raises(SystemExit):
        main(["cache", "fill", str(PHANTOMS), "--map", f"dose:{wrong}"])
    assert f"{wrong!r} is no normaliser" in capsys.readouterr().err


def test_cache_fill_fails_when_it_cannot_fill_and_clear_takes_no_list(tmp_path, capsys):
    (blocked := tmp_path / "file").touch()
    assert main(["cache", "fill", str(PHANTOMS), "--folder", str(blocked / "cache")]) == 1
    assert main(["cache", "fill"]) == main(["cache", "clear", str(PHANTOMS)]) == 1
    with pytest.raises(SystemExit):
        main(["cache", "fill", str(PHANTOMS), "--shard", "4/4"])
    assert "from 0 to N-1" in capsys.readouterr().err


def test_cache_fill_fails_if_a_versioned_functions_results_cannot_be_kept(tmp_path, capsys):
    (code := tmp_path / "locked_step.py").write_text(
        "import threading\ndef step(image, lock=threading.Lock()): return image\nstep.version = 1\n"
    )
    options = ["--folder", str(tmp_path), "--preprocess", f"{code}:step"]
    assert main(["cache", "fill", str(PHANTOMS), *options]) == 1
    assert "not all cases could be kept" in capsys.readouterr().err


def test_a_shard_of_cache_fill_fails_if_all_shards_would_not_fit(tmp_path, capsys, monkeypatch):
    fill = ["cache", "fill", str(PHANTOMS), "--folder", str(tmp_path), "--shard", "0/4"]
    assert main(fill) == 0
    size = sum(entry.stat().st_size for entry in tmp_path.glob("*.safetensors"))
    monkeypatch.setenv("SEGLOADER_CACHE_LIMIT", f"{2 * size // 1000}kB")
    assert main(fill) == 1
    assert "all 8 cases need" in capsys.readouterr().err
