"""TestLoader's dataset and stitch."""

import numpy as np
import pytest

from segloader import Case, PatchSpec, TestLoader, ValidationLoader
from segloader._core import probe as _probe
from segloader.inference.predict.models import painting_order
from segloader.profiling.sources.loaders import watched
from tests.inference.scans import (
    assert_same_image,
    oracle,
    plain_spec,
    random_label,
    voxels,
    write_case,
)


@pytest.fixture
def case(tmp_path):
    return write_case(tmp_path, "a", random_label())


def windows_of(loader):
    return np.concatenate(list(loader.dataset(5, case="a")))


def test_dataset_has_every_window_once_and_keeps_the_short_batch(case):
    loader = TestLoader([Case("a", case.images)], plain_spec((7, 6, 7)))
    dataset = loader.dataset(4, case="a", read_threads=2)
    assert (len(dataset), dataset.element_spec.shape.as_list()) == (3, [None, 7, 6, 7, 1])
    assert loader.dataset(3, case=loader.cases[0]).element_spec.shape[0] == 3
    expected = [random_label()[:, y : y + 6, x : x + 7] for y in (0, 2, 4) for x in (0, 3, 6)]
    np.testing.assert_array_equal(np.concatenate(list(dataset))[..., 0], expected)


def test_a_small_scan_is_normalised_and_padded_as_in_training(case):
    spec = PatchSpec((20, 16, 12), 3, spacing=(1, 1, 1))
    patch, _ = ValidationLoader([case], spec, foreground_fraction=0)[0]
    np.testing.assert_array_equal(windows_of(TestLoader([case], spec)), [patch])


def test_whole_scans_or_slices_are_padded_to_a_multiple(case):
    whole = TestLoader([case], plain_spec(), pad_to_multiple=(1, 4, 8))
    assert windows_of(whole).shape == (1, 7, 12, 16, 1)
    slices = TestLoader([case], plain_spec((4, 4), context=1), pad_to_multiple=5)
    windows = windows_of(slices)
    assert windows.shape == (7, 10, 15, 3)
    assert_same_image(slices.stitch("a", oracle(windows[..., 1:])), case.label)


def test_stitch_takes_every_form_of_output(case):
    loader = TestLoader([case], plain_spec())
    scores = oracle(windows_of(loader))
    batches, low = np.array_split(scores, 4), scores[:, ::2, ::2, ::2]
    for outputs in (
        scores,
        scores.astype(np.float16),
        batches,
        iter(batches),
        [scores, low],
        {"age": low, "label": [scores, low]},
        [(batch, batch[:, ::2]) for batch in batches],
        loader.dataset(4, case="a").map(lambda x: -abs(x - [0.0, 1.0, 2.0])),
    ):
        assert_same_image(loader.stitch("a", outputs), case.label)


def test_stitch_explains_wrong_outputs(case):
    loader = TestLoader([case], plain_spec())
    scores = oracle(windows_of(loader))
    for outputs, message in (
        (scores[1:], f"has {len(scores)} windows, but outputs holds {len(scores) - 1}"),
        ([scores, scores], "holds more"),
        (np.moveaxis(scores, -1, 1), "channels come first"),
        (scores.argmax(-1), "not their argmax"),
        (scores[..., :2], "one channel per class"),
        ({"a": scores, "b": scores}, "Name the segmentation 'label'"),
        (None, "shape"),
    ):
        with pytest.raises(ValueError, match=message):
            loader.stitch("a", outputs)
    with pytest.raises(ValueError, match="no case has the id 'b'"):
        loader.stitch("b", scores)


def test_probabilities_from_logits(case):
    loader = TestLoader([case], plain_spec())
    logits = np.log(0.1 + 0.7 * oracle(windows_of(loader))) + 5
    image = loader.stitch("a", logits, probabilities=True, from_logits=True)
    np.testing.assert_allclose(voxels(image), 0.1 + 0.7 * np.eye(3)[random_label()], atol=1e-5)
    with pytest.raises(ValueError, match="from_logits=True"):
        loader.stitch("a", logits, probabilities=True)


@pytest.mark.parametrize("values", [(0, 255, 7), (0, 1000, 2), (-1, 2, 1)])
def test_label_map_is_undone(tmp_path, values):
    label = np.array(values, np.int16)[random_label()]
    case = write_case(tmp_path, "a", label, image=random_label())
    spec = plain_spec(label_map={v: c for c, v in enumerate(values) if v != c})
    loader = TestLoader([case], spec)
    expected = np.where(label == -1, 0, label)  # 0 is background too, and keeps its number
    np.testing.assert_array_equal(voxels(loader.stitch("a", oracle(windows_of(loader)))), expected)
    for skip_existing in (False, True):
        scores = loader.predict(oracle, tmp_path, skip_existing=skip_existing)
        assert scores.loc["a", ["dice_1", "dice_2"]].tolist() == [1, 1]


@pytest.mark.parametrize("regions", [[(1, 2, 3), (2, 3), (3,)], [(1,), (3, 1), (1, 2, 3)]])
def test_regions_are_painted_back_into_classes(tmp_path, regions):
    case = write_case(tmp_path, "a", random_label(classes=4))

    def model(images):
        return np.stack([np.isin(images[..., 0], region) for region in regions], -1) * 0.4 - 0.2

    loader = TestLoader([case], plain_spec(classes=4, regions=regions))
    scores = loader.predict(model, tmp_path, from_logits=True)
    assert_same_image(tmp_path / "a.nii.gz", case.label)
    assert scores.loc["a", ["dice_2", "dice_1+2+3"]].tolist() == [1, 1]


def test_a_later_region_paints_over_an_earlier_one():
    assert painting_order([(1, 2), (2, 3, 4)]) == [(0, 1), (1, 2)]


def test_batches_pass_through_the_profilers_hook(case):
    class Probe:
        def __init__(self):
            self.batches, self.stages = [], set()

        def batch(self, make, *args):
            self.batches.append(args)
            return make(*args)

        def lap(self, stage, step):
            self.stages.add(stage)

        def queued(self):
            pass

        def run_queued(self, run):
            run()

    loader = watched(TestLoader([case], plain_spec()), probe := Probe())
    count = len(list(loader.dataset(8, case="a")))
    loader.predict(oracle, None, batch_size=8)
    assert len(probe.batches) == 2 * count
    assert probe.stages == set(_probe.STAGES) - {_probe.ARRAY}


@pytest.mark.parametrize(
    "options",
    [{"overlap": 1}, {"overlap": -0.1}, {"pad_to_multiple": 0}, {"pad_to_multiple": (2, 2)}],
)
def test_bad_options_are_named(case, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        TestLoader([case], plain_spec(), **options)
