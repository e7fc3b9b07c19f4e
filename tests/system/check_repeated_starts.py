"""Run a short `segloader train` many times, each with nothing compiled and an empty cache.

    python tests/system/check_repeated_starts.py [--runs 30]

Run it beside a busy core: races between our threads, numba's compiler and tf.data show only then.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

LIST = Path(__file__).parents[2] / "test_data" / "train.csv"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=30)
    command = [sys.executable, "-m", "segloader", "train", LIST, "-o", "m", "--steps", "10"]
    for number in range(1, parser.parse_args().runs + 1):
        with tempfile.TemporaryDirectory() as folder:
            empty = {"NUMBA_CACHE_DIR": f"{folder}/code", "SEGLOADER_CACHE": f"{folder}/cache"}
            done = subprocess.run(
                command, cwd=folder, env=os.environ | empty, capture_output=True, text=True
            )
        if done.returncode:
            sys.exit(f"run {number} ended with {done.returncode}:\n{done.stderr[-3000:]}")
        print(f"run {number} succeeded", flush=True)


if __name__ == "__main__":
    main()
