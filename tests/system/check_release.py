"""Run the examples of a release's manual, unchanged, on this checkout.

    python tests/system/check_release.py 463d712 [PAGE ...]

A page that fails must have its upgrade step in the changelog.
"""

import argparse
import os
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]


def git(*arguments):
    return subprocess.check_output(["git", *arguments], cwd=ROOT, encoding="utf-8")


def run(code, folder):
    os.chdir(shutil.copytree(ROOT / "test_data", folder))
    Path("page.py").write_text(code, "utf-8")
    try:
        runpy.run_path("page.py")
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    finally:
        os.chdir(ROOT)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("commit")
    parser.add_argument("pages", nargs="*", help="such as docs/lists.md; by default all")
    args = parser.parse_args()
    listed = git("ls-tree", "--name-only", args.commit, "README.md", "docs/").split()
    failures = {}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(MPLBACKEND="Agg", SEGLOADER_CACHE=os.path.join(scratch, "entries"))
        for page in args.pages or [name for name in listed if name.endswith(".md")]:
            text = git("show", f"{args.commit}:{page}")
            blocks = re.findall(r"(<!-- not run -->\s*)?```python\n(.*?)```", text, re.S)
            if code := "\n".join(code for skipped, code in blocks if not skipped):
                failures[page] = run(code, Path(scratch, Path(page).stem))
    for page, failure in failures.items():
        print(f"{page}: {failure or 'ran'}")
    return any(failures.values())


if __name__ == "__main__":
    sys.exit(main())
