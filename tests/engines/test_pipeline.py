"""Our shortened compiler gives what numba's own does."""

import gc

import numba
import numpy as np
import pytest

from segloader._kernels import pipeline
from segloader._kernels.compiling import address, inlined

PAIRS = [
    (np.nan, 1.5),
    (1.5, np.nan),
    (-0.0, 0.0),
    (np.float32(-2.7), 3),
    (np.uint8(200), np.int16(-1)),
    (np.uint64(2**63), np.uint64(1)),
    (True, False),
]


def built_ins(a, b):
    return min(a, b), max(a, b), min(a, 2), max(a, b, 1), int(a if a == a else b)


def ours(function):
    return numba.njit(function, pipeline_class=pipeline.KernelCompiler)


def test_min_max_and_int_have_numbas_values_and_types(monkeypatch):
    monkeypatch.setattr(pipeline, "Compiler", None)  # no falling back
    short, plain = ours(built_ins), numba.njit(built_ins)
    for pair in PAIRS:
        assert repr(short(*pair)) == repr(plain(*pair))
    assert short.nopython_signatures == plain.nopython_signatures and gc.isenabled()


def test_a_helper_is_compiled_for_a_constant_only_if_it_needs_one(monkeypatch):
    monkeypatch.setattr(pipeline, "Compiler", None)
    twice, pick = inlined(lambda x: 2 * x), inlined(lambda pair, n: pair[n])
    assert ours(lambda x: twice(1) + twice(2) + pick((x, 0.5), 0) + pick((x, 0.5), 1))(3) == 9.5
    assert len(twice.signatures) == 1 and len(pick.signatures) == 2


def test_a_numba_with_other_private_names_compiles_in_its_own_way(monkeypatch):
    monkeypatch.setattr(pipeline, "_remembering", lambda typing: typing.renamed)
    twice = inlined(lambda x: 2 * x)
    assert ours(lambda x: twice(x))(2) == 4


def test_address_is_that_of_the_first_element():
    whole = np.arange(24, dtype=np.int16).reshape(4, 6)
    for array in (whole, whole[1:, ::-2], whole.view(np.recarray), np.frombuffer(b"ab", np.uint8)):
        assert address(array) == array.ctypes.data
    with pytest.raises(TypeError):
        address([1, 2])
