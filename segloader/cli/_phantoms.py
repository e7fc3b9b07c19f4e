"""Synthetic two-channel scans with known labels, for the demo and for `test_data/`.

A phantom is a body that holds an organ (class 1) with a lesion (class 2) inside it. Channel `t1`
shows the organ but hardly the lesion. Channel `t2` shows the lesion, and also a decoy outside the
organ that is background. So a model needs both channels.
"""

from pathlib import Path

import numpy as np
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

_ORIENTATIONS = ("LPS", "RAS", "LPS", "LAI")


def write_phantoms(folder: Path, *, train: int, validation: int, test: int, seed: int = 0) -> None:
    """Write that many phantoms under `folder`, with train.csv, validation.csv and test.csv."""
    for name in ("images", "labels"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    number = 0
    for split, count in (("train", train), ("validation", validation), ("test", test)):
        rows = ["id,image_t1,image_t2,label"]
        for _ in range(count):
            case = f"phantom_{number:02d}"
            paths = [f"images/{case}_t1.nii.gz", f"images/{case}_t2.nii.gz"]
            paths.append(f"labels/{case}.nii.gz")
            images = _phantom(np.random.default_rng([seed, number]))
            orientation = _ORIENTATIONS[number % len(_ORIENTATIONS)]
            for path, image in zip(paths, images, strict=True):
                sitk.WriteImage(sitk.DICOMOrient(image, orientation), folder / path)
            rows.append(",".join([case, *paths]))
            number += 1
        (folder / f"{split}.csv").write_text("\n".join(rows) + "\n")


def _phantom(rng: np.random.Generator) -> list[sitk.Image]:
    """Draw one case: t1 (int16), t2 (uint8) and the label, on one anisotropic grid."""
    in_plane = rng.choice([0.9, 1.0, 1.1])
    spacing = np.array([rng.choice([2.0, 2.5]), in_plane, in_plane])
    shape = np.round(rng.uniform(46, 56, 3) / spacing).astype(int)
    half_extent = shape * spacing / 2
    points = (np.moveaxis(np.indices(tuple(shape)), 0, -1) + 0.5) * spacing - half_extent

    def ellipsoid(centre: np.ndarray, radii: np.ndarray) -> np.ndarray:
        axes = Rotation.from_rotvec(rng.uniform(-1, 1, 3)).as_matrix()
        return np.square((points - centre) @ axes / radii).sum(axis=-1) <= 1

    def direction() -> np.ndarray:
        vector = rng.normal(size=3)
        return vector / np.linalg.norm(vector)

    body = np.power(points / (half_extent - 1), 4).sum(axis=-1) <= 1
    side = direction()
    organ = ellipsoid(6 * side, rng.uniform(11, 15, 3)) & body
    lesion = ellipsoid(6 * side + 4 * direction(), rng.uniform(5, 7.5, 3)) & organ
    decoy = ellipsoid(-16 * side, rng.uniform(4, 6, 3)) & body & ~organ
    tissue = np.select([lesion, organ, decoy, body], [3, 2, 4, 1], 0)

    def channel(means: list[int], noise: float, dtype: type) -> np.ndarray:
        bias = 1 + 0.1 * (points / half_extent) @ direction()
        values = np.take(means, tissue) * bias * rng.uniform(0.85, 1.15)
        values += rng.normal(0, noise, tissue.shape) * body
        return np.clip(np.round(values), 0, np.iinfo(dtype).max).astype(dtype)

    arrays = [
        channel([0, 200, 330, 315, 200], 25, np.int16),
        channel([0, 70, 80, 150, 150], 10, np.uint8),
        np.take([0, 0, 1, 2, 0], tissue).astype(np.uint8),
    ]
    origin = np.round(rng.uniform(-40, 0, 3))
    images = [sitk.GetImageFromArray(array) for array in arrays]
    for image in images:
        image.SetSpacing(spacing[::-1].tolist())
        image.SetOrigin(origin.tolist())
    return images
