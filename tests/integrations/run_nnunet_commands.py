"""Runs the nnU-Net commands on standard input in this one process, for two steps on the CPU."""

import multiprocessing
import shlex
import sys
from importlib.metadata import entry_points
from unittest.mock import MagicMock

if __name__ == "__main__":
    # nnU-Net would spawn a dozen workers, each of which spends seconds on importing torch.
    if sys.platform == "linux":
        context = multiprocessing.get_context("fork")
        multiprocessing.get_context = lambda method=None: context
    # To find a trainer nnU-Net imports all of its own, and one of those imports torchvision.
    # PyPI's build of that does not load beside a CPU build of torch.
    sys.modules["dynamic_network_architectures.architectures.primus"] = MagicMock()

    from nnunetv2.training.logging.nnunet_logger import MetaLogger
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

    def run_briefly(trainer, run=nnUNetTrainer.run_training):
        trainer.num_epochs = trainer.num_val_iterations_per_epoch = 1
        trainer.num_iterations_per_epoch = 2
        run(trainer)

    nnUNetTrainer.run_training = run_briefly
    MetaLogger.plot_progress_png = lambda logger, folder: None
    for line in sys.stdin.read().splitlines():
        name, *_ = sys.argv = shlex.split(line)
        sys.argv += ["-device", "cpu"] if name in ("nnUNetv2_train", "nnUNetv2_predict") else []
        entry_points(group="console_scripts")[name].load()()
    assert "tensorflow" not in sys.modules
