"""The folder in which nnU-Net looks for the trainer.

nnU-Net imports each module here under its bare name, and unloads it afterwards. So the code itself
lies outside.
"""
