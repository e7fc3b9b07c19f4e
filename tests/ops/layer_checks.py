"""Compare `GridSample3D` with torch's sampler, on whichever backend Keras has.

Keras has one backend for each process, so the torch backend runs this file as a script.
"""

from itertools import product

import keras
import torch
from numpy.testing import assert_allclose

from segloader.ops import GridSample3D
from tests.ops.helpers import random_index, random_volume

OPTIONS = list(
    product(["channels_first", "channels_last"], ["zeros", "border"], ["linear", "nearest"])
)


def value_and_gradients(layer, volume, grid, upstream, wrap):
    if keras.backend.backend() == "torch":
        inputs = [each.detach().requires_grad_() for each in (volume, grid)]
        out = layer(*inputs)
        return [
            each.detach().cpu() for each in (out, *torch.autograd.grad(out.cpu(), inputs, upstream))
        ]
    import tensorflow as tf

    def run(*inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            out = layer(*inputs)
        return out, *tape.gradient(out, inputs, tf.constant(upstream.numpy()))

    return wrap(run)(*(tf.constant(each.numpy()) for each in (volume, grid)))


def check_against_torch(data_format, padding, mode, wrap=lambda function: function):
    # With these sizes torch's unit coordinates of the edges are exact.
    volume = random_volume((2, 2, 3, 5, 9))
    last = torch.tensor([8.0, 4.0, 2.0])
    index = random_index((2, 3, 4, 5), volume)
    index[:, 0, 0, 0], index[:, 0, 0, 1], index[:, 0, 0, 2] = 0, last, 1e6
    upstream = random_volume((2, 2, 3, 4, 5), seed=2)
    offset, inv_scale = torch.tensor([1.0, -2.0, 3.0]), torch.tensor([2.0, -0.5, 4.0])
    grid = index / inv_scale + offset

    inputs = [each.double().requires_grad_() for each in (volume, grid)]
    unit = (inputs[1] - offset) * inv_scale / last * 2 - 1
    torch_mode = "bilinear" if mode == "linear" else mode
    out = torch.nn.functional.grid_sample(inputs[0], unit, torch_mode, padding, align_corners=True)
    to_volume, to_grid = torch.autograd.grad(out, inputs, upstream.double())

    def laid_out(tensor):
        return tensor.movedim(1, -1).contiguous() if data_format == "channels_last" else tensor

    layer = GridSample3D(
        offset=offset.tolist(),
        inv_scale=inv_scale.tolist(),
        mode=mode,
        data_format=data_format,
        padding=padding,
    )
    found = value_and_gradients(layer, laid_out(volume), grid, laid_out(upstream), wrap)
    wanted = (laid_out(out.detach()), laid_out(to_volume), to_grid)
    for actual, expected in zip(found, wanted, strict=True):
        assert_allclose(actual, expected, atol=1e-5 * expected.abs().max().item())


if __name__ == "__main__":
    for options in OPTIONS:
        check_against_torch(*options)
    print(keras.backend.backend())
