# mypy: disable-error-code="no-untyped-def"
"""The sampler's CUDA kernels. Triton reads annotations, so only the constants have them.

A program handles BLOCK points of one batch item, for all channels. Offsets within a channel have
the type INDEX: int32, or int64 for a large volume. All other offsets are int64. The volume may have
any strides; the other tensors are contiguous. A pointer that is None compiles its part away.
"""

import triton
import triton.language as tl

# Triton would compile anew for each pattern of these that 16 divides, which cannot help a gather.
LAYOUT = ("nz", "ny", "nx", "sn", "sc", "sz", "sy")


@triton.jit
def _split(
    xyz, frame, item, live, size, AXIS: tl.constexpr, NEAREST: tl.constexpr, INDEX: tl.constexpr
):
    """The voxel at or below a coordinate, the fraction past it, and whether it and the next exist.

    With NEAREST it is the nearest voxel instead. NaN and far go to voxel -2.
    """
    index = tl.load(xyz + AXIS, mask=live, other=0.0)
    if frame is not None:
        index = (index - tl.load(frame + item * 6 + AXIS)) * tl.load(frame + item * 6 + 3 + AXIS)
    index = tl.where(live & (index >= -1.0) & (index <= size), index, -2.0)
    below = tl.floor(index)
    voxel, fraction = below.to(INDEX), index - below
    if NEAREST:
        voxel += (fraction >= 0.5).to(INDEX)
    return voxel, fraction, (voxel >= 0) & (voxel < size), (voxel >= -1) & (voxel + 1 < size)


@triton.jit
def _locate(
    grid, frame, count, nz, ny, nx, sz, sy, sx,
    NEAREST: tl.constexpr, INDEX: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """This program's item and points, which exist, their first corners, fractions and sides."""
    blocks = (count - 1) // BLOCK + 1
    program = tl.program_id(0).to(tl.int64)
    item, point = program // blocks, program % blocks * BLOCK + tl.arange(0, BLOCK)
    live, xyz = point < count, grid + (item * count + point) * 3
    x, fx, x0, x1 = _split(xyz, frame, item, live, nx, 0, NEAREST, INDEX)
    y, fy, y0, y1 = _split(xyz, frame, item, live, ny, 1, NEAREST, INDEX)
    z, fz, z0, z1 = _split(xyz, frame, item, live, nz, 2, NEAREST, INDEX)
    return item, point, live, z * sz + y * sy + x * sx, fx, fy, fz, x0, x1, y0, y1, z0, z1


@triton.jit
def _mix(low, high, fraction):
    return low * (1.0 - fraction) + high * fraction


@triton.jit
def _pair(at, step, row, left, right):
    """Two neighbours along x, as float32; 0 where there is no voxel."""
    low = tl.load(at, mask=row & left, other=0).to(tl.float32)
    high = tl.load(at + step, mask=row & right, other=0).to(tl.float32)
    return low, high


@triton.jit
def _add_pair(at, step, row, left, right, value, fraction):
    tl.atomic_add(at, value * (1.0 - fraction), mask=row & left, sem="relaxed")
    tl.atomic_add(at + step, value * fraction, mask=row & right, sem="relaxed")


@triton.jit(do_not_specialize=LAYOUT)
def forward(
    volume, grid, frame, out,
    count, channels, nz, ny, nx, sn, sc, sz, sy, sx,
    NEAREST: tl.constexpr, INDEX: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    item, point, live, first, fx, fy, fz, x0, x1, y0, y1, z0, z1 = _locate(
        grid, frame, count, nz, ny, nx, sz, sy, sx, NEAREST, INDEX, BLOCK
    )
    at = volume + item * sn + first
    to = out + item * channels * count + point
    for _ in range(channels):
        if NEAREST:
            value = tl.load(at, mask=z0 & y0 & x0, other=0).to(tl.float32)
        else:
            v000, v001 = _pair(at, sx, z0 & y0, x0, x1)
            v010, v011 = _pair(at + sy, sx, z0 & y1, x0, x1)
            v100, v101 = _pair(at + sz, sx, z1 & y0, x0, x1)
            v110, v111 = _pair(at + sz + sy, sx, z1 & y1, x0, x1)
            near = _mix(_mix(v000, v001, fx), _mix(v010, v011, fx), fy)
            far = _mix(_mix(v100, v101, fx), _mix(v110, v111, fx), fy)
            value = _mix(near, far, fz)
        tl.store(to, value, mask=live)
        at += sc
        to += count


@triton.jit(do_not_specialize=LAYOUT)
def grid_gradient(
    volume, grid, frame, upstream, out,
    count, channels, nz, ny, nx, sn, sc, sz, sy, sx,
    INDEX: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    item, point, live, first, fx, fy, fz, x0, x1, y0, y1, z0, z1 = _locate(
        grid, frame, count, nz, ny, nx, sz, sy, sx, False, INDEX, BLOCK
    )
    touches = (x0 | x1) & (y0 | y1) & (z0 | z1)
    at = volume + item * sn + first
    source = upstream + item * channels * count + point
    gx = tl.full([BLOCK], 0.0, tl.float32)
    gy = tl.full([BLOCK], 0.0, tl.float32)
    gz = tl.full([BLOCK], 0.0, tl.float32)
    for _ in range(channels):
        weight = tl.load(source, mask=touches, other=0.0)
        v000, v001 = _pair(at, sx, z0 & y0, x0, x1)
        v010, v011 = _pair(at + sy, sx, z0 & y1, x0, x1)
        v100, v101 = _pair(at + sz, sx, z1 & y0, x0, x1)
        v110, v111 = _pair(at + sz + sy, sx, z1 & y1, x0, x1)
        v00, v01 = _mix(v000, v001, fx), _mix(v010, v011, fx)
        v10, v11 = _mix(v100, v101, fx), _mix(v110, v111, fx)
        near, far = _mix(v001 - v000, v011 - v010, fy), _mix(v101 - v100, v111 - v110, fy)
        gx += weight * _mix(near, far, fz)
        gy += weight * _mix(v01 - v00, v11 - v10, fz)
        gz += weight * (_mix(v10, v11, fy) - _mix(v00, v01, fy))
        at += sc
        source += count
    if frame is not None:
        gx = tl.where(touches, gx * tl.load(frame + item * 6 + 3), 0.0)
        gy = tl.where(touches, gy * tl.load(frame + item * 6 + 4), 0.0)
        gz = tl.where(touches, gz * tl.load(frame + item * 6 + 5), 0.0)
    to = out + (item * count + point) * 3
    tl.store(to, gx, mask=live)
    tl.store(to + 1, gy, mask=live)
    tl.store(to + 2, gz, mask=live)


@triton.jit(do_not_specialize=LAYOUT)
def volume_gradient(
    grid, frame, upstream, out,
    count, channels, nz, ny, nx, sn, sc, sz, sy, sx,
    NEAREST: tl.constexpr, INDEX: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    item, point, live, first, fx, fy, fz, x0, x1, y0, y1, z0, z1 = _locate(
        grid, frame, count, nz, ny, nx, sz, sy, sx, NEAREST, INDEX, BLOCK
    )
    at = out + item * sn + first
    source = upstream + item * channels * count + point
    for _ in range(channels):
        weight = tl.load(source, mask=live, other=0.0)
        if NEAREST:
            tl.atomic_add(at, weight, mask=z0 & y0 & x0, sem="relaxed")
        else:
            near, far = weight * (1.0 - fz), weight * fz
            _add_pair(at, sx, z0 & y0, x0, x1, near * (1.0 - fy), fx)
            _add_pair(at + sy, sx, z0 & y1, x0, x1, near * fy, fx)
            _add_pair(at + sz, sx, z1 & y0, x0, x1, far * (1.0 - fy), fx)
            _add_pair(at + sz + sy, sx, z1 & y1, x0, x1, far * fy, fx)
        at += sc
        source += count
