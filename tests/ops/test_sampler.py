"""The sampler's values and gradients. test_triton.py runs this file in Triton's interpreter too."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from segloader.ops import grid_sample_3d
from segloader.ops.sampling import torch_op
from tests.ops.helpers import random_index, random_volume, reference

DTYPES = [torch.uint8, torch.int16, torch.uint16, torch.float16, torch.float32]
MODES = {"linear": "bilinear", "nearest": "nearest"}
each_mode = pytest.mark.parametrize("mode", MODES)


def close(actual, expected, relative=1e-5):
    scale = expected.detach().abs().max().item() if expected.numel() else 0
    assert_close(actual.double(), expected.double(), rtol=0, atol=relative * scale + 1e-9)


def compare(volume, grid, mode, offset=(0, 0, 0), inv_scale=(1, 1, 1)):
    """Check the values, and every gradient there is, against torch's sampler."""
    grid = grid.detach().requires_grad_()
    wanted = [grid]
    if volume.is_floating_point():
        volume = volume.detach().requires_grad_()
        wanted.append(volume)
    actual = grid_sample_3d(volume, grid, offset, inv_scale, mode=mode)
    index = (grid - grid.new_tensor(offset)) * grid.new_tensor(inv_scale)
    expected = reference(volume, index, MODES[mode])
    assert actual.dtype == torch.float32
    close(actual, expected)
    upstream = random_volume(actual.shape, seed=2).to(grid.device) / 100
    ours = torch.autograd.grad(actual, wanted, upstream)
    theirs = torch.autograd.grad(expected, wanted, upstream.double())
    for mine, other in zip(ours, theirs, strict=True):
        assert mine.dtype == other.dtype
        close(mine, other, 2e-3 if mine.dtype == torch.float16 else 1e-5)


def test_the_kernels_under_test_are_the_intended_ones(device):
    triton = device != "cpu" or os.environ.get("TRITON_INTERPRET") == "1"
    name = torch_op._backend(torch.zeros(1, device=device)).__name__
    assert name.endswith("cuda" if triton else "cpu")


@each_mode
@pytest.mark.parametrize("dtype", DTYPES)
def test_values_and_gradients_match_torch(device, dtype, mode):
    volume = random_volume((2, 3, 5, 6, 7), dtype)
    offset, inv_scale = (3.0, -2.0, 0.5), (2.0, 0.5, -1.25)
    grid = random_index((2, 7, 9, 11), volume) / torch.tensor(inv_scale) + torch.tensor(offset)
    compare(volume.to(device), grid.to(device), mode, offset, inv_scale)


@given(
    shape=st.tuples(*[st.integers(1, 3)] * 4),
    points=st.tuples(*[st.integers(1, 4)] * 3),
    order=st.permutations(range(4)),
    step=st.integers(1, 2),
    mode=st.sampled_from(list(MODES)),
)
def test_any_layout_is_read_within_its_bounds(device, shape, points, order, step, mode):
    """The volume is a strided view with NaN all round it, and may have axes of size 1."""
    memory = torch.full([step * shape[axis] + 2 for axis in order], torch.nan, device=device)
    volume = memory[(slice(1, -1, step),) * 4].permute(*np.argsort(order))
    volume.copy_(random_volume(shape))
    grid = random_index(points, volume).to(device).movedim(-1, 0).contiguous().movedim(0, -1)
    compare(volume, grid, mode)


def test_a_channels_last_volume(device):
    volume = random_volume((5, 6, 7, 2), torch.int16).to(device).movedim(-1, 0)
    compare(volume, random_index((6, 6, 6), volume).to(device), "linear")


def test_an_expanded_volume_serves_many_grids(device):
    volume = random_volume((1, 1, 4, 5, 6)).to(device).expand(3, 2, -1, -1, -1)
    compare(volume, random_index((3, 2, 3, 4), volume).to(device), "linear")


def test_gradients_match_finite_differences(device):
    volume = random_volume((2, 3, 4, 5)).to(device) / 100
    inputs = [volume, random_index((3, 3, 3), volume).to(device)]
    inputs += [torch.zeros(3, device=device), torch.ones(3, device=device)]
    upstream = random_volume((2, 3, 3, 3), seed=3).to(device)

    def loss(*values):
        return (grid_sample_3d(*values).double() * upstream).sum()

    for which, value in enumerate(inputs):
        trial = [each.detach().requires_grad_(i == which) for i, each in enumerate(inputs)]
        (gradient,) = torch.autograd.grad(loss(*trial), trial[which])
        for seed in range(3):
            nudge = random_volume(value.shape, seed=seed).to(device) * 4e-5
            up, down = ([*inputs[:which], value + d, *inputs[which + 1 :]] for d in (nudge, -nudge))
            change = (loss(*up) - loss(*down)) / 2
            assert (gradient * nudge).sum().item() == pytest.approx(change.item(), 2e-3, 1e-4)


@each_mode
@pytest.mark.parametrize("dtype", DTYPES)
def test_whole_indices_give_the_voxels_exactly(device, dtype, mode):
    volume = random_volume((2, 3, 4, 5), dtype).to(device)
    zyx = torch.meshgrid(*(torch.arange(float(n), device=device) for n in (3, 4, 5)), indexing="ij")
    assert torch.equal(
        grid_sample_3d(volume, torch.stack(zyx[::-1], -1), mode=mode), volume.float()
    )


@pytest.mark.parametrize("axis", range(3))
def test_nearest_rounds_halves_up(device, axis):
    shape = [1, 1, 1, 1]
    shape[3 - axis] = 3
    volume = torch.tensor([10, 20, 30], dtype=torch.uint8, device=device).view(shape)
    grid = torch.zeros(1, 1, 7, 3, device=device)
    grid[..., axis] = torch.tensor([-0.50000006, -0.5, 0.49999997, 0.5, 1.5, 2.4999998, 2.5])
    result = grid_sample_3d(volume, grid, mode="nearest")
    assert result.flatten().tolist() == [0, 10, 10, 20, 30, 30, 0]


@each_mode
@pytest.mark.parametrize("axis", range(3))
def test_wild_coordinates_give_zero_and_no_gradient(device, axis, mode):
    wild = [np.nan, np.inf, -np.inf, 3e38, -3e38, 2.0**31, -(2.0**31), 2.0**32, 2.0**63, 2.0**61]
    volume = torch.full((1, 4, 4, 4), torch.inf, device=device, requires_grad=True)
    grid = torch.ones(1, 1, len(wild), 3, device=device)
    grid[..., axis] = torch.tensor(wild)
    inv_scale = torch.ones(3, device=device)
    for learn_scale in (False, True):
        wanted = [volume, grid.requires_grad_(), inv_scale.requires_grad_(learn_scale)]
        result = grid_sample_3d(volume, grid, None, inv_scale, mode=mode)
        gradients = torch.autograd.grad(result.sum(), wanted[: 2 + learn_scale])
        for tensor in (result, *gradients):
            assert torch.equal(tensor, torch.zeros_like(tensor))


@each_mode
@pytest.mark.parametrize("length", [2**30 - 1, 2**30, 2**33])
def test_one_very_long_axis(length, mode):
    volume = torch.tensor(7, dtype=torch.uint8).expand(1, 1, 1, length)
    grid = torch.zeros(1, 1, 4, 3)
    grid[..., 0] = torch.tensor([0, length - 1024, length + 1024, -length])
    assert grid_sample_3d(volume, grid, mode=mode).ravel().tolist() == [7, 7, 0, 0]


@each_mode
@pytest.mark.parametrize("shape", [(1, 1300, 1300, 1300), (3, 1000, 1100, 1000)])
def test_volumes_past_two_to_the_31_voxels(device, tmp_path, shape, mode):
    """On the CPU the volume is a sparse file, so only the corner that is written takes room."""
    if device == "cpu":
        volume = torch.from_numpy(np.memmap(tmp_path / "volume", np.uint8, "w+", shape=shape))
    else:
        volume = torch.zeros(shape, dtype=torch.uint8, device=device)
    corner = random_volume((shape[0], 3, 3, 3), torch.uint8).to(device)
    volume[:, -3:, -3:, -3:] = corner
    grid = random_index((4, 4, 4), corner).to(device).mul(64).round().div(64).requires_grad_()
    actual = grid_sample_3d(volume, grid, [3 - size for size in shape[:0:-1]], mode=mode)
    expected = reference(corner, grid, MODES[mode])
    close(actual, expected)
    close(*(torch.autograd.grad(result.sum(), grid)[0] for result in (actual, expected)))


def test_an_axis_longer_than_two_to_the_31(device):
    volume = torch.full((1, 1, 1, 1), 7, dtype=torch.uint8, device=device).expand(1, 1, 1, 2**33)
    grid = torch.tensor([[[[2.0**32, 0, 0], [2.0**33, 0, 0]]]], device=device)
    assert grid_sample_3d(volume, grid).flatten().tolist() == [7, 0]


def test_each_batch_item_may_have_its_own_frame(device):
    volume = random_volume((2, 1, 4, 5, 6)).to(device)
    index = random_index((2, 3, 3, 3), volume).to(device)
    offset = torch.tensor([[1, 2, 3], [-4, 5, 0]], device=device)
    grid = index / 2 + offset[:, None, None, None]
    close(grid_sample_3d(volume, grid, offset, 2), reference(volume, index))


@pytest.mark.parametrize("items, channels, depth", [(0, 1, 2), (1, 0, 2), (1, 1, 0)])
def test_empty_results(device, items, channels, depth):
    volume = torch.ones(items, channels, 2, 2, 2, device=device, requires_grad=True)
    grid = torch.ones(items, depth, 2, 2, 3, device=device, requires_grad=True)
    result = grid_sample_3d(volume, grid)
    assert result.shape == (items, channels, depth, 2, 2)
    assert not any(each.any() for each in torch.autograd.grad(result.sum(), [volume, grid]))


def test_threads_share_a_read_only_memory_map(tmp_path):
    volume = random_volume((5, 6, 7, 2), torch.int16)
    np.save(tmp_path / "volume.npy", volume.numpy())
    mapped = torch.from_dlpack(np.load(tmp_path / "volume.npy", mmap_mode="r")).movedim(-1, 0)
    grids = [random_index((8, 8, 8), mapped, seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda grid: grid_sample_3d(mapped, grid), grids))
    for grid, result in zip(grids, results, strict=True):
        close(result, reference(mapped, grid))


@pytest.mark.gpu
def test_it_runs_on_the_current_stream(cuda):
    volume = torch.zeros(1, 4, 4, 4, device=cuda)
    grid = torch.ones(2, 2, 2, 3, device=cuda)
    grid_sample_3d(volume, grid)  # compiles
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        volume.fill_(5)
        assert grid_sample_3d(volume, grid).eq(5).all()
