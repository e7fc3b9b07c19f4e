"""`segloader.training` and `batches` under Keras's other backends."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.training import backend_run


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_fit_resumes_and_measures_as_on_tensorflow(backend, tmp_path):
    if find_spec(backend) is None:
        pytest.skip(f"{backend} is not installed")
    done = subprocess.run(
        [sys.executable, backend_run.__file__, tmp_path],
        env={**os.environ, "JAX_PLATFORMS": "cpu", "KERAS_BACKEND": backend},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    found = json.loads(done.stdout.splitlines()[-1])
    assert found == pytest.approx(backend_run.measures(), rel=1e-5)
