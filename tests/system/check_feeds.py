"""Check the feeds in real jobs: killed, resumed, and spread over two processes on this machine.

    python tests/system/check_feeds.py [CHECK ...]

Each check starts several interpreters, so all of them take a few minutes. Linux and macOS only.
"""

import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import psutil

import segloader as sl
from segloader import augment

PHANTOMS = Path(__file__).parents[2] / "test_data" / "train.csv"


def make_loader(kind=sl.TrainLoader):
    steps = augment.Augmentation(
        image=[augment.Rotate(30), augment.Flip()],
        array=[lambda image, label, rng: (image + rng.normal(size=image.shape), label)],
    )
    options = {"augment": steps} if kind is sl.TrainLoader else {}
    return kind(PHANTOMS, sl.PatchSpec((32, 32), 3, labels="sparse"), **options)


def stream(count):
    """The first images, made one by one."""
    loader = make_loader()
    return np.stack([loader[number][0] for number in range(count)])


def start(job, *arguments, launcher=(), **environment):
    command = [sys.executable, *launcher, __file__, "--job", job, *map(str, arguments)]
    options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    return subprocess.Popen(command, env={**os.environ, **environment}, **options)


def finish(*jobs):
    for job in jobs:
        output, _ = job.communicate()
        assert job.returncode == 0, output


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def check_same(folder):
    """tf.data, NumPy and torch give the same patches for 0, 1 and 3 processes."""
    loader = make_loader()
    images, labels = map(np.stack, zip(*(loader[n] for n in range(128)), strict=True))
    for processes in (0, 1, 3):
        for name in ("tf.data", "numpy", "torch"):
            if name == "tf.data":
                feed = loader.dataset(4, processes=processes, start_step=0)
            else:
                feed = loader.batches(4, framework=name, processes=processes, start_step=0)
            x, y = map(np.concatenate, zip(*feed, *feed, strict=True))  # two passes
            x = np.moveaxis(x, 1, -1) if name == "torch" else x
            assert x.tobytes() == images.tobytes() and np.array_equal(y, labels), (name, processes)


def job_torch(file, processes, pause):
    """Three epochs with a checkpoint after each step. It waits for good after step `pause`."""
    import torch

    torch.manual_seed(0)
    model, step = torch.nn.Conv2d(2, 3, 3, padding=1), 0
    batches = make_loader().batches(4, framework="torch", processes=int(processes))
    parts = {"model": model, "adam": torch.optim.Adam(model.parameters()), "batches": batches}
    if os.path.exists(file):
        saved = torch.load(file)
        step = saved["step"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])
    for _ in range(step // len(batches), 3):
        for images, labels in batches:
            parts["adam"].zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            parts["adam"].step()
            step += 1
            torch.save({"step": step, **{n: p.state_dict() for n, p in parts.items()}}, file)
            if step == int(pause):
                print("paused", flush=True)
                time.sleep(600)


def check_killed(folder):
    """A run that meets kill -9 and then Ctrl-C leaves nothing, and resumes to the same weights."""
    import torch

    shared = set(Path("/dev/shm").glob("*"))
    for pause, end, number in ((7, os.kill, signal.SIGKILL), (21, os.killpg, signal.SIGINT)):
        job = start("torch", folder / "broken.pt", 2, pause)
        assert job.stdout.readline() == "paused\n"
        children = psutil.Process(job.pid).children(recursive=True)
        end(job.pid, number)
        job.wait()
        _, alive = psutil.wait_procs(children, timeout=20)
        assert len(children) >= 2 and all(one.status() == psutil.STATUS_ZOMBIE for one in alive)
        assert set(Path("/dev/shm").glob("*")) <= shared
    finish(start("torch", folder / "broken.pt", 1, 0))
    job_torch(folder / "whole.pt", 0, 0)
    broken, whole = (torch.load(folder / name) for name in ("broken.pt", "whole.pt"))
    assert broken["step"] == whole["step"] == 48
    assert all(torch.equal(broken["model"][name], each) for name, each in whole["model"].items())


def job_torchrun(folder):
    import torch

    batches = make_loader().batches(2, framework="torch", processes=1)  # before the group is there
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Conv2d(2, 3, 1))
    seen = []
    for _ in range(2):
        for images, labels in batches:
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            seen.append(images.movedim(1, -1))
    np.save(f"{folder}/{torch.distributed.get_rank()}.npy", np.stack(seen))
    torch.distributed.destroy_process_group()


def together(folder):
    turns = np.stack([np.load(folder / f"{rank}.npy") for rank in (0, 1)], axis=1)
    return turns.reshape(-1, *turns.shape[3:])


def check_torchrun(folder):
    """Two ranks under torchrun together see the unsharded stream."""
    where = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", *where]
    finish(start("torchrun", folder, launcher=launcher))
    assert np.array_equal(together(folder), stream(128))


def job_jax(folder, port, rank):
    import jax

    jax.distributed.initialize(f"127.0.0.1:{port}", 2, int(rank))
    import keras

    from segloader.training import Dice, DiceCrossEntropy, ResumeStream

    keras.utils.set_random_seed(0)
    keras.distribution.set_distribution(keras.distribution.DataParallel())
    train, validation = make_loader(), make_loader(sl.ValidationLoader).batches(2)
    batches, seen = train.batches(2), []
    model = keras.Sequential([keras.Input(train.image_shape), keras.layers.Dense(3)])
    model.compile("adam", DiceCrossEntropy(from_logits=True), weighted_metrics=[Dice(3)])

    def noted(number, make=batches._batch):
        seen.append((batch := make(number))[0])
        return batch

    batches._batch = noted
    forget = keras.callbacks.LambdaCallback(on_train_begin=lambda logs: seen.clear())
    callbacks = [ResumeStream(batches), forget]
    model.fit(batches, epochs=2, validation_data=validation, callbacks=callbacks, verbose=0)
    np.save(f"{folder}/{rank}.npy", np.stack(seen))
    np.save(f"{folder}/weights_{rank}.npy", model.get_weights()[0])


def check_jax(folder):
    """Two processes under Keras's DataParallel on JAX together see the unsharded stream."""
    port, settings = free_port(), {"KERAS_BACKEND": "jax", "JAX_PLATFORMS": "cpu"}
    finish(*[start("jax", folder, port, rank, **settings) for rank in (0, 1)])
    assert np.array_equal(together(folder), stream(128))
    assert np.array_equal(*(np.load(folder / f"weights_{rank}.npy") for rank in (0, 1)))


def check_lightning(folder):
    """Lightning resumes loaders of unequal length from any checkpoint, in each of its modes."""
    import lightning
    import torch
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.utilities import CombinedLoader

    class Reader(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.seen = torch.nn.Conv2d(2, 3, 1), []

        def training_step(self, batches, index):
            self.seen.append(
                [each and each[0].movedim(1, -1).numpy().tobytes() for each in batches]
            )
            return torch.nn.functional.cross_entropy(self.layer(batches[0][0]), batches[0][1])

        def validation_step(self, batch, index):
            pass

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    class AfterValidation(ModelCheckpoint):
        """Lightning takes one of each class."""

    def fit(place, mode, validates, limits, checkpoint=None):
        callbacks = [
            ModelCheckpoint(place, "{step}", save_top_k=-1, every_n_train_steps=1),
            ModelCheckpoint(place, "{step}-end", save_top_k=-1, save_on_train_epoch_end=True),
            AfterValidation(place, "{step}-val", save_top_k=-1, save_on_train_epoch_end=False),
        ]
        trainer = lightning.Trainer(
            accelerator="cpu",
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            enable_checkpointing=not checkpoint,
            callbacks=[] if checkpoint else callbacks,
            **limits,
        )
        feeds = [train.batches(1, framework="torch", steps=steps) for steps in (5, 2)]
        checks = validation.batches(64, framework="torch") if validates else None
        trainer.fit(model := Reader(), CombinedLoader(feeds, mode), checks, ckpt_path=checkpoint)
        return model.seen

    def are_new(steps):
        given = [(loader, image) for step in steps for loader, image in enumerate(step) if image]
        return len(set(given)) == len(given)

    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    train, validation = make_loader(), make_loader(sl.ValidationLoader)
    for number, settings in enumerate(
        [
            ("max_size_cycle", False, {"max_epochs": 3}),
            ("max_size_cycle", True, {"max_epochs": 3}),
            ("max_size_cycle", False, {"max_steps": 15}),
            ("max_size_cycle", False, {"max_epochs": 3, "limit_train_batches": 3}),
            ("max_size", False, {"max_epochs": 3}),
            ("min_size", False, {"max_epochs": 3}),
        ]
    ):
        whole = fit(place := folder / str(number), *settings)
        assert are_new(whole), settings
        if number == 0:
            assert [long for long, _ in whole] == [image.tobytes() for image in stream(15)]
        for checkpoint in sorted(place.iterdir()):
            step = torch.load(checkpoint)["global_step"]
            resumed = fit(place, *settings, checkpoint)
            if "max_steps" in settings[2] and checkpoint.stem.endswith("end"):
                # Lightning itself ends the next epoch at once, so that its patches are passed over.
                assert are_new(whole[:step] + resumed), (settings, checkpoint.name)
            else:
                assert resumed == whole[step:], (settings, checkpoint.name)


def check_compiled(folder):
    """`predict` gives a compiled module tensors, also if a window's depth equals its channels."""
    import torch

    loader = sl.TestLoader(PHANTOMS.with_name("test.csv"), sl.PatchSpec((2, 32, 32), 3))
    module = torch.nn.Sequential(torch.nn.Conv3d(2, 3, 1), torch.nn.Dropout())
    compiled, options = torch.compile(module, backend="eager"), {"from_logits": True}
    wanted = loader.predict(module, None, framework="torch", **options)
    assert loader.predict(compiled, None, **options).equals(wanted) and module.training


CHECKS = {name[6:]: check for name, check in globals().copy().items() if name.startswith("check_")}

if __name__ == "__main__":
    if sys.argv[1:2] == ["--job"]:
        globals()[f"job_{sys.argv[2]}"](*sys.argv[3:])
    else:
        for name in sys.argv[1:] or CHECKS:
            with tempfile.TemporaryDirectory() as folder:
                CHECKS[name](Path(folder))
            print(f"passed: {CHECKS[name].__doc__}", flush=True)
