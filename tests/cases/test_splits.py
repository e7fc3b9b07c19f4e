"""Every split keeps a patient on one side."""

from collections import Counter

import pytest

from segloader import Case, DataError, DataWarning
from segloader.cases.splits import patients_of
from segloader.cases.splits import split as split_by_class
from segloader.io import k_fold


def split(cases, *options):
    return split_by_class(cases, {case.id: {"liver"} for case in cases}, *options)


def named(*ids, **columns):
    return [
        Case(name, f"{name}.nii", columns={key: values[n] for key, values in columns.items()})
        for n, name in enumerate(ids)
    ]


def visits(form, people="1234"):
    return named(*(form.format(person, visit) for person in people for visit in "ab"))


PAIRS = [n // 2 for n in range(8)]


@pytest.mark.parametrize(
    "cases",
    [
        named(*"abcdefgh", **{"Patient ID": list("xXyYzZwW")}),
        named(*"abcdefgh", MRN=PAIRS, subject=[""] * 8),
        visits("{1}_sub-0{0}_ses-1", ["1", "11", "2", "3"]),
        visits("{1}_patient{0}_frame01"),
        visits("P{}_{}", ["1", "10", "2", "3"]),
        visits("P{}{}"),
        named(*(f"Image_0{n}{eye}" for n in "1234" for eye in "LR")),
        visits("Study21_{}-{}"),
        visits("{}_{}", ["anna", "ben", "cleo", "dev"]),
        [Case(name, f"{n}.nii") for name, n in zip("abcdefgh", PAIRS, strict=True)],
    ],
)
def test_k_fold_and_train_keep_each_pair_of_visits_together(cases):
    pairs = {frozenset(cases[n : n + 2]) for n in range(0, 8, 2)}
    for folds in (k_fold(cases, 4), split(cases, 4, None, 0).folds):
        assert {frozenset(held) for _, held in folds} == pairs
    assert frozenset(split(cases, None, None, 0).folds[0][1]) in pairs
    assert len(k_fold(cases, 8, group="id")) == len(split(cases, 8, "id", 0).folds) == 8


@pytest.mark.parametrize(
    "ids",
    [
        ["BraTS19_001", "BraTS19_002", "BraTS19_003"],
        [f"{kind}_{n}" for kind in ("benign", "malignant", "normal") for n in range(5)],
    ],
)
def test_a_data_set_or_diagnosis_is_no_patient(ids):
    assert len(set(patients_of(named(*ids), None)[0].values())) == len(ids)


@pytest.mark.parametrize(
    ("cases", "cause"),
    [
        (named(*"abc", patient_name=["x", "", "y"]), "case b has nothing for patient_name"),
        (named(*"abc", subject=["x", "y", "N/A"]), "case c has nothing for subject"),
        (visits("P{}_{}", "12"), "P1 and P2, which may or may not be patients"),
    ],
)
def test_a_split_is_refused_where_the_patients_cannot_be_told(cases, cause):
    for call in (lambda: k_fold(cases, 2), lambda: split(cases, None, None, 0)):
        with pytest.raises(DataError, match=cause):
            call()


def test_a_group_does_not_cut_a_patient_who_moved_between_sites():
    cases = named(*"abcdef", site=list("xxyyzz"), patient=list("122345"))
    folds = k_fold(cases, 2, group="site")
    assert {"".join(case.id for case in held) for _, held in folds} == {"abcd", "ef"}


def test_a_named_column_ignores_capitals():
    cases = named("a", "b", "c", who=["P1", "p1", "P2"], patient_name=["x", "", "y"])
    assert patients_of(cases, "who")[0] == {"a": "a", "b": "a", "c": "c"}


CASES = [Case(f"c{n}", f"{n}.nii", columns={"Patient": f"p{n % 17}"}) for n in range(40)]


@pytest.mark.parametrize("group", [None, "patient", lambda case: int(case.id[1:]) % 17])
def test_folds_are_even_and_keep_groups_together(group):
    folds = k_fold(CASES, 5, group=group)
    assert sorted(case.id for _, held in folds for case in held) == sorted(c.id for c in CASES)
    for train, held in folds:
        assert set(train) == set(CASES) - set(held)
        assert abs(len(held) - 8) <= 1
        shared = {c.columns["Patient"] for c in train} & {c.columns["Patient"] for c in held}
        assert not shared


def test_folds_follow_the_seed_and_not_the_order():
    def held(cases, seed):
        return [set(fold) for _, fold in k_fold(cases, 4, seed=seed)]

    assert held(CASES, 1) == held(CASES[::-1], 1) != held(CASES, 2)


def test_impossible_folds():
    with pytest.raises(ValueError, match="17 groups"):
        k_fold(CASES, 18, group="Patient")
    with pytest.raises(DataError, match=r"'site'.*Patient"):
        k_fold(CASES, 2, group="site")


def test_folds_spread_each_stratum():
    grades = ["high"] * 5 + ["low"] * 15
    cases = [
        Case(str(n), "a.nii", columns={"grade": g, "patient": n // 2}) for n, g in enumerate(grades)
    ]
    for _, held in k_fold(cases, 5, stratify="grade", group="id"):
        assert Counter(case.columns["grade"] for case in held) == {"high": 1, "low": 3}
    for _, held in k_fold(cases, 3, stratify="grade", group="patient"):
        assert set(Counter(case.columns["patient"] for case in held).values()) == {2}
        assert "high" in {case.columns["grade"] for case in held}


@pytest.mark.parametrize("seed", range(4))
def test_a_rare_class_is_on_both_sides_or_warned_of(seed):
    cases = named(*"abcdefghij")
    holds = {case.id: {"tumour"} if case.id in "cg" else set() for case in cases}
    for part in split_by_class(cases, holds, None, None, seed).folds[0]:
        assert sum(case.id in "cg" for case in part) == 1
    holds["g"] = set()
    with pytest.warns(DataWarning, match="no held-out case has tumour"):
        assert cases[2] in split_by_class(cases, holds, None, None, seed).folds[0][0]
    with pytest.warns(DataWarning, match="too few patients have tumour"):
        split_by_class(cases, holds, 2, None, seed)


def test_dicom_series_go_by_their_patient_id(shared):
    seg = shared / "data/hospital/seg"
    slices = sorted(path for path in seg.rglob("*.dcm") if path.name != "mf.dcm")
    cases = [Case("a", slices[0]), Case("b", slices[1].parent)]
    patients, told = patients_of([*cases, Case("c", shared / "data/hospital/rtstruct")], None)
    assert patients == {"a": "a", "b": "a", "c": "c"} and "DICOM" in told


@pytest.mark.parametrize(("folds", "held"), [(None, 8), (4, 40)])
def test_no_patient_is_on_both_sides(folds, held):
    cases = named(*map(str, range(40)), person=[n // 2 for n in range(40)])
    pairs = split(cases, folds, "person", 0).folds
    assert len({case.id for _, part in pairs for case in part}) == held
    for parts in pairs:
        train, validation = ({case.columns["person"] for case in part} for part in parts)
        assert not train & validation and len(train | validation) == 20


def test_too_few_patients_are_warned_of_or_refused():
    cases = named("a", "b", "c", patient=["x"] * 3)
    with pytest.warns(DataWarning, match='none can be held out.*patient="id"'):
        assert split(cases, 5, None, 0).folds == [(cases, cases)]
    with pytest.raises(DataError, match="Pass folds=3"):
        split(cases, 5, "id", 0)
