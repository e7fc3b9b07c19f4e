"""Prints the folder to set nnUNet_extTrainer to."""

from pathlib import Path

if __name__ == "__main__":
    print(Path(__file__).resolve().with_name("search_folder"))
