"""Makers of small DICOM series and labels, written without the code under test."""

import numpy as np
import pydicom
from pydicom import uid
from pydicom.dataset import Dataset, FileMetaDataset

from segloader.images.reading import read_scan
from segloader.images.scan import Source
from tests.files import OBLIQUE, noise, write_series

SHAPE = (6, 13, 11)
SERIES, FRAME = "1.2.3", "1.2.9"
GEOMETRIES = {  # the directions of x and y, and the step from slice to slice
    "axial": (np.eye(3)[:2], (0, 0, 2.0)),
    "oblique": (OBLIQUE.T[:2], 2 * OBLIQUE[:, 2]),
    "sagittal": (np.array([[0, 1, 0], [0, 0, -1.0]]), (-2.0, 0, 0)),
    "tilted": (np.eye(3)[:2], (0, 0.6, 2.0)),
}


def item(**attributes):
    dataset = Dataset()
    dataset.update(attributes)
    return dataset


def rounded(values):
    return np.round(np.ravel(values), 5).tolist()


class Study:
    """A series on disk, and labels that refer to it. Places are indices (z, y, x) of the series."""

    def __init__(self, folder, geometry="axial", shape=SHAPE, **attributes):
        axes, step = GEOMETRIES[geometry] if isinstance(geometry, str) else geometry
        self.folder, self.path = folder, folder / "series"
        self.steps = np.array([step, 0.9 * axes[1], 0.7 * axes[0]])
        write_series(
            self.path,
            noise(shape),
            axes=axes.ravel().tolist(),
            step=step,
            edit=lambda one, z: one.update({"FrameOfReferenceUID": FRAME, **attributes}),
        )
        self.scan = read_scan(Source(self.path))

    def world(self, places):
        return np.add(np.asarray(places) @ self.steps, (11, -20, 31))

    def read(self, path, *, onto=None, **options):
        """The label and the warnings."""
        source = Source(path, is_label=True, onto=onto or self.scan, **options)
        return read_scan(source), source.warnings

    def masks(self, path, **options):
        """For each number, its mask. Nothing may be doubtful."""
        label, warnings = self.read(path, **options)
        assert warnings == []
        return {one.value: label.voxels[one.layer] == one.value for one in label.segments}

    def _save(self, header, edit, syntax=uid.ExplicitVRLittleEndian):
        header.SOPInstanceUID, header.file_meta = "1.2.4.1", FileMetaDataset()
        header.file_meta.TransferSyntaxUID = syntax
        if edit:
            edit(header)
        pydicom.dcmwrite(path := self.folder / "label.dcm", header, enforce_file_format=True)
        return path

    def seg(self, frames, *, kind="BINARY", moves=None, between=None, series=SERIES, edit=None):
        """`frames` holds a segment's number, the place of the first pixel, and the pixels."""
        down, across = np.array(moves or [(0, 1, 0), (0, 0, 1)]) @ self.steps
        spacing = np.linalg.norm([down, across], axis=1)
        pixels = np.array([pixels for *_, pixels in frames])
        measures = item(PixelSpacing=rounded(spacing), SliceThickness=5)
        measures.SpacingBetweenSlices = between
        axes = rounded([across / spacing[1], down / spacing[0]])
        numbers = np.unique(pixels) if kind == "LABELMAP" else sorted({n for n, *_ in frames})
        header = item(
            SOPClassUID=uid.SegmentationStorage,
            FrameOfReferenceUID=FRAME,
            ReferencedSeriesSequence=[item(SeriesInstanceUID=series)],
            SegmentationType=kind,
            SegmentSequence=[item(SegmentNumber=int(n), SegmentLabel=f"s{n}") for n in numbers],
            SharedFunctionalGroupsSequence=[
                item(
                    PixelMeasuresSequence=[measures],
                    PlaneOrientationSequence=[item(ImageOrientationPatient=axes)],
                )
            ],
            PerFrameFunctionalGroupsSequence=[
                item(
                    PlanePositionSequence=[item(ImagePositionPatient=rounded(self.world(place)))],
                    SegmentIdentificationSequence=[item(ReferencedSegmentNumber=n)] if n else [],
                )
                for n, place, _ in frames
            ],
            SamplesPerPixel=1,
            PhotometricInterpretation="MONOCHROME2",
            PixelRepresentation=0,
        )
        header.NumberOfFrames, header.Rows, header.Columns = pixels.shape
        header.BitsAllocated = header.BitsStored = 1 if kind == "BINARY" else 8 * pixels.itemsize
        data = pydicom.pixels.pack_bits(pixels) if kind == "BINARY" else pixels.tobytes()
        header.add_new("PixelData", "OB", data)
        return self._save(header, edit)

    def rtstruct(self, structures, *, kind="CLOSED_PLANAR", series=SERIES, edit=None):
        """`structures` gives for each number its outlines, each a list of places."""
        study = item(RTReferencedSeriesSequence=[item(SeriesInstanceUID=series)])
        header = item(
            SOPClassUID=uid.RTStructureSetStorage,
            ReferencedFrameOfReferenceSequence=[
                item(FrameOfReferenceUID=FRAME, RTReferencedStudySequence=[study])
            ],
            StructureSetROISequence=[
                item(ROINumber=n, ROIName=f"s{n}", ReferencedFrameOfReferenceUID=FRAME)
                for n in structures
            ],
            ROIContourSequence=[
                item(
                    ReferencedROINumber=n,
                    ROIDisplayColor=[n, 20, 30],
                    ContourSequence=[
                        item(
                            ContourGeometricType=kind,
                            NumberOfContourPoints=len(places),
                            ContourData=rounded(self.world(places)),
                        )
                        for places in outlines
                    ],
                )
                for n, outlines in reversed(structures.items())
            ],
        )
        return self._save(header, edit, uid.ImplicitVRLittleEndian)


def frames_of(values):
    """A binary frame for each value in each slice that holds it, shuffled."""
    frames = [
        (int(n), (z, 0, 0), plane == n)
        for z, plane in enumerate(values)
        for n in np.unique(plane[plane > 0])
    ]
    return [frames[i] for i in np.random.default_rng(0).permutation(len(frames))]


def ring(z, top, bottom, left, right, margin=0.4):
    """An outline round the pixels [top:bottom, left:right]."""
    y0, y1, x0, x1 = top - margin, bottom - 1 + margin, left - margin, right - 1 + margin
    return [(z, y0, x0), (z, y0, x1), (z, y1, x1), (z, y1, x0)]


def box(*index, shape=SHAPE):
    mask = np.zeros(shape, bool)
    mask[index] = True
    return mask
