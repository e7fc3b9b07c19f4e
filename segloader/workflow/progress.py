"""A fold's progress bar."""

import sys

from tqdm import tqdm

from segloader.workflow.training_folder import State


def progress_bar(title: str, share: float) -> tqdm:
    return tqdm(
        desc=title,
        total=1,
        initial=share,
        bar_format="{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}",
        mininterval=0.5 if sys.stderr.isatty() else 30,  # a log file needs few lines
        miniters=0,
    )


def show(bar: tqdm, share: float, state: State) -> None:
    loss = f", loss {state.rows[-1]['loss']:.3f}" if state.rows else ""
    dice = f", best Dice {state.best_dice:.3f}" if state.best_dice is not None else ""
    bar.set_postfix_str(f"step {state.step:,}{loss}{dice}", refresh=False)
    bar.update(share - bar.n)
