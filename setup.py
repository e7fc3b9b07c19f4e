"""Compiles the usual kernels into the wheel. All other settings are in pyproject.toml."""

import os
import subprocess
import sys

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithKernels(build_py):
    def run(self):
        super().run()
        if self.editable_mode or os.environ.get("SEGLOADER_PRECOMPILE") == "0":
            return
        command = [sys.executable, "-B", "-m", "segloader.cli._precompile"]
        if subprocess.run(command, cwd=self.build_lib).returncode:
            self.warn("the kernels were not compiled, so that happens when they are first used")


setup(cmdclass={"build_py": BuildWithKernels})
