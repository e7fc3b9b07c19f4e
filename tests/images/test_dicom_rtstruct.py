from dataclasses import replace

import numpy as np
import pytest
from matplotlib.path import Path as Polygon
from numpy.testing import assert_array_equal, assert_equal

from segloader import DataError
from segloader.images.geometry import oriented
from segloader.images.reading import read_scan
from segloader.images.scan import Segment, Source
from tests.dicom_labels import GEOMETRIES, SHAPE, Study, box, ring
from tests.files import OBLIQUE

S = np.s_
OUTER, INNER, ISLAND = ring(2, 1, 12, 1, 10), ring(2, 3, 10, 3, 8), ring(2, 5, 7, 5, 6)
SHELL = box(2, S[1:12], S[1:10]) & ~box(2, S[3:10], S[3:8])
PIP = box(2, S[5:7], 5)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return Study(tmp_path_factory.mktemp("rtstruct"))


def converted(scan):
    return replace(scan, series=None)


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_a_voxel_counts_if_its_centre_is_inside(tmp_path, geometry):
    study, rng = Study(tmp_path, geometry), np.random.default_rng(0)
    outlines, truth = [], np.zeros(SHAPE, bool)
    for z in range(6):
        angles = np.sort(rng.uniform(0, 2 * np.pi, 30))
        points = (6, 5) + rng.uniform(2, 8, (30, 1)) * np.c_[np.sin(angles), np.cos(angles)]
        outlines.append(np.c_[np.full(30, z), points])
        truth[z].flat = Polygon(points).contains_points(list(np.ndindex(SHAPE[1:])))
    assert_equal(study.masks(study.rtstruct({7: outlines})), {7: truth})


@pytest.mark.parametrize("kind", ["CLOSED_PLANAR", "CLOSEDPLANAR_XOR"])
def test_an_inner_outline_is_a_hole_and_one_in_that_an_island(study, kind):
    path = study.rtstruct({1: [INNER, ISLAND, OUTER]}, kind=kind)
    assert_equal(study.masks(path), {1: SHELL | PIP})


@pytest.mark.parametrize("way", [1, -1])
def test_a_keyhole_is_a_hole(study, way):
    keyhole = [*OUTER, OUTER[0], *[*INNER, INNER[0]][::way]]
    assert_equal(study.masks(study.rtstruct({1: [keyhole, ISLAND]})), {1: SHELL | PIP})


def test_outlines_that_cross_or_repeat_are_joined_unless_they_toggle(study):
    a, b = ring(1, 0, 6, 0, 6), ring(1, 4, 9, 4, 9)
    left, right = box(1, S[:6], S[:6]), box(1, S[4:9], S[4:9])
    assert_equal(study.masks(study.rtstruct({1: [a, b, a]})), {1: left | right})
    path = study.rtstruct({1: [a, b]}, kind="CLOSEDPLANAR_XOR")
    assert_equal(study.masks(path), {1: left ^ right})


def test_outlines_through_the_centres_of_border_pixels_include_them(study):
    outlines = [ring(2, 1, 12, 1, 10, margin=0), ring(2, 2, 11, 2, 9, margin=0), [(2, 5, 5)]]
    path = study.rtstruct({1: [*outlines, [(2, 6, 5), (2, 5, 5)]]})
    assert_equal(study.masks(path), {1: SHELL | PIP})


def test_points_and_lines_are_left_out_and_empty_structures_stay(study):
    def edit(header):
        for drawn, kind in zip(header.ROIContourSequence, ["POINT", "OPEN_PLANAR"], strict=False):
            drawn.ContourSequence[0].ContourGeometricType = kind

    structures = {5: [OUTER], 2: [], 9: [INNER], 3: [OUTER], 4: [[(1.5, 2, 2)]]}
    label, warnings = study.read(study.rtstruct(structures, edit=edit))
    assert warnings == []
    assert label.segments == tuple(
        Segment(n, f"s{n}", (n, 20, 30), layer) for n, layer in [(5, 0), (2, 0), (9, 1)]
    )


def test_a_structure_numbered_zero_is_not_lost(study):
    label, warnings = study.read(study.rtstruct({0: [ISLAND], 1: []}))
    assert "read as 2" in warnings[0]
    assert_array_equal(label.voxels[0], 2 * PIP)


def test_a_converted_scan_may_have_its_axes_in_another_order(tmp_path):
    study = Study(tmp_path, "sagittal")
    path = study.rtstruct({1: [OUTER, INNER]})
    truth = oriented(study.scan.holding(SHELL[None]), "RAS").voxels[0]
    assert truth.shape != SHAPE
    assert_equal(study.masks(path, onto=converted(oriented(study.scan, "RAS"))), {1: truth})


@pytest.mark.parametrize(
    ("levels", "filled"),
    [((1.4, 2.4), [1, 2]), ((0, 2, 4), [0, 1, 2, 3, 4]), ((0.8, 1.2, 1.6, 2, 4.8, 5.2), [1, 2, 5])],
)
def test_outlines_between_slices_need_resampling(study, levels, filled):
    path = study.rtstruct({1: [ring(z, 2, 5, 3, 9) for z in levels]})
    onto = converted(study.scan)
    with pytest.raises(DataError, match=r'"s1" (that do not lie|on only one).*resample=True'):
        study.read(path, onto=onto)
    assert_equal(study.masks(path, onto=onto, resample=True), {1: box(filled, S[2:5], S[3:9])})


def test_outlines_at_an_angle_to_the_slices_are_resampled(study):
    centre, inverse = study.world((2.5, 6, 5)), np.linalg.inv(study.steps)
    corners = np.array([(-2.5, -3), (2.5, -3), (2.5, 3), (-2.5, 3)])
    outlines = [
        (np.c_[corners, np.full(4, height)] @ OBLIQUE.T + centre - study.world((0, 0, 0))) @ inverse
        for height in (-3, -1.5, 0, 1.5, 3)
    ]
    within = np.abs((study.world(list(np.ndindex(SHAPE))) - centre) @ OBLIQUE) < (2.5, 3, 3.75)
    onto = converted(study.scan)
    masks = study.masks(study.rtstruct({1: outlines}), onto=onto, resample=True)
    assert_equal(masks, {1: within.all(axis=1).reshape(SHAPE)})


@pytest.mark.parametrize(
    ("structures", "doubt"),
    [
        ({1: [ring(z, 2, 5, 3, 9) for z in (5, 6)]}, '"s1" beyond its scan'),
        ({1: [OUTER], 2: [ring(1, 2.5, 3.5, 3, 9, 0.1)]}, '"s2" that enclose no voxel'),
    ],
)
def test_what_is_lost_or_missing_gives_a_warning(study, structures, doubt):
    [found] = study.read(study.rtstruct(structures))[1]
    assert doubt in found


def test_a_structure_on_every_second_slice_is_refused_only_if_it_is_wanted(study):
    body, sparse = ([ring(z, 2, 5, 3, 9) for z in levels] for levels in (range(6), (0, 2, 4)))
    path = study.rtstruct({1: body, 2: sparse})
    with pytest.raises(DataError, match=r'"s2" on only one slice in 2.*resample=True'):
        study.read(path)
    assert_equal(study.masks(path, resample=True)[2], box(S[:5], S[2:5], S[3:9]))
    masks = study.masks(path, wanted=lambda segment: segment.name == "s1")
    assert_equal(masks[1], box(S[:], S[2:5], S[3:9]))


def test_structures_of_another_frame_of_reference_are_left_out(study):
    def edit(header):
        header.StructureSetROISequence[1].ReferencedFrameOfReferenceUID = "9.9"

    path = study.rtstruct({1: [ISLAND], 2: [OUTER]}, edit=edit)
    with pytest.raises(DataError, match='"s2" on another scan'):
        study.read(path, wanted=lambda segment: segment.name == "s2")
    label, warnings = study.read(path)
    assert '"s2" on another scan' in warnings[0]
    assert_array_equal(label.voxels, PIP[None])


def first_outline(**attributes):
    return lambda header: header.ROIContourSequence[0].ContourSequence[0].update(attributes)


@pytest.mark.parametrize(
    ("outline", "edit", "cause"),
    [
        (ring(9, 2, 5, 3, 9), None, "does not overlap"),
        ([(0, 0, 0), (3, 0, 9), (0, 9, 9), (3, 9, 0)], None, "not lie in one plane"),
        (OUTER, first_outline(NumberOfContourPoints=9), "9 points has 12 coordinates"),
        (OUTER, first_outline(ContourGeometricType="ROUND"), "unknown type"),
        (OUTER, lambda header: header.StructureSetROISequence.pop(), "does not list"),
    ],
)
def test_what_cannot_be_filled_is_refused(study, outline, edit, cause):
    with pytest.raises(DataError, match=f"label.dcm .*{cause}"):
        study.read(study.rtstruct({1: [outline]}, edit=edit))


def test_it_needs_its_scan(study):
    with pytest.raises(DataError, match="only on the grid of their scan"):
        read_scan(Source(study.rtstruct({1: [OUTER]}), is_label=True))
