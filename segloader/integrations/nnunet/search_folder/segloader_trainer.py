from segloader.integrations.nnunet.trainer import nnUNetTrainerSegloader

__all__ = ["nnUNetTrainerSegloader"]
