from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk
from PIL import Image

import segloader as sl
from segloader import profiling
from segloader._core.palette import class_colour as rgb
from segloader._core.probe import STAGES
from segloader.profiling.report.patches import mosaic
from tests.profiling.helpers import FLAT, train_loader

SHAPE = (4, 8, 16)
RAMP = np.broadcast_to(np.arange(16, dtype=np.float32), SHAPE)


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """A ramp along x, its reverse, and a label whose classes 1 and 2 meet in the last slice."""
    folder, label = tmp_path_factory.mktemp("ramp"), np.zeros(SHAPE, np.uint8)
    label[0, :, :4] = 1
    label[3, 2:4, 2:6], label[3, 4:6, 10:12] = 1, 2
    for name, array in {"a": RAMP, "b": 15 - RAMP, "label": label}.items():
        image = sitk.GetImageFromArray(np.ascontiguousarray(array))
        image.SetSpacing((1, 1, 2))
        sitk.WriteImage(image, folder / f"{name}.nii")
    return [sl.Case("$ramp_{$", [folder / "a.nii", folder / "b.nii"], folder / "label.nii")]


def whole(cases, **options):
    spec = sl.PatchSpec(SHAPE, 3, normalize=None, **options)
    return sl.ValidationLoader(cases, spec, samples_per_volume=1, foreground_fraction=0)


def test_each_voxel_is_drawn_where_it_lies(cases):
    grid = profiling.preview_grid(whole(cases))
    assert (grid.shape, grid.dtype) == ((80, 160, 3), np.uint8)  # ten pixels a voxel
    assert (grid[0] == np.repeat(17 * np.arange(16), 10)[:, None]).all()
    for number, box in [(1, (20, 39, 20, 59)), (2, (40, 59, 100, 119))]:
        y, x = np.nonzero((grid == rgb(number)).all(axis=-1))
        assert (y.min(), y.max(), x.min(), x.max()) == box
    assert np.allclose(grid[30, 45], 0.75 * 17 * 4 + 0.25 * np.array(rgb(1)), atol=1)
    assert (profiling.preview_grid(whole(cases), channel=1)[0] == grid[0, ::-1]).all()


def test_a_cut_across_y_keeps_proportions_with_the_head_up(cases):
    grid = profiling.preview_grid(whole(cases), axis="y")
    assert grid.shape == (80, 160, 3)
    assert np.nonzero((grid == rgb(2)).all(axis=-1))[0].max() == 19


@pytest.mark.parametrize(
    "options",
    [
        {"labels": "sparse"},
        {"deep_supervision": 1},
        {"regions": [(1, 2), (2,)]},
        {"ignore_label": 9},
    ],
)
def test_every_form_of_label_gives_the_same_grid(cases, options):
    grid = profiling.preview_grid(whole(cases, **options))
    assert np.array_equal(grid, profiling.preview_grid(whole(cases)))


def test_shares_count_whole_patches(cases):
    def voxels(**options):
        shares = mosaic(whole(cases, **options), 1, 0, 0, "z").shares
        return {number: share * 512 for number, share in shares.items()}

    assert voxels() == {0: 468, 1: 40, 2: 4}
    assert voxels(ignore_label=2) == {-1: 4, 0: 468, 1: 40, 2: 0}
    assert voxels(regions=[(1, 2), (2,)]) == {0: 468, 1: 44, 2: 4}


def test_context_and_targets_show_the_middle_slice():
    plain = profiling.preview_grid(train_loader(spec=FLAT), count=5, channel=1)
    assert plain.shape == (2 * 164 - 4, 3 * 164 - 4, 3)
    spec, targets = sl.PatchSpec(FLAT.shape, 3, context=1), {"a": sl.targets.Image()}
    loader = train_loader(spec=spec, targets=targets)
    assert np.array_equal(profiling.preview_grid(loader, count=5, channel=1), plain)


def test_a_test_loader_shows_its_windows(cases):
    loader = sl.TestLoader(cases, sl.PatchSpec((8, 16), 3, normalize=None))
    found = mosaic(loader, 12, 1, 0, "z")
    assert len(found.captions) == 3
    assert (found.pixels[0, :160, 0] == np.repeat(17 * np.arange(16), 10)).all()
    assert len(profiling.preview(loader).axes) == 2


def test_the_figure_holds_the_grid_and_the_histograms(cases):
    figure = profiling.preview(whole(cases))
    patches, intensities, classes = figure.axes
    assert np.array_equal(patches.images[0].get_array(), profiling.preview_grid(whole(cases)))
    shares = intensities.patches[0].get_data().values
    assert shares[shares > 0].tolist() == [1 / 16] * 16
    assert [bar.get_height() * 512 for bar in classes.patches] == [468, 40, 4]
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_the_figure_shows_names(cases):
    names = {"class_names": ("air", "$liver", "spleen"), "channel_names": ("t1", "_t2")}
    patches, intensities, classes = profiling.preview(whole(cases, **names), channel=1).axes
    assert patches.get_title() == "_t2"
    assert tuple(text.get_text() for text in intensities.get_legend().texts) == ("t1", "_t2")
    assert tuple(text.get_text() for text in classes.get_xticklabels()) == names["class_names"]


def test_a_colour_picture_keeps_its_colours(tmp_path):
    pixels = np.random.default_rng(0).integers([200, 90, 0], [256, 140, 30], (16, 16, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    loader = sl.TestLoader([sl.Case("a", [tmp_path / "a.png"])], sl.PatchSpec((16, 16), 2))
    assert np.array_equal(profiling.preview_grid(loader)[::10, ::10], pixels)
    assert (np.ptp(profiling.preview_grid(loader, channel=1), axis=-1) == 0).all()


def test_bad_arguments(cases):
    for name, value in [("count", 0), ("start", 1), ("channel", 2), ("axis", "t")]:
        with pytest.raises(ValueError, match=name):
            profiling.preview_grid(whole(cases), **{name: value})
    for plot in (profiling.plot_stages, profiling.plot_threads):
        with pytest.raises(ValueError, match="expected a table from time_"):
            plot(pd.DataFrame({"a": [1]}))


def test_stages_are_stacked_in_milliseconds():
    table = pd.DataFrame([np.arange(1, 6) / 1e3], [("train", "3D")], STAGES)
    bars = profiling.plot_stages(table).axes[0].patches
    assert [bar.get_x() for bar in bars] == pytest.approx([0, 1, 3, 6, 10])
    assert [bar.get_width() for bar in bars] == pytest.approx([1, 2, 3, 4, 5])


def test_each_loader_has_its_line():
    index = pd.MultiIndex.from_product([["a", "b"], ["3D"], [1, 2]])
    table = pd.DataFrame({"patches/s": [5, 9, 2, 3], "speedup": 1}, index)
    lines = profiling.plot_threads(table).axes[0].lines
    assert [line.get_xydata().tolist() for line in lines] == [[[1, 5], [2, 9]], [[1, 2], [2, 3]]]


def test_partial_labels_and_free_spacings_are_shown_like_any_others(cases):
    spec = sl.PatchSpec(SHAPE, 3, spacing=(None, 1, 1))
    partial = [replace(cases[0], columns={"has": "1 2"})]
    whole = mosaic(sl.ValidationLoader(cases, spec), 1, axis="y", start=0, channel=0).pixels
    shown = mosaic(
        sl.ValidationLoader(partial, spec, labelled="has"), 1, axis="y", start=0, channel=0
    ).pixels
    np.testing.assert_array_equal(shown, whole)
    assert (
        mosaic(sl.TestLoader(cases, spec), 1, axis="y", start=0, channel=0).pixels.shape
        == whole.shape
    )
