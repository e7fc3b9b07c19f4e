"""Check `segloader train` in real processes, on the phantoms in test_data/.

    python tests/system/check_training.py [tensorflow] [jax] [torch] [devices]

On each backend, a run that is killed with SIGKILL must go on to the weights of an unbroken one.
`devices` trains the large U-Net in mixed precision on two CPU devices that stand for GPUs, under
TensorFlow and JAX.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

CASES = Path(__file__).parents[2] / "test_data/train.csv"
TRAIN = ["train", CASES, "--shape", "8", "16", "16"]
AS_GPUS = """
import sys
import keras
from segloader.cli import main
from segloader.workflow.hardware import Hardware

if keras.backend.backend() == "tensorflow":
    import tensorflow as tf

    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
Hardware.found = lambda: Hardware(("cpu:0", "cpu:1"))
sys.exit(main())
"""


def start(backend, arguments, **variables):
    return subprocess.Popen(
        [sys.executable, *arguments],
        env={**os.environ, "KERAS_BACKEND": backend, **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process):
    said = process.communicate()[0]
    if process.returncode:
        sys.exit(said[-4000:])
    return said


def weights(model):
    with np.load(f"{model}_training/fold_0.npz") as saved:
        return np.concatenate([saved[name].ravel() for name in saved if name.startswith("array")])


def check_resuming(backend, folder):
    whole, broken = folder / f"{backend}_whole", folder / f"{backend}_broken"
    command = ["-m", "segloader", *TRAIN, "--steps", "100", "-o"]
    finish(start(backend, [*command, whole]))
    process = start(backend, [*command, broken])
    while process.poll() is None and not Path(f"{broken}_training/fold_0.npz").exists():
        time.sleep(0.02)
    process.kill()
    process.communicate()
    resumed = "goes on from step" in finish(start(backend, [*command, broken]))
    same = np.array_equal(weights(whole), weights(broken))
    print(f"{backend}: resumed {resumed}, the same weights {same}", flush=True)
    return resumed and same


def check_devices(backend, folder):
    model = folder / f"{backend}_devices"
    flags = ["train", CASES, "--shape", "16", "16", "--steps", "40", "--batch-size", "2"]
    two = "--xla_force_host_platform_device_count=2"
    said = finish(start(backend, ["-c", AS_GPUS, *flags, "-o", model], XLA_FLAGS=two))
    curves = np.genfromtxt(f"{model}_training/curves.csv", delimiter=",", names=True)
    first, last = curves["loss"][[0, -1]]
    print(f"{backend} on two devices: the loss went from {first:.3f} to {last:.3f}", flush=True)
    return "2 GPUs in mixed precision" in said and last < first


def main():
    passed = []
    with tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[1:] or ["tensorflow", "jax", "torch", "devices"]:
            if name == "devices":
                passed += [check_devices(one, Path(folder)) for one in ("tensorflow", "jax")]
            else:
                passed.append(check_resuming(name, Path(folder)))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
