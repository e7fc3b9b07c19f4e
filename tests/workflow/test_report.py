import base64
import io
import re
from dataclasses import replace
from html import unescape

import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk
from PIL import Image

from segloader import Case, TestLoader, augment, normalize
from segloader._core.palette import class_colour
from segloader.profiling.report import html, patches
from segloader.profiling.report.html import chart
from segloader.workflow.choices import recipe_sentence, spec_sentences
from segloader.workflow.report import write_report
from tests.inference.scans import oracle, plain_spec, write_case

pytestmark = pytest.mark.filterwarnings("ignore::segloader.DataWarning")
SPEC = plain_spec((8, 16, 12), class_names=("air", "<b>liver</b>", "cyst"))
CURVES = pd.DataFrame(
    {
        "fold": [0, 0, 1, 1],
        "step": [10, 20, 10, 20],
        "seconds": [30, 60, 30, 60],
        "loss": [0.5, -0.25, np.inf, np.nan],
        "dice": [np.nan, 0.625, np.nan, np.nan],
        "wait": [np.nan, 0.01, 0.02, 0.03],
    }
)


def block(width=4, value=1):
    """Towards the head, the front and the patient's left."""
    label = np.zeros((8, 16, 12), np.uint8)
    label[5:7, 2:6, 7 : 7 + width] = value
    return label


def page_of(tmp_path, cases, spec=SPEC, model=oracle, curves=CURVES, **options):
    loader, out = TestLoader(cases, spec, cache=False, **options), tmp_path / "out"
    scores = loader.predict(model, out).assign(fold=0)
    (out / "gone.nii.gz").unlink(missing_ok=True)
    write_report(tmp_path / "r.html", loader, ["It <i>gained</i> nothing."], curves, scores, out)
    return (tmp_path / "r.html").read_text("utf-8")


def drawn(tmp_path, case, *given, **options):
    """Each tile by its caption, and the legend's names."""
    tiles, arranged = {}, patches.arranged

    def noted(pixels, titles, columns):
        tiles.update(zip(titles, pixels, strict=True))
        return arranged(pixels, titles, columns)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(patches, "arranged", noted)
        page = page_of(tmp_path, [case], *given, **options)
    return tiles, [unescape(name) for name in re.findall("</i>(.*?)</span>", page)]


def outline(tile, number=1):
    return np.argwhere((tile == class_colour(number)).all(axis=-1))


def test_the_page_has_it_all_and_needs_nothing_else(tmp_path, monkeypatch):
    charts = []
    monkeypatch.setattr(html, "chart", lambda *given: (charts.append(given[0]), chart(*given))[1])
    widths = {"good": 4, "a&b": 0, "fair": 2, "poor": 1, "fine": 3}
    cases = [write_case(tmp_path, name, block(), image=block(n)) for name, n in widths.items()]
    page = page_of(tmp_path, [*cases, write_case(tmp_path, "healthy", block(0))])
    assert re.findall("<h3>(.*?)</h3>", page) == [
        "Worst: a&amp;b, Dice 0.000",
        "Median: fair, Dice 0.667",
        "Best: good, Dice 1.000",
    ]
    assert "The prediction is empty." in page and "0.625" in page
    assert "the device waited for it 2% of the time" in page
    assert "&lt;b&gt;liver" in page and "&lt;i&gt;gained" in page
    assert not re.search(r"<script|http:|https:|\b(nan|inf)\b", re.sub('base64,[^"]*', "", page))
    pictures = re.findall('href="data:image/png;base64,(.*?)"', page)
    assert [Image.open(io.BytesIO(base64.b64decode(one))).mode for one in pictures] == ["RGB"] * 3
    points = [line.get_xydata().tolist() for one in charts for line in one.axes[0].lines]
    assert points == [[[10, 0.5], [20, -0.25]], [[20, 0.625]]]
    assert charts[0].axes[0].get_ylim()[0] < -0.25


@pytest.mark.parametrize(
    ("name", "width", "wait_fraction", "expected"),
    [
        ("a", 0, np.nan, ["The label is empty", "was not measured"]),
        ("gone", 4, 0.4, ["gone.nii.gz does not exist", "waited for data 40% of the time"]),
    ],
)
def test_little_to_show_still_gives_a_page(tmp_path, name, width, wait_fraction, expected):
    curves = CURVES.assign(wait=wait_fraction)
    page = page_of(tmp_path, [write_case(tmp_path, name, block(width))], curves=curves)
    assert all(text in page for text in expected)


@pytest.mark.parametrize("stored", ["LPS", "IRA"])
def test_slices_are_upright_and_in_proportion_however_the_file_is_stored(tmp_path, stored):
    case = write_case(tmp_path, "a", block(), spacing=(1, 1, 3))
    for path in (*case.images, case.label):
        sitk.WriteImage(sitk.DICOMOrient(sitk.ReadImage(path), stored), path)
    tiles, names = drawn(tmp_path, case)
    assert names == ["<b>liver</b>"]
    for plane, on_the_right, tall in (("axial", 1, 1), ("coronal", 1, 1.5), ("sagittal", 0, 1.5)):
        tile = tiles[f"label, {plane}"]
        np.testing.assert_array_equal(tile, tiles[f"prediction, {plane}"])
        points = outline(tile)
        assert points[:, 0].max() < len(tile) / 2
        assert (points[:, 1].mean() > tile.shape[1] / 2) == on_the_right
        assert np.divide(*np.ptp(points, axis=0)) == pytest.approx(tall, abs=0.05)


def test_a_colour_picture_keeps_its_colours(tmp_path):
    Image.fromarray(np.full((16, 12, 3), (200, 40, 90), np.uint8)).save(tmp_path / "a.png")
    Image.fromarray(block()[5]).save(tmp_path / "b.png")
    case = Case("a", tmp_path / "a.png", tmp_path / "b.png")
    tiles, _ = drawn(tmp_path, case, plain_spec((16, 12)), lambda x: oracle(0 * x))
    assert list(tiles) == ["label", "prediction", "scan"]
    assert tiles["scan"][200, 180].tolist() == [200, 40, 90]
    assert len(outline(tiles["label"])) and not len(outline(tiles["prediction"]))


@pytest.mark.parametrize(("shade", "mask"), [((220, 130, 30), 1), (200, (255, 255, 255))])
def test_a_label_is_drawn_in_a_colour_that_shows(tmp_path, shade, mask):
    """Orange is class 1's colour, and a retina's."""
    Image.fromarray(np.full((16, 12, *np.shape(shade)), shade, np.uint8)).save(tmp_path / "a.png")
    Image.fromarray(np.uint8(np.multiply.outer(block()[5], mask))).save(tmp_path / "b.png")
    case, spec = Case("a", tmp_path / "a.png", tmp_path / "b.png"), plain_spec((16, 12))
    tiles, _ = drawn(tmp_path, case, replace(spec, label_map={mask: 1}), lambda x: oracle(0 * x))
    marked = tiles["label"][(tiles["label"] != tiles["scan"]).any(axis=-1)].astype(int)
    assert np.ptp(marked, axis=1).max() > 100
    assert np.linalg.norm(marked - shade, axis=1).max() > 150


def test_the_choices_are_words():
    normalisers = [normalize.Window(-100, 300), normalize.ZScore()]
    spec = replace(SPEC, spacing=(3, 1, 1), channel_names=("ct", "pet"))
    text = " ".join(spec_sentences(replace(spec, normalize=normalisers)))
    assert "8×16×12 voxels of 3×1×1 mm" in text and "ct is clipped from -100 to 300" in text
    text = recipe_sentence(augment.nnunet(spec))
    assert "turns of up to 30° in 20% of patches; scale of 0.7 to 1.4 in" in text
    assert "mirroring along z, y and x" in text and not re.search("[(=]", text)


def test_channels_regions_and_the_ignore_label(tmp_path):
    label = block() + block(2)
    one = write_case(tmp_path, "a", label + 9 * np.roll(block(), 8, axis=1), image=label)
    options = {"regions": [(2,), (1, 2)], "ignore_label": 9, "channel_names": ("t1", "t2")}
    tiles, names = drawn(
        tmp_path,
        Case("a", one.images * 2, one.label),
        plain_spec((8, 16, 12), class_names=("air", "liver", "cyst"), **options),
        lambda x: np.stack([x[..., 0] > 1.5, x[..., 0] > 0.5], -1),
    )
    assert names == ["ignored", "cyst", "liver + cyst"] and list(tiles)[-2:] == ["t1", "t2"]
    cyst, liver = (outline(tiles["prediction, axial"], n)[:, 1] for n in (1, 2))
    assert cyst.max() < liver.min()


def test_a_label_is_drawn_as_preprocess_numbers_it(tmp_path):
    case = write_case(tmp_path, "a", block(value=50), image=block(value=2))
    tiles, names = drawn(tmp_path, case, preprocess=lambda image, label: (image, label // 25))
    assert names == ["cyst"]
    np.testing.assert_array_equal(tiles["label, axial"], tiles["prediction, axial"])


def test_pixels_are_not_called_millimetres(tmp_path):
    Image.fromarray(100 * block()[5]).save(tmp_path / "a.png")
    Image.fromarray(block()[5]).save(tmp_path / "b.png")
    case, spec = Case("a", tmp_path / "a.png", tmp_path / "b.png"), plain_spec((16, 12))
    text = re.sub('base64,[^"]*', "", page_of(tmp_path, [case], spec, lambda x: oracle(x / 100)))
    assert "<td>pixels</td>" in text and not re.search(r"\b(mm|ml)\b", text)
