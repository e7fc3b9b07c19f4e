"""Write the phantoms and CSV lists of this folder: `python test_data/make_phantoms.py [FOLDER]`."""

import sys
from pathlib import Path

from segloader.cli.demo import write_phantoms

if __name__ == "__main__":
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent
    write_phantoms(folder, train=8, validation=2, test=2)
