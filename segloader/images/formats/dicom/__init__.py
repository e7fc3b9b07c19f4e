"""DICOM: a folder with a series or a study, an enhanced file, a picture, a SEG or an RTSTRUCT.

pydicom parses the headers, which give the order and the geometry. imagecodecs decodes compressed
frames.
"""

from dataclasses import replace
from importlib import import_module

from segloader.images.formats.dicom.files import label_kind
from segloader.images.formats.dicom.folders import label_in, series_in
from segloader.images.formats.dicom.headers import describe
from segloader.images.formats.dicom.series import scan_of
from segloader.images.scan import Scan, Source


def read(source: Source) -> Scan:
    if source.is_label and source.path.is_dir() and (path := label_in(source)):
        source = replace(source, path=path)  # which shares the warnings and the companions
    if source.path.is_dir():
        return scan_of(source, series_in(source))
    if kind := label_kind(source.path):
        if not source.is_label:
            raise source.error(
                f"is a DICOM {kind.upper()}, which is a label and not a scan. List it as the "
                "label, and as the image the series that it was drawn on."
            )
        with source.naming_damage():
            return import_module(f"{__name__}.{kind}").read(source)
    file = describe(source, source.path)
    if not file.planes and file.fault is None:
        wanted = "a SEG, an RTSTRUCT or a mask" if source.is_label else "the folder of a series"
        raise source.error(f"is a DICOM file that holds no image. List {wanted}.")
    return scan_of(source, [file])
