"""Draw images/gallery.png: the steps for grey scans, on one slice of a generated phantom."""

import tempfile
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from matplotlib.figure import Figure

import segloader as sl
from segloader import augment as a

STEPS = [
    None,
    a.Rotate((25, 25)),
    a.Scale(1.4),
    a.Scale(x=0.7),
    a.Translate(15),
    a.Shear(20),
    a.Flip(axes="x"),
    a.QuarterTurn(),
    a.Elastic(12, spacing=30),
    a.GaussianNoise(0.15),
    a.RicianNoise(0.15),
    a.PoissonNoise(30),
    a.Blur(2),
    a.LowResolution(0.2),
    a.Brightness(1.4),
    a.Contrast(0.5),
    a.Gamma(2),
    a.Gamma(2, invert=True),
    a.BiasField(1.5),
    a.Ghosting(0.4, ghosts=2),
    a.CutOut(0.25, boxes=3),
]


def phantom(folder):
    """A lopsided head with two labelled structures, and stripes that show any distortion."""
    y, x = np.mgrid[-1:1:128j, -1:1:128j]
    label = np.zeros(y.shape, np.uint8)
    label[((y + 0.25) / 0.3) ** 2 + ((x + 0.25) / 0.18) ** 2 < 1] = 1
    label[(np.abs(y - 0.3) < 0.12) & (np.abs(x - 0.2) < 0.2)] = 2
    stripes = 0.1 * ((np.sin(25 * y) > 0.8) | (np.sin(25 * x) > 0.8))
    image = ((y / 0.85) ** 2 + (x / 0.7) ** 2 < 1) * (np.array([0.45, 0.9, 0.15])[label] + stripes)
    case = sl.Case("phantom", folder / "image.mha", folder / "label.mha")
    sitk.WriteImage(sitk.GetImageFromArray(image), case.images[0])
    sitk.WriteImage(sitk.GetImageFromArray(label), case.label)
    return case


def main():
    spec = sl.PatchSpec((128, 128), 3, normalize=None, labels="sparse")
    figure = Figure(figsize=(12.6, 6), layout="constrained")
    with tempfile.TemporaryDirectory() as folder:
        cases = [phantom(Path(folder))]
        plain = sl.ValidationLoader(cases, spec, cache=False)[0][0]
        for axes, step in zip(figure.subplots(3, 7).flat, STEPS, strict=True):
            kind = "image" if isinstance(step, a.ImageStep) else "array"
            recipe = step and a.Augmentation(**{kind: [step]})
            loader = sl.TrainLoader(cases, spec, augment=recipe, foreground_fraction=0, cache=False)
            image, label = next(p for p in loader if not step or not np.array_equal(p[0], plain))
            axes.imshow(image[..., 0], cmap="gray", vmin=0, vmax=1.1)
            for number, colour in ((1, "tab:orange"), (2, "tab:cyan")):
                axes.contour(label == number, [0.5], colors=colour, linewidths=0.8)
            axes.set_title(repr(step) if step else "unchanged", fontsize=9)
            axes.axis("off")
    figure.savefig(Path(__file__).parent / "images" / "gallery.png", dpi=80)


if __name__ == "__main__":
    main()
