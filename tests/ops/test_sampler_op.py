"""The sampler as a torch op: its registration, its errors, its memory and its threads."""

import pytest
import torch

from segloader.ops import grid_sample_3d
from segloader.ops.sampling import torch_op
from tests.ops.helpers import random_index, random_volume

VOLUME, GRID = torch.zeros(1, 2, 3, 4), torch.zeros(2, 2, 2, 3)


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ({"volume": VOLUME.numpy()}, TypeError, "volume must be a torch or TensorFlow tensor"),
        ({"volume": VOLUME.double()}, TypeError, "volume has dtype float64"),
        ({"grid": GRID.half()}, TypeError, "grid has dtype float16"),
        ({"volume": VOLUME[0]}, ValueError, r"volume must be \(C, Z, Y, X\)"),
        ({"grid": GRID[..., :2]}, ValueError, r"grid must be \(D, H, W, 3\)"),
        ({"grid": GRID[None]}, ValueError, "batch axis to both"),
        ({"volume": VOLUME[None], "grid": torch.stack([GRID] * 2)}, ValueError, "batch of 1"),
        ({"volume": VOLUME[:, :0]}, ValueError, "no voxels"),
        ({"offset": (1, 2)}, ValueError, "offset must be one number, three"),
        ({"inv_scale": torch.ones(1, 3)}, ValueError, "inv_scale must be one number"),
        ({"offset": "centre"}, TypeError, "offset must be numbers"),
        ({"mode": "cubic"}, ValueError, "'linear' or 'nearest'"),
        ({"grid": GRID.to("meta")}, ValueError, "volume is on cpu, grid is on meta"),
        ({"offset": torch.ones(3, device="meta")}, ValueError, "offset is on meta"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        grid_sample_3d(**{"volume": VOLUME, "grid": GRID} | arguments)


def test_the_raw_ops_check_what_the_kernels_rely_on():
    volume, grid = VOLUME[None], GRID[None]
    with pytest.raises(ValueError, match="frame must be"):
        torch.ops.segloader.grid_sample_3d(volume, grid, torch.ones(1, 5), False)
    with pytest.raises(ValueError, match="upstream must be"):
        torch.ops.segloader.grid_sample_3d_backward(volume, volume, grid, None, False, True, True)


def test_torch_accepts_the_registration(device):
    volume = random_volume((2, 2, 3, 4, 5)).to(device).requires_grad_()
    grid = random_index((2, 2, 3, 4), volume).to(device).requires_grad_()
    arguments = (volume, grid, torch.ones(2, 6, device=device), False)
    assert set(torch.library.opcheck(torch_op.forward_op, arguments).values()) == {"SUCCESS"}


def test_it_compiles_into_one_graph():
    volume = random_volume((2, 3, 4, 5))
    grid = random_index((2, 3, 4), volume)
    compiled = torch.compile(grid_sample_3d, fullgraph=True, backend="eager")
    assert torch.equal(compiled(volume, grid, (1, 0, 0)), grid_sample_3d(volume, grid, (1, 0, 0)))


def test_a_second_derivative_is_refused():
    grid = GRID.clone().requires_grad_()
    (first,) = torch.autograd.grad(grid_sample_3d(VOLUME, grid).sum(), grid, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        first.sum().backward()


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16])
def test_the_volume_is_never_converted(device, dtype):
    """A copy of this volume, in any dtype, would take a petabyte."""
    volume = torch.full((1, 1, 1, 1), 3, dtype=dtype, device=device).expand(1, *[10**5] * 3)
    grid = torch.full((2, 2, 2, 3), 5e4, device=device, requires_grad=True)
    result = grid_sample_3d(volume, grid)
    result.sum().backward()
    assert result.eq(3).all() and grid.grad.eq(0).all()


def test_the_number_of_threads_changes_no_bit(monkeypatch):
    volume = random_volume((2, 5, 6, 7))
    grid = random_index((11, 13, 17), volume).requires_grad_()
    monkeypatch.setattr("segloader.ops.sampling.cpu.POINTS_PER_THREAD", 100)
    found = []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        result = grid_sample_3d(volume, grid)
        found.append((result, *torch.autograd.grad(result.sum(), grid)))
    assert all(map(torch.equal, *found))
