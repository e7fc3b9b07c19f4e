"""Compile the Triton kernels without a GPU, after importing the modules on the command line.

Each of Triton, TensorFlow and numba brings its own LLVM, so each that is named compiles something.
The kernels are specialised by Triton's own rules, on the arguments of real launches.
"""

import importlib
import sys

for name in sys.argv[1:]:
    importlib.import_module(name)

import torch  # noqa: E402
import triton  # noqa: E402
from triton.backends.compiler import GPUTarget  # noqa: E402

from segloader.ops.sampling import cuda  # noqa: E402


class DriverWithoutGpu:
    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability  # Triton keeps its kernels by device

    def get_current_stream(self, device):
        return 0


class CompileOnly:
    def __init__(self, kernels):
        self.kernels = kernels

    def __getattr__(self, name):
        def compile_it(*arguments, **constants):
            built = getattr(self.kernels, name).warmup(*arguments, grid=(1,), **constants)
            assert built.asm["cubin"].startswith(b"\x7fELF")
            target = built.asm["ptx"].split(".target")[1].split()[0].rstrip("a,")
            print(name, target, constants["INDEX"])

        return {(1,): compile_it}


def use_the_other_compilers():
    if "numba" in sys.argv:
        assert sys.modules["numba"].njit(lambda x: x + 1)(1) == 2
    if "tensorflow" in sys.argv:
        tf = sys.modules["tensorflow"]
        assert tf.function(lambda x: x * x + 1, jit_compile=True, autograph=False)(tf.ones([])) == 2


def launch(dtype, shape, points, frame, nearest):
    volume = torch.empty(shape, dtype=dtype, device="meta")
    grid = torch.empty(1, 1, 1, points, 3, device="meta")
    frame = grid.new_empty(1, 6) if frame else None
    values = grid.new_empty(1, shape[1], 1, 1, points)
    cuda.forward(volume, grid, frame, nearest, values)
    if not nearest:
        cuda.grid_gradient(values, volume, grid, frame, grid)
    if dtype.is_floating_point:
        cuda.volume_gradient(values, grid, frame, nearest, grid.new_empty(shape))


LAUNCHES = [
    (torch.float32, (1, 2, 5, 6, 7), 100, True, False),
    (torch.uint8, (1, 1, 2048, 2048, 2048), 256, False, False),
    (torch.float16, (1, 1, 1, 1, 1), 1, False, True),  # Triton makes a 1 a constant
    (torch.int16, (1, 1, 1, 1, 1), 1, True, False),
    (torch.uint16, (1, 2, 1, 1, 2**32), 100, True, True),
]

cuda.kernels = CompileOnly(cuda.kernels)
use_the_other_compilers()
# Each way to specialise is tried once, and both widths of index on both targets.
for capability, launches in ((80, LAUNCHES), (90, LAUNCHES[:2])):
    triton.runtime.driver.set_active(DriverWithoutGpu(capability))
    for arguments in launches[:1] if sys.argv[1:2] == ["triton"] else launches:
        launch(*arguments)
use_the_other_compilers()
