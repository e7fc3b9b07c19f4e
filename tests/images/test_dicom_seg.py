import gzip
import io

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate

from segloader import DataError
from segloader.images.reading import read_scan
from segloader.images.scan import Segment, Source
from segloader.io import Case, load_case
from tests.dicom_labels import GEOMETRIES, SHAPE, Study, box, frames_of, item
from tests.files import classes

VALUES = classes(SHAPE) * ~box([0, 3])


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return Study(tmp_path_factory.mktemp("seg"))


def assert_reads(study, path, values=VALUES, **options):
    label, warnings = study.read(path, **options)
    assert warnings == [] and label.grid == study.scan.grid
    assert_array_equal(label.voxels, values[None])
    return label


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_absent_and_shuffled_frames_find_their_slices(tmp_path, geometry):
    study = Study(tmp_path, geometry)
    label = assert_reads(study, study.seg(frames_of(VALUES)))
    assert label.segments == (Segment(1, "s1"), Segment(2, "s2"))


def test_a_tilt_that_the_grid_ignores_does_not_move_the_label(tmp_path):
    study = Study(tmp_path, (np.eye(3)[:2], (0, 0.2, 50.0)))
    assert_reads(study, study.seg(frames_of(VALUES)))


def test_frames_may_be_cropped_flipped_or_across_the_slices(study):
    mask = VALUES == 1
    frames = [(1, (z, 9, 2), mask[z, 9:3:-1, 2:7].T) for z in range(6)]
    path = study.seg(frames, moves=[(0, 0, 1), (0, -1, 0)])
    assert_reads(study, path, mask & box(np.s_[:], np.s_[4:10], np.s_[2:7]))
    frames = [(1, (5, 0, x), mask[::-1, :, x]) for x in range(11)]
    assert_reads(study, study.seg(frames, moves=[(-1, 0, 0), (0, 1, 0)]), mask)


def test_overlapping_segments_take_the_first_free_layer(study):
    masks = {1: box(1, np.s_[:8]), 2: box(1, np.s_[6:]), 3: box(2), 300: box(1, 7)}
    frames = [(n, (z, 0, 0), mask[z]) for n, mask in masks.items() for z in (1, 2)]
    path = study.seg(frames)
    assert [one.layer for one in study.read(path)[0].segments] == [0, 1, 0, 2]
    np.testing.assert_equal(study.masks(path), masks)
    with pytest.raises(DataError, match="raise max_voxels"):
        study.read(path, max_voxels=3 * VALUES.size - 1)


@pytest.mark.parametrize("most", [1, 100, 255])
def test_a_fraction_counts_from_a_half(study, most):
    shares = np.random.default_rng(0).integers(0, most + 1, SHAPE).astype(np.uint8)
    path = study.seg(
        [(1, (z, 0, 0), plane) for z, plane in enumerate(shares)],
        kind="FRACTIONAL",
        edit=lambda header: header.update({"MaximumFractionalValue": most}),
    )
    assert_reads(study, path, shares / most >= 0.5)


def test_a_plain_mask_that_claims_to_be_fractions_is_refused(study):
    path = study.seg([(1, (1, 0, 0), np.minimum(VALUES[1], 1))], kind="FRACTIONAL")
    with pytest.raises(DataError, match="set MaximumFractionalValue to 1"):
        study.read(path)


def recoded(syntax, encode):
    def edit(header):
        header.PixelData = encapsulate([encode(frame) for frame in header.pixel_array])
        header.file_meta.TransferSyntaxUID = syntax

    return edit


def as_jpeg_2000(frame):
    Image.fromarray(frame).save(file := io.BytesIO(), "JPEG2000", no_jp2=True)
    return file.getvalue()


CODINGS = {
    "plain": None,
    "run lengths": lambda header: header.compress(uid.RLELossless),
    "deflated": lambda header: header.file_meta.update(
        {"TransferSyntaxUID": uid.DeflatedExplicitVRLittleEndian}
    ),
    "JPEG 2000": recoded(uid.JPEG2000Lossless, as_jpeg_2000),
}


@pytest.mark.parametrize("coding", CODINGS)
@pytest.mark.parametrize("values", [VALUES, VALUES * np.uint16(300)], ids=["8", "16"])
def test_a_label_map_keeps_its_values(study, values, coding):
    frames = [(None, (z, 0, 0), values[z]) for z in (4, 1, 5, 2)]
    label = assert_reads(study, study.seg(frames, kind="LABELMAP", edit=CODINGS[coding]), values)
    assert [one.value for one in label.segments] == np.unique(values)[1:].tolist()


def test_jpeg_ls_needs_no_further_package(study):
    plane = 2 * np.eye(13, 11, dtype=np.uint8)
    by_charls = bytes.fromhex(
        "ffd8fff7000b02000d000b01011100ffda000801010000000027fdbfcff6be17c5765e6bd17aaecbc0ffd9"
    )
    edit = recoded(uid.JPEGLSLossless, lambda frame: by_charls)
    path = study.seg([(None, (z, 0, 0), plane) for z in (1, 2)], kind="LABELMAP", edit=edit)
    assert_reads(study, path, box([1, 2]) * plane)
    path.write_bytes(path.read_bytes().replace(by_charls[:11], by_charls[:10] + b"\0"))
    with pytest.raises(DataError, match="frame has the wrong size"):
        study.read(path)


def test_single_bits_may_be_padded_run_length_coded_or_gzipped(study):
    def packed(frame):
        return np.packbits(frame, bitorder="little").tobytes()

    def padded(header):
        header.PixelData = b"".join(map(packed, header.pixel_array))

    def run_lengths(frame):
        start = np.array([1, 64, *[0] * 14], "<u4").tobytes()
        return start + b"".join(bytes([0, byte]) for byte in packed(frame))

    frames, values = frames_of(VALUES[..., :9]), VALUES * box(..., np.s_[:9])
    for edit in (padded, recoded(uid.RLELossless, run_lengths)):
        assert_reads(study, path := study.seg(frames, edit=edit), values)
    path.write_bytes(gzip.compress(path.read_bytes()))
    assert_reads(study, path, values)


def test_another_grid_is_refused_until_resampling_is_asked_for(study):
    mask = VALUES == 1
    finer = mask.repeat(3, axis=2)
    frames = [(1, (z, 0, -1 / 3), finer[z]) for z in (1, 2, 4, 5)]
    case = Case("a", study.path, study.seg(frames, moves=[(0, 1, 0), (0, 0, 1 / 3)]))
    with pytest.raises(DataError, match=r"not on the grid.*resample=True"):
        load_case(case)
    assert_array_equal(load_case(case, resample=True).label, mask)


def test_thicker_slices_leave_no_stripes(study):
    frames = [(1, (z, 0, 0), VALUES[z] == 1) for z in (1, 4)]
    case = Case("a", study.path, study.seg(frames, between=6))
    with pytest.raises(DataError, match="resample=True"):
        load_case(case)
    assert_array_equal(load_case(case, resample=True).label, VALUES[[1, 1, 1, 4, 4, 4]] == 1)


def test_what_lies_beyond_the_scan_gives_a_warning_or_refused(study):
    mask = VALUES[1] == 1
    label, warnings = study.read(study.seg([(1, (5, 0, 0), mask), (1, (6, 0, 0), mask)]))
    assert f"{mask.sum()} marked voxels beyond" in warnings[0]
    assert_array_equal(label.voxels[0], box(5) & mask)
    with pytest.raises(DataError, match="does not overlap"):
        study.read(study.seg([(1, (6, 0, 0), mask)]))


def test_without_its_scan_it_has_a_grid_of_its_own(tmp_path):
    study = Study(tmp_path, "oblique")
    label = read_scan(Source(study.seg(frames_of(VALUES)), is_label=True))
    assert_array_equal(label.voxels[0], VALUES[1:])
    np.testing.assert_allclose(label.grid.affine[2::-1, :3], study.steps.T, atol=1e-4)
    np.testing.assert_allclose(label.grid.origin[::-1], study.world((1, 0, 0)), atol=1e-4)


def test_frames_without_a_position_follow_the_images_that_they_name(study):
    frames = frames_of(VALUES)

    def edit(header):
        for groups, (_, place, _) in zip(
            header.PerFrameFunctionalGroupsSequence, frames, strict=True
        ):
            del groups.PlanePositionSequence
            image = item(ReferencedSOPInstanceUID=f"1.2.3.{place[0] + 1}")
            groups.DerivationImageSequence = [item(SourceImageSequence=[image])]

    assert_reads(study, study.seg(frames, edit=edit))


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda h: h.PerFrameFunctionalGroupsSequence.pop(), "8 frames, but describes 7"),
        (lambda h: h.SegmentSequence.pop(), "segment 2, which it does not list"),
        (lambda h: h.update({"Rows": 14}), "bytes of pixels"),
        (lambda h: h.update({"Rows": 60000, "Columns": 60000}), "raise max_voxels"),
        (lambda h: h.update({"SegmentationType": "HEIGHTMAP"}), "'HEIGHTMAP', not BINARY"),
        (lambda h: h.pop("PixelData"), "ends before"),
    ],
)
def test_a_file_that_contradicts_itself_is_refused(study, edit, cause):
    with pytest.raises(DataError, match=f"label.dcm .*{cause}"):
        study.read(study.seg(frames_of(VALUES), edit=edit))


def test_two_time_points_are_not_merged(study):
    with pytest.raises(DataError, match="two frames, 1 and 2"):
        study.read(study.seg([(1, (1, 0, 0), VALUES[z] == 1) for z in (1, 2)]))
