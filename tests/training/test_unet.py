import keras
import numpy as np
import pytest
from scipy import ndimage

from segloader import PatchSpec
from segloader.training import unet
from segloader.training.network import SlicedConv3D, _fold, _unfold, levels_of

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("kernel", [(3, 3, 3), (1, 3, 3), (3, 1, 3)])
def test_the_sliced_convolution_equals_scipys(kernel):
    images = RNG.standard_normal((2, 4, 5, 6, 2), np.float32)
    layer = SlicedConv3D(3, kernel, padding="same", use_bias=False)
    found, (weights,) = np.asarray(layer(images)), layer.get_weights()
    for patch, feature in np.ndindex(2, 3):
        parts = [
            ndimage.correlate(images[patch, ..., c], weights[..., c, feature], mode="constant")
            for c in range(2)
        ]
        np.testing.assert_allclose(found[patch, ..., feature], sum(parts), atol=1e-5)


@pytest.mark.parametrize(("shape", "block"), [((3, 5, 4), (1, 2, 2)), ((5, 6), (2, 3))])
def test_folding_gathers_neighbours_and_unfolding_puts_them_back(shape, block):
    image = keras.Input((*shape, 2))
    folded = _fold(image, block)
    model = keras.Model(image, [folded, _unfold(folded, block, shape, 2)])
    model.set_weights([np.eye(folded.shape[-1]), np.zeros(folded.shape[-1])])
    voxels = RNG.standard_normal((1, *shape, 2), np.float32)
    blocks, back = map(np.asarray, model(voxels))
    second = tuple(slice(step, 2 * step) for step in block)
    np.testing.assert_array_equal(blocks[0, *[1] * len(block)], voxels[0, *second].ravel())
    np.testing.assert_allclose(back, voxels, atol=1e-6)


def test_thick_slices_wait_until_the_other_axes_are_as_coarse():
    levels = levels_of(PatchSpec((16, 256, 224), 4, spacing=(5, 1.25, 1.25)), 9)
    flat, full = (1, 2, 2), (2, 2, 2)
    assert [level.stride for level in levels[1:]] == [flat, flat, full, full, flat, (1, 2, 1)]
    assert [level.kernel for level in levels[:3]] == [(1, 3, 3), (1, 3, 3), (3, 3, 3)]
    own_slices = levels_of(PatchSpec((16, 64, 64), 2, spacing=(None, 1, 1)), 3)
    assert [level.stride for level in own_slices[1:]] == [flat, flat, full]


@pytest.mark.parametrize(
    ("size", "spec", "sides"),
    [
        ("small", PatchSpec((9, 17, 11), 3), [(9, 17, 11)]),
        ("small", PatchSpec((3, 5), 3), [(3, 5)]),
        ("large", PatchSpec((8, 16), 3, deep_supervision=2), [(8, 16), (4, 8), (2, 4)]),
        (
            "small",
            PatchSpec((6, 12, 12), 4, regions=[(1, 2), (2,), (3,)], deep_supervision=[(1, 2, 3)]),
            [(6, 12, 12), (6, 6, 4)],
        ),
    ],
)
def test_it_gives_probabilities_for_each_of_the_specs_labels(size, spec, sides):
    images = RNG.standard_normal((1, *spec.shape, 2), np.float32)
    outputs = [np.asarray(one) for one in keras.tree.flatten(unet(spec, 2, size=size)(images))]
    assert [one.shape for one in outputs] == [(1, *side, 3) for side in sides]
    for output in outputs:
        assert output.min() >= 0 and output.max() <= 1
        assert np.allclose(output.sum(axis=-1), 1, atol=1e-5) == (spec.regions is None)


def test_wrong_arguments_are_named():
    with pytest.raises(TypeError, match="PatchSpec"):
        unet((8, 8), 1)
    with pytest.raises(ValueError, match="size"):
        unet(PatchSpec((8, 8), 2), 1, size="huge")
