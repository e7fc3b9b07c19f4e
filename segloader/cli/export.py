"""Write a model's folder with its networks as ONNX, to predict without TensorFlow."""

import argparse
import os

from segloader._core.files import downloading, user_path
from segloader.cli._arguments import named_function
from segloader.decoding.preprocess import name_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=user_path, metavar="MODEL", help="the model's folder")
    add("-o", "--output", type=user_path, required=True, metavar="FOLDER", help="the new folder")
    layer = "a layer that the model needs, as file.py:name; repeatable"
    add("--custom-object", action="append", type=named_function, metavar="LAYER", help=layer)


@downloading()
def run(args: argparse.Namespace) -> int:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    from segloader.workflow import model_folder

    description, loaders = model_folder.read(args.model)
    own = {name_of(one): one for one in args.custom_object or ()}
    model_folder.export(args.output, description, [load(own) for load in loaders])
    print(f"The model is in {args.output}, with a README.md on its use without segloader.")
    return 0
