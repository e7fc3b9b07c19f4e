"""The manual's page for JAX, on that backend. profiling/check_backends.py goes further."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.skipif(find_spec("jax") is None, reason="JAX is not installed")
def test_keras_trains_and_predicts_on_jax_without_tensorflow(tmp_path):
    shutil.copytree(ROOT / "test_data", tmp_path, dirs_exist_ok=True)
    page = (ROOT / "docs" / "jax.md").read_text("utf-8")
    lines = [
        "import sys; sys.modules['tensorflow'] = None",
        page.partition("```python")[2].partition("```")[0],
        "assert keras.backend.backend() == 'jax' and len(scores)",
        "assert batches.state_dict()['patch'] == 2 * int(model.optimizer.iterations.value) == 40",
    ]
    done = subprocess.run(
        [sys.executable, "-c", "\n".join(lines)],
        cwd=tmp_path,
        env={**os.environ, "JAX_PLATFORMS": "cpu", "KERAS_BACKEND": "jax"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
