import gzip
import re
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import Dataset, uid
from pydicom.encaps import encapsulate, generate_frames

from segloader import DataError
from segloader.images.formats import dicom
from segloader.images.formats.dicom import files as dicom_files
from segloader.images.scan import Source
from segloader.io import read_image
from tests.files import OBLIQUE, as_image, assert_same, noise, write_series
from tests.images.test_fuzz import mutations

pytestmark = pytest.mark.usefixtures("no_unexpected_warnings")
ORDER = (3, 0, 4, 1, 2)
SLOPES = (1, 2, 400, 0.5, 1)
STORED = noise((5, 40, 36))  # GDCM's JPEG 2000 encoder overruns its buffer on tiny frames
TRUTH = np.stack([plane * float(SLOPES[z]) - 1024 + z for z, plane in enumerate(STORED)])


def item(**values):
    one = Dataset()
    one.update(values)
    return [one]


def enhanced(order=ORDER, stored=STORED):
    """An enhanced CT with the slices `order` of an oblique stack."""
    one = Dataset()
    one.file_meta = pydicom.dataset.FileMetaDataset()
    one.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    frames = stored[list(order)]
    one.set_pixel_data(frames if len(order) > 1 else frames[0], "MONOCHROME2", 16)
    one.SOPClassUID, one.Modality, one.NumberOfFrames = uid.EnhancedCTImageStorage, "CT", len(order)
    one.SOPInstanceUID, one.SeriesInstanceUID = f"1.2.3.{order[0] + 1}", "1.2.3"
    axes = OBLIQUE.T[:2].ravel().round(8).tolist()
    one.SharedFunctionalGroupsSequence = item(
        PixelMeasuresSequence=item(PixelSpacing=[0.9, 0.7], SliceThickness=5),
        PlaneOrientationSequence=item(ImageOrientationPatient=axes),
    )
    one.PerFrameFunctionalGroupsSequence = [
        item(
            FrameContentSequence=item(StackID="1"),
            PlanePositionSequence=item(
                ImagePositionPatient=np.add(OBLIQUE[:, 2] * 2 * z, (11, -20, 31)).round(6).tolist()
            ),
            PixelValueTransformationSequence=item(
                RescaleSlope=SLOPES[z % 5], RescaleIntercept=z - 1024
            ),
        )[0]
        for z in order
    ]
    return one


def saved(one, path):
    one.save_as(path, enforce_file_format=True)
    return path


def compress_by_itk(one, compressor, scratch):
    frames = []
    for plane in one.pixel_array:
        sitk.WriteImage(sitk.GetImageFromArray(plane), scratch, True, compressor=compressor)
        single = pydicom.dcmread(scratch)
        frames += generate_frames(single.PixelData, number_of_frames=1)
    one.file_meta.TransferSyntaxUID = single.file_meta.TransferSyntaxUID
    one.add_new("PixelData", "OB", encapsulate(frames, fragments_per_frame=2))


@pytest.mark.parametrize(
    "storage", ["plain", "implicit", "deflated", "rle", "JPEG", "JPEG2000", "gzip", "large gzip"]
)
def test_shuffled_frames_each_with_its_own_rescaling(tmp_path, monkeypatch, storage):
    one = enhanced()
    if storage == "implicit":
        one.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    elif storage == "deflated":
        one.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    elif storage == "rle":
        one.compress(uid.RLELossless)
    elif storage.startswith("JPEG"):
        compress_by_itk(one, storage, tmp_path / "scratch.dcm")
        assert one.file_meta.TransferSyntaxUID.is_compressed
    for groups in one.PerFrameFunctionalGroupsSequence:  # so that pydicom puts off reading them
        groups.FrameContentSequence[0].FrameComments = "long " * 100
    path = saved(one, tmp_path / "scan")
    if "gzip" in storage:
        path.write_bytes(gzip.compress(path.read_bytes()))
    if storage == "large gzip":
        monkeypatch.setattr(dicom_files, "_IN_MEMORY", 200)
    scan = dicom.read(Source(path))
    assert_same(scan.to_image(), as_image(TRUTH, direction=OBLIQUE))
    assert [frame.number for frame in scan.series.frames] == [2, 4, 5, 1, 3]


@pytest.mark.parametrize("parts", [[(3,), (0,), (4,), (1,), (2,)], [(4, 1), (0, 3, 2)]])
def test_frames_spread_over_files(tmp_path, parts):
    for name, part in enumerate(parts):
        saved(enhanced(part), tmp_path / f"{name}.dcm")
    assert_same(read_image(tmp_path), as_image(TRUTH, direction=OBLIQUE))


def test_a_shared_rescaling_keeps_ct_in_sixteen_bits(tmp_path):
    one = enhanced(stored=noise(dtype=np.uint16))
    for groups in one.PerFrameFunctionalGroupsSequence:
        del groups.PixelValueTransformationSequence
    rescaling = item(RescaleSlope=1, RescaleIntercept=-1024)
    one.SharedFunctionalGroupsSequence[0].PixelValueTransformationSequence = rescaling
    voxels = dicom.read(Source(saved(one, tmp_path / "scan"))).voxels[0]
    truth = noise(dtype=np.uint16).astype(np.int16) - 1024
    np.testing.assert_array_equal(voxels, truth, strict=True)


@pytest.mark.parametrize(
    ("dtype", "colours"),
    [(np.int16, "MONOCHROME2"), (np.uint16, "MONOCHROME2"), (np.uint16, "MONOCHROME1")],
)
def test_frames_have_the_values_of_the_same_classic_slices(tmp_path, dtype, colours):
    def twelve_bits(one):
        one.PhotometricInterpretation, one.BitsStored, one.HighBit = colours, 12, 11
        one.Modality = "MR"

    def edit(one, z):
        twelve_bits(one)
        one.RescaleSlope, one.RescaleIntercept = SLOPES[z], z - 1024

    stored = np.random.default_rng(0).integers(0, 2**12, (5, 7, 9)).astype(dtype)
    write_series(tmp_path / "classic", stored, edit=edit)
    twelve_bits(one := enhanced(stored=stored))
    sources = Source(saved(one, tmp_path / "scan")), Source(tmp_path / "classic")
    np.testing.assert_array_equal(*(dicom.read(source).voxels for source in sources))


@pytest.mark.parametrize(
    ("group", "name", "cause"),
    [
        ("FrameContentSequence", "StackID", "2 stacks"),
        ("FrameContentSequence", "TemporalPositionIndex", "2 time points"),
        ("MREchoSequence", "EffectiveEchoTime", "2 echoes"),
        ("MRDiffusionSequence", "DiffusionBValue", "2 b-values"),
        ("FrameContentSequence", "FrameAcquisitionNumber", "same position, frame 2 and frame 7"),
    ],
)
def test_several_volumes_in_one_file(tmp_path, group, name, cause):
    one = enhanced(ORDER * 2)
    for index, groups in enumerate(one.PerFrameFunctionalGroupsSequence):
        mark = 1 + index // 5
        setattr(groups, group, item(**{name: str(mark) if name == "StackID" else mark}))
    with pytest.raises(DataError, match=f"scan holds .*{cause}.* Export one volume"):
        read_image(saved(one, tmp_path / "scan"))


@pytest.mark.parametrize("rle", [False, True])
def test_the_manuals_way_to_keep_one_echo(tmp_path, monkeypatch, rle):
    one = enhanced((*ORDER, *(z + 5 for z in ORDER)), np.concatenate([STORED, STORED + 1]))
    for index, groups in enumerate(one.PerFrameFunctionalGroupsSequence):
        groups.MREchoSequence = item(EffectiveEchoTime=(2.4, 4.8)[index // 5])
    if rle:
        one.compress(uid.RLELossless)
    with pytest.raises(DataError, match=r"2 echoes \(2.4, 4.8\).* docs/dicom.md"):
        read_image(saved(one, tmp_path / "echoes.dcm"))
    page = (Path(__file__).parents[2] / "docs/dicom.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(import pydicom.*?)```", page, re.DOTALL)[1], {})
    assert_same(read_image("first_echo.dcm"), as_image(TRUTH, direction=OBLIQUE))


def test_what_does_not_add_up_is_refused(tmp_path):
    path = tmp_path / "scan"
    with pytest.raises(DataError, match=r"missing .* frame 2 and frame 3"):
        read_image(saved(enhanced((0, 1, 3, 4)), path))
    with pytest.raises(DataError, match="claims 7,200 voxels"):
        read_image(saved(one := enhanced(), path), max_voxels=300)
    del one.PerFrameFunctionalGroupsSequence[1].PlanePositionSequence
    with pytest.raises(DataError, match="no position for frame 2"):
        read_image(saved(one, path))
    del one.PerFrameFunctionalGroupsSequence[1]
    with pytest.raises(DataError, match="5 frames, but describes 4"):
        read_image(saved(one, path))
    (one := enhanced()).compress(uid.RLELossless)
    one.PixelData = encapsulate(list(generate_frames(one.PixelData, number_of_frames=5))[:4])
    with pytest.raises(DataError, match="damaged"):
        read_image(saved(one, path))


def test_a_cine_loop_is_read_by_following_the_advice():
    path = Path(pydicom.__file__).parent / "data/test_files/examples_ybr_color.dcm"
    with pytest.raises(DataError, match=r"30 frames.* reader=SimpleITK\.ReadImage"):
        read_image(path)
    assert read_image(path, reader=sitk.ReadImage).GetSize() == (320, 240, 30)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("rle", [False, True])
def test_damage_gives_a_scan_or_a_data_error(tmp_path, rle):
    one = enhanced((1, 0), noise((2, 3, 4)))
    if rle:
        one.compress(uid.RLELossless, generate_instance_uid=False)
    path, refused = saved(one, tmp_path / "scan"), 0
    for data in mutations(path.read_bytes()):
        path.write_bytes(data)
        try:
            assert min(dicom.read(Source(path)).grid.spacing) > 0
        except DataError:
            refused += 1
    assert refused > 20


def test_real_files_equal_their_right_answers(shared):
    folder = shared / "data/hospital"
    for series in ("seg/series", "rtstruct/series"):
        files = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder / series))
        image, truth = read_image(folder / series), sitk.ReadImage(files, sitk.sitkFloat32)
        assert_same(sitk.Cast(image, sitk.sitkFloat32), truth)
    assert_same(read_image(folder / "seg/mf.dcm"), read_image(folder / "seg/series"))

    image = sitk.DICOMOrient(read_image(folder / "enhanced/001.dcm"), "RAS")
    truth = nibabel.as_closest_canonical(nibabel.load(folder / "enhanced/001_ground_truth.nii.gz"))
    np.testing.assert_array_equal(sitk.GetArrayFromImage(image).T, truth.get_fdata())
    assert image.GetSpacing() == pytest.approx(truth.header.get_zooms())
    assert image.GetOrigin() == pytest.approx(truth.affine[:3, 3] * (-1, -1, 1), abs=1e-3)
