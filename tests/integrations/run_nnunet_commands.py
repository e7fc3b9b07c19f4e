"""Runs the nnU-Net commands on standard input in this one process, for two steps on the CPU."""

import multiprocessing
import shlex
import sys
from importlib.metadata import entry_points
from unittest.mock import MagicMock

OPTIONS = {
    "nnUNetv2_plan_and_preprocess": "-npfp 1 -np 1",
    "nnUNetv2_train": "-device cpu",
    "nnUNetv2_predict": "-device cpu -npp 1 -nps 1 --disable_tta",
}

if __name__ == "__main__":
    # nnU-Net would spawn a dozen workers, each of which spends seconds on importing torch.
    if sys.platform == "linux":
        context = multiprocessing.get_context("fork")
        multiprocessing.get_context = lambda method=None: context
    # To find a trainer nnU-Net imports all of its own, and one of those imports torchvision.
    # PyPI's build of that does not load beside a CPU build of torch.
    sys.modules["dynamic_network_architectures.architectures.primus"] = MagicMock()

    import torch
    from nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor import (
        DatasetFingerprintExtractor,
    )
    from nnunetv2.training.logging.nnunet_logger import MetaLogger
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

    def run_briefly(trainer, run=nnUNetTrainer.run_training):
        trainer.num_epochs = trainer.num_val_iterations_per_epoch = 1
        trainer.num_iterations_per_epoch = 2
        run(trainer)

    def sample_few(extractor, *arguments, run=DatasetFingerprintExtractor.run, **options):
        extractor.num_foreground_voxels_for_intensitystats = 10_000  # in place of 100 million
        return run(extractor, *arguments, **options)

    nnUNetTrainer.run_training, DatasetFingerprintExtractor.run = run_briefly, sample_few
    torch.set_num_threads = torch.set_num_interop_threads = lambda count: None  # it asks for all
    MetaLogger.plot_progress_png = lambda logger, folder: None
    commands = entry_points(group="console_scripts")
    for line in sys.stdin.read().splitlines():
        name, *_ = sys.argv = shlex.split(line)
        sys.argv += OPTIONS[name].split()
        commands[name].load()()
    assert "tensorflow" not in sys.modules
