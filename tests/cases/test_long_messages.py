import pickle

import pytest

from segloader import DataError, DataWarning
from segloader._core.checks import warn_of_cases
from segloader.cache.store import Store
from segloader.io import Case


def test_many_bad_cases_give_a_short_error_that_keeps_them_all(tmp_path):
    names = [f"case {'abcdefghij'[n % 10]} no {n}" for n in range(300)]
    cases = [Case(name, tmp_path / name / "ct.nii") for name in names]
    for case, content in ((cases[200], b""), (cases[250], b""), (cases[299], b"<html>")):
        case.images[0].parent.mkdir()
        case.images[0].write_bytes(content)
    with pytest.raises(DataError) as raised:
        Store(cases, cache=False, require_labels=False)
    title, *lines, rest = str(raised.value).splitlines()
    assert title == "300 of 300 cases cannot be used"
    assert [line.split("  ")[1] for line in lines] == [*names[:50], names[200], names[299]]
    assert "and 248 more" in rest
    copy = pickle.loads(pickle.dumps(raised.value))
    assert str(copy) == str(raised.value) and [name for name, _ in copy.findings] == names
    assert "is empty" in copy.findings[250][1]
    assert DataError("one file").findings == ()


def test_a_warning_is_as_short():
    findings = [(f"c{n}", f"/data/c{n}.nii is {n}% empty.") for n in range(10_000)]
    with pytest.warns(DataWarning) as heard:
        warn_of_cases(findings, 20_000)
    assert len(str(heard[0].message).splitlines()) == 52
    assert heard[0].message.findings == tuple(findings)
