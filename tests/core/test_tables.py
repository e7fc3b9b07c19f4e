import csv

import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st

from segloader._core.tables import escaped, unescaped, write_csv


@settings(derandomize=True, max_examples=300)
@given(st.text("'=+-@ \t\r07e.marMAR1", max_size=6))
def test_escaping_is_undone_exactly_and_leaves_no_formula(text):
    assert unescaped(escaped(text)) == text
    assert not escaped(text).lstrip().startswith(tuple("=+-@"))


def test_cells_index_and_header_are_escaped_and_numbers_are_not(tmp_path):
    index = pd.MultiIndex.from_tuples([("=1+1", "007"), ("Łódź", "a\rb")], names=["class", "id"])
    table = pd.DataFrame({"@x": [-1.5, None], "note": ["+a", None]}, index)
    write_csv(table, tmp_path / "t.csv")
    with open(tmp_path / "t.csv", encoding="utf-8-sig", newline="") as file:
        assert list(csv.reader(file)) == [
            ["class", "id", "'@x", "note"],
            ["'=1+1", "007", "-1.5", "'+a"],
            ["Łódź", "a\rb", "", ""],
        ]
    assert table["note"].iloc[0] == "+a"
