"""The trainer's batches, against nnU-Net's own loader and transforms."""

import json
import os
import threading
from collections import Counter

import numpy as np
import pytest
from scipy import ndimage, stats

pytest.importorskip("nnunetv2")

import torch
from acvl_utils.cropping_and_padding.bounding_boxes import crop_and_pad_nd
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.training.nnUNetTrainer.variants.data_augmentation import nnUNetTrainerNoMirroring

from segloader import DataError, augment
from segloader.integrations.nnunet.patches import is_interpolated
from segloader.integrations.nnunet.preprocessed import OFFSET, rim_widths
from segloader.integrations.nnunet.trainer import nnUNetTrainerSegloader
from segloader.sampling.plan import changed

pytestmark = pytest.mark.usefixtures("no_unexpected_warnings")

PLAIN = {"background": 0, "one": 1, "two": 2, "three": 3}
IGNORING = {"background": 0, "one": 1, "two": 2, "ignore": 3}
REGIONS = {"background": 0, "both": [1, 2], "two": 2, "ignore": 3}
SOLID, THIN, FLAT = (8, 12, 10), (4, 16, 14), (12, 10)


def scan(shape, seed):
    """Two smooth channels, and a label of -1 to 3 in blobs."""
    noise = np.random.default_rng(seed).normal(size=(3, *shape))
    smooth = ndimage.gaussian_filter(noise, (0, 2, 2, 2))
    smooth /= smooth.std()
    label = np.digitize(smooth[2], np.quantile(smooth[2], [0.15, 0.6, 0.8, 0.9])) - 1
    return (smooth[:2] + 5).astype(np.float32), label[None].astype(np.int8)


@pytest.fixture
def make(tmp_path, monkeypatch):
    """Makes a trainer for a data set with these scans, without building its network."""
    monkeypatch.setenv("nnUNet_preprocessed", str(tmp_path))
    monkeypatch.setenv("nnUNet_results", str(tmp_path / "results"))
    monkeypatch.setenv("nnUNet_n_proc_DA", "0")
    folder = tmp_path / "Dataset001_Test" / "data"
    folder.mkdir(parents=True)

    def make(patch, scans, labels=PLAIN, kind=nnUNetTrainerSegloader, **settings):
        strides = [[1, 1, 1], [1, 2, 2], [2, 2, 1], [1, 1, 1]]
        configuration = {
            "data_identifier": "data",
            "batch_size": 6,
            "patch_size": list(patch),
            "use_mask_for_norm": [False, True],
            "architecture": {"arch_kwargs": {"strides": [s[-len(patch) :] for s in strides]}},
        }
        plans = {
            "dataset_name": "Dataset001_Test",
            "plans_name": "plans",
            "continue_training": False,
            "configurations": {"test": configuration | settings},
        }
        description = {"labels": labels, "regions_class_order": [1, 2]}
        trainer = kind(plans, "test", "all", description, torch.device("cpu"))
        trainer._set_batch_size_and_oversample()
        manager = trainer.label_manager
        groups = manager.foreground_regions if manager.has_regions else manager.foreground_labels
        groups += [[-1, *manager.all_labels]] * manager.has_ignore_label
        for number, (image, label) in enumerate(scans):
            places = DefaultPreprocessor._sample_foreground_locations(label, groups)
            name, whole = str(folder / f"case{number}"), (1, *label.shape[1:])
            if not (folder / f"case{number}.pkl").exists():
                properties = {"class_locations": places}
                nnUNetDatasetBlosc2.save_case(image, label, properties, name, whole, whole)
        return trainer

    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        np.random.seed(0)  # noqa: NPY002 - nnU-Net draws from the global generator
        yield make


def window_corner(planner, plan):
    window, shape = (np.array((1, *sizes)[-3:]) for sizes in (planner.window, planner.shape))
    middle = (
        (window - 1) / 2 if is_interpolated(plan) else window // 2 - shape // 2 + shape / 2 - 0.5
    )
    corner = plan.centre - middle - rim_widths(plan.ndim)
    assert (corner == corner.round()).all()
    return tuple(corner.astype(int).tolist())


@pytest.mark.parametrize("patch", [SOLID, THIN, FLAT])
def test_the_same_draws_give_nnunets_patch(make, patch, monkeypatch):
    image, label = scan((20, 30, 27), 0)
    reader = make(patch, [(image, label)]).get_dataloaders()[0]._reader
    planner, plan_of = reader.planner, type(reader.planner).plan
    monkeypatch.setattr(
        type(planner), "plan", lambda *given: changed(plan_of(*given), array_steps=())
    )
    own = make(patch, [], kind=nnUNetTrainer)
    turn, thin, _, axes = own.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
    steps = own.get_training_transforms(patch, turn, None, axes, thin).transforms[: 1 + 2 * thin]
    spatial, cut, agreeing = steps[thin], 0, []
    for number in range(60):
        plan = planner.plan(number, 0, planner.store.open(0), None)
        cut += reader.planned(number).voxels.image.shape != planner.store.open(0).image.shape
        drawn = {type(step): parameters for step, parameters in plan.image_steps}
        angles = np.radians(drawn.get(augment.Rotate, (0, 0, 0)))
        spatial.p_rotation, spatial.p_scaling = augment.Rotate in drawn, augment.Scale in drawn
        spatial.rotation = lambda image, dim, angles=angles: angles[dim * (image.ndim == 4)]
        spatial.scaling = drawn.get(augment.Scale, [1])[-1]
        corner = window_corner(planner, plan)
        box = [[at, at + n] for at, n in zip(corner, (1, *planner.window)[-3:], strict=True)]
        parts = image, label.astype(np.int16)
        image_part, label_part = (
            torch.from_numpy(crop_and_pad_nd(part, box, blank)).reshape(-1, *planner.window)
            for part, blank in zip(parts, (0, -1), strict=True)
        )
        expected = {"image": image_part, "segmentation": label_part}
        for step in steps:
            expected = step(**expected)
        flipped = ["zyx".index(axis) - 3 for axis in drawn[augment.Flip]]
        channels, (classes,) = (
            np.flip(expected[key].numpy(), flipped) for key in ("image", "segmentation")
        )
        (ours,), (codes,) = reader.images_and_codes([number])
        np.testing.assert_allclose(ours, channels, atol=2e-4)
        agreeing.append(np.mean(np.maximum(codes.astype(int) - OFFSET, -1) == classes))
        assert agreeing[-1] == 1 or is_interpolated(plan)
    assert cut > 0
    assert np.mean(agreeing) > 0.97  # nnU-Net interpolates each class, and we take the nearest


@pytest.mark.parametrize(
    ("patch", "labels", "empty"),
    [(SOLID, PLAIN, False), (FLAT, PLAIN, True), (THIN, REGIONS, False), (FLAT, IGNORING, True)],
)
def test_windows_lie_where_nnunets_do(make, patch, labels, empty):
    image, label = scan((5, 15, 18), 1)
    if empty:
        label[(label == 1) | (label == 2) | (label == 3) & (labels is PLAIN)] = 0
    ours = make(patch, [(image, label)], labels).get_dataloaders()
    theirs = make(patch, [], labels, nnUNetTrainer).get_dataloaders()
    for batches, loader in zip(ours, (each.data_loader for each in theirs), strict=True):
        planner, places = batches._reader.planner, loader._data["case0"][3]["class_locations"]
        voxels, corners = planner.store.open(0), {False: ([], []), True: ([], [])}
        for number in range(1200):
            on_foreground = loader.get_do_oversample(number % 6)
            found, expected = corners[on_foreground]
            found.append(window_corner(planner, planner.plan(number, 0, voxels, None)))
            expected.append(loader.get_bbox(label.shape[1:], on_foreground, places)[0])
        for found, expected in corners.values():
            for a, b in zip(np.transpose(found), np.transpose(expected), strict=True):
                counts = Counter(a), Counter(b)
                table = [[count[at] for at in {*a, *b}] for count in counts]
                assert stats.chi2_contingency(table).pvalue > 1e-4


@pytest.mark.parametrize(
    ("patch", "labels"),
    [(SOLID, PLAIN), (THIN, REGIONS), (FLAT, IGNORING), ((7, 10, 9), PLAIN | {"three": 300})],
)
def test_targets_are_nnunets(make, patch, labels):
    image, label = scan((9, 15, 18), 2)
    if labels.get("three") == 300:
        label = np.where(label == 3, np.int16(300), label)
    batches = make(patch, [(image, label)], labels).get_dataloaders()[0]
    theirs = make(patch, [], labels, nnUNetTrainer).get_dataloaders()[1]
    batch, like = next(batches), next(theirs)
    images, codes = batches._reader.images_and_codes(range(6))
    classes = torch.from_numpy(np.maximum(codes.astype(np.int16) - OFFSET, -1))
    assert {-1, label.max()} <= set(classes.unique().tolist())
    for place in range(6):
        expected = theirs.data_loader.transforms(segmentation=classes[place, None].clone())
        for level, wanted in zip(batch["target"], expected["segmentation"], strict=True):
            assert torch.equal(level[place], wanted)
    np.testing.assert_array_equal(batch["data"][:, 0], images[:, 0])
    np.testing.assert_array_equal(batch["data"][:, 1], np.where(classes < 0, 0, images[:, 1]))
    for a, b in zip(*([each["data"], *each["target"]] for each in (batch, like)), strict=True):
        assert (a.shape, a.dtype, a.is_contiguous()) == (b.shape, b.dtype, True)
    assert list(batch["keys"]) == list(like["keys"])


def test_without_deep_supervision_the_target_is_one_tensor(make):
    trainer = make(FLAT, [scan((3, 15, 18), 0)])
    trainer.enable_deep_supervision = False
    assert next(trainer.get_dataloaders()[0])["target"].shape == (6, 1, *FLAT)


def test_the_stream_follows_the_seed_the_rank_and_the_epoch(make, monkeypatch):
    before = set(threading.enumerate())
    trainer = make(SOLID, [scan((14, 25, 28), seed) for seed in range(3)])
    trainer.num_iterations_per_epoch = 2

    def stream():
        batches = trainer.get_dataloaders()[0]
        held = [next(batches)["data"] for _ in range(4)]
        batches.close()
        return [patch.numpy().tobytes() for batch in held for patch in batch]

    first = stream()
    monkeypatch.setenv("nnUNet_n_proc_DA", "2")
    assert stream() == first and len(set(first)) == 24
    started = set(threading.enumerate()) - before
    assert not [each for each in started if each.name.startswith("segloader_")]
    trainer.current_epoch = 1
    assert stream()[:12] == first[12:]
    trainer.current_epoch, trainer.local_rank = 0, 1
    assert not set(stream()) & set(first)
    trainer.local_rank = 0
    torch.manual_seed(1)
    assert not set(stream()) & set(first)


def test_what_it_would_train_wrongly_is_refused(make):
    with pytest.raises(NotImplementedError, match=r"the cascade, of which test .* nnUNetTrainer,"):
        make(SOLID, [], previous_stage="3d_lowres").initialize()
    for name in ("get_training_transforms", "get_tr_and_val_datasets", "get_dataloaders"):
        variant = type("Variant", (nnUNetTrainer,), {name: print})
        own = type("Own", (nnUNetTrainerSegloader, variant), {})
        with pytest.raises(NotImplementedError, match=f"Own has its own {name}"):
            make(SOLID, [], kind=own).initialize()


@pytest.mark.parametrize("patch", [SOLID, FLAT])
@pytest.mark.parametrize("variant", ["", "NoMirroring", "_onlyMirror01"])
def test_only_the_axes_that_nnunet_would_mirror_are_mirrored(make, patch, variant):
    theirs = getattr(nnUNetTrainerNoMirroring, f"nnUNetTrainer{variant}")
    ours = type("Ours", (nnUNetTrainerSegloader, theirs), {})
    scans, labels = [scan((20, 30, 27), 0)], {"background": 0, "left": 1, "right": 2, "spine": 3}
    reference = make(patch, scans, labels, theirs)
    *_, axes = reference.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
    reader = make(patch, scans, labels, ours).get_dataloaders()[0]._reader
    plans = [reader.planned(number).plan for number in range(60)]
    signs = [np.diag(plan.matrix)[-len(patch) :] for plan in plans if not is_interpolated(plan)]
    assert np.flatnonzero((np.array(signs) < 0).any(axis=0)).tolist() == list(axes or ())


def test_the_next_run_finds_the_cases_in_the_cache(make):
    store = make(SOLID, [scan((9, 15, 18), 0)]).get_dataloaders()[0]._reader.store
    assert os.path.getsize(store.paths()[0]) > 2 * 4 * 9 * 15 * 18


def test_unusable_cases_are_named(make, tmp_path):
    trainer = make(SOLID, [scan((9, 15, 18), n) for n in (0, 1)], {"background": 0, "a": 1, "b": 2})
    folder = tmp_path / "Dataset001_Test" / "data"
    (folder / "case1.b2nd").write_bytes((folder / "case1.b2nd").read_bytes()[:300])
    with pytest.raises(DataError) as caught:
        trainer.get_dataloaders()
    message = " ".join(str(caught.value).split())
    assert "case0_seg.b2nd holds the label 3, which dataset.json does not list" in message
    assert "case1.b2nd" in message and "Run nnUNetv2_preprocess again" in message

    for file in folder.glob("*.b2nd"):
        file.rename(file.with_suffix(".npz"))
    trainer.fold = 0
    (folder.parent / "splits_final.json").write_text(json.dumps([{"train": ["case0"], "val": []}]))
    with pytest.raises(DataError, match=r"\.npz files of older nnU-Net versions"):
        trainer.get_dataloaders()
