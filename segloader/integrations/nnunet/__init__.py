"""A trainer for nnU-Net. `python -m segloader.integrations.nnunet` says where it lies."""
