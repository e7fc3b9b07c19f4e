import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import segloader as sl
from segloader import normalize
from tests.scans import noise_case, write_case

FULL = sl.PatchSpec(
    (16, 32),
    4,
    spacing=(0.7, 1 / 3),
    orientation="RAS",
    label_map={10: 1, 255: 2, -3: 3},
    normalize=[
        normalize.ZScore(nonzero=True),
        None,
        normalize.Window(-100, 300),
        normalize.Quantiles(),
        normalize.CT(low=-5, high=200.5, mean=80, std=30),
        normalize.HistogramMatch(levels=(0.1, 0.5, 0.9), landmarks=(0, 0.3, 1)),
    ],
    ignore_label=99,
    regions=[[1, 2], [2]],
    deep_supervision=[(1, 2), (4, 4)],
    context=1,
    interpolation="cubic",
)
VERSION_1 = Path(__file__).with_name("spec_version_1.json")


@pytest.mark.parametrize(
    "spec", [FULL, sl.PatchSpec((8, 8, 8), 2, normalize=None, labels="sparse", deep_supervision=2)]
)
def test_a_saved_spec_loads_equal(tmp_path, spec):
    spec.save(tmp_path / "new" / "spec.json")
    loaded = sl.PatchSpec.load(tmp_path / "new" / "spec.json")
    assert loaded == spec and hash(loaded) == hash(spec)
    assert eval(repr(spec), {**vars(normalize), "PatchSpec": sl.PatchSpec}) == spec


def test_format_version_1_still_loads():
    assert sl.PatchSpec.load(VERSION_1) == FULL


@settings(max_examples=400)
@given(
    edits=st.lists(
        st.tuples(
            st.integers(0, 1500),
            st.integers(0, 9),
            st.sampled_from(
                [
                    b"",
                    b"0",
                    b"7",
                    b"-",
                    b'"',
                    b",",
                    b"[",
                    b"}",
                    b"null",
                    b"1e999",
                    b"\xff",
                    b"\0",
                    b" ",
                ]
            ),
        ),
        min_size=1,
        max_size=3,
    )
)
def test_a_damaged_spec_is_right_or_refused(tmp_path_factory, edits):
    data, path = VERSION_1.read_bytes(), tmp_path_factory.getbasetemp() / "damaged.json"
    for place, length, new in edits:
        place %= len(data)
        data = data[:place] + new + data[place + length :]
    path.write_bytes(data)
    try:
        assert sl.PatchSpec.load(path) == FULL
    except sl.DataError as error:
        assert "damaged.json" in str(error)


@given(
    key=st.sampled_from([*json.loads(VERSION_1.read_bytes())["spec"], "other"]),
    value=st.recursive(
        st.none()
        | st.booleans()
        | st.integers()
        | st.floats()
        | st.sampled_from(["", "CT", "sparse"]),
        lambda inner: (
            st.lists(inner, max_size=3)
            | st.dictionaries(st.sampled_from(["kind", "1", "low"]), inner)
        ),
    ),
)
@settings(max_examples=300)
def test_an_edited_spec_is_checked_like_a_written_one(tmp_path_factory, key, value):
    document, path = (
        json.loads(VERSION_1.read_bytes()),
        tmp_path_factory.getbasetemp() / "edited.json",
    )
    del document["checksum"]
    document["spec"][key] = value
    path.write_text(json.dumps(document))
    try:
        spec = sl.PatchSpec.load(path)
    except sl.DataError as error:
        assert "edited.json" in str(error)
    else:
        spec.save(path)
        assert sl.PatchSpec.load(path) == spec


def test_a_newer_or_missing_spec_says_so(tmp_path):
    (tmp_path / "new.json").write_text(
        VERSION_1.read_text().replace('"version": 1', '"version": 4')
    )
    with pytest.raises(sl.DataError, match="Upgrade segloader"):
        sl.PatchSpec.load(tmp_path / "new.json")
    with pytest.raises(sl.DataError, match=r"gone\.json cannot be read"):
        sl.PatchSpec.load(tmp_path / "gone.json")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": 8}, "list or tuple"),
        ({"shape": (8,)}, r"\(y, x\)"),
        ({"shape": (8, 0)}, "at least 1"),
        ({"num_classes": 0}, "background"),
        ({"spacing": (1, 1)}, "each axis"),
        ({"spacing": (1, 1, 0)}, "above 0"),
        ({"orientation": "LRS"}, "one each"),
        ({"labels": "onehot"}, "'one_hot' or"),
        ({"normalize": normalize.ZScore}, r"ZScore\(\)"),
        ({"label_map": {255: 3}}, "num_classes is 3"),
        ({"label_map": {"255": 1}}, "whole number"),
        ({"label_map": {9: 1}, "ignore_label": 9}, "both"),
        ({"regions": [[1]], "labels": "sparse"}, "overlap"),
        ({"regions": [1, 2]}, "list or tuple"),
        ({"deep_supervision": 4}, "does not divide"),
        ({"context": 1}, "2D"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        sl.PatchSpec(**{"shape": (8, 8, 8), "num_classes": 3, **options})


def test_a_proposal_for_thick_slice_ct(tmp_path, capsys):
    rng, cases = np.random.default_rng(0), []
    for n, thickness in enumerate([2.5, 3, 5, 5, 6]):
        label = rng.choice(np.array([0, 5, 200], np.uint8), (12, 70, 90))
        image = np.where(label, rng.normal(50, 10, label.shape), -1000).astype(np.int16)
        cases.append(write_case(tmp_path, str(n), image, label, (thickness, 0.7 + n / 20, 0.8)))
    spec = sl.PatchSpec.from_cases(cases, voxel_budget=60_000)
    assert (spec.num_classes, spec.label_map, spec.spacing) == (3, {5: 1, 200: 2}, (2.7, 0.8, 0.8))
    assert spec.normalize.mean == pytest.approx(49.5, abs=0.2)
    assert 40_000 < np.prod(spec.shape) <= 60_000 and not np.any(np.array(spec.shape) % 4)
    assert "10th percentile along z" in capsys.readouterr().out
    assert sl.TrainLoader(cases, spec)[0][1].shape == (*spec.shape, 3)

    flat = sl.PatchSpec.from_cases(
        cases, ndim=2, verbose=False, ignore_label=200, normalize=None, cache=False
    )
    assert flat == sl.PatchSpec(
        (80, 96), 2, spacing=(0.8, 0.8), normalize=None, label_map={5: 1}, ignore_label=200
    )
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    ("listed", "ndim", "classes", "kind"),
    [
        ("hippocampus/validation.csv", 3, 3, normalize.ZScore()),
        ("clinical/ms_lesions/ms_lesions.csv", 3, 2, normalize.ZScore(nonzero=True)),
        ("clinical/slicerio/slicerio.csv", 3, 8, normalize.CT),
        ("clinical/hc18/hc18.csv", 2, 2, normalize.ZScore),
    ],
)
def test_proposals_for_real_scans(shared, listed, ndim, classes, kind):
    spec = sl.PatchSpec.from_cases(shared / "data" / listed)
    assert (spec.ndim, spec.num_classes) == (ndim, classes)
    assert kind in (spec.normalize, type(spec.normalize))
    assert sl.ValidationLoader(shared / "data" / listed, spec)[0][1][..., 1:].any()


def test_a_proposal_respects_what_is_given(tmp_path):
    cases = [noise_case(tmp_path, shape=(12, 20, 20))]
    assert sl.PatchSpec.from_cases(cases, deep_supervision=3, spacing=np.ones(3)).shape == (
        16,
        24,
        24,
    )
    assert sl.PatchSpec.from_cases(cases, deep_supervision=[(1, 8, 8)], voxel_budget=1).shape == (
        1,
        8,
        8,
    )
    assert sl.PatchSpec.from_cases(cases, context=1).shape == (24, 24)
    with pytest.raises(TypeError, match="no argument 'quantiles'"):
        sl.PatchSpec.from_cases(cases, quantiles=[0.5])
