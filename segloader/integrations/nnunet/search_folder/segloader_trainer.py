"""Where nnU-Net finds the trainer.

nnU-Net imports each module of this folder under its bare name, and unloads it afterwards. So the
code itself lies outside.
"""

from segloader.integrations.nnunet.trainer import nnUNetTrainerSegloader

__all__ = ["nnUNetTrainerSegloader"]
