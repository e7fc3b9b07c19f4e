import json
import unicodedata
import warnings

import pandas as pd
import pytest

from segloader import DataError, DataWarning
from segloader.io import Case, read_cases

CLEAN = "id,image,label\n007,im/a.nii.gz,lb/a.nii.gz\nNA,im/b.nii.gz,lb/b.nii.gz\n"
BODY = CLEAN.partition("\n")[2]


def expected(folder):
    return [
        Case(name, folder / f"im/{file}.nii.gz", folder / f"lb/{file}.nii.gz")
        for name, file in (("007", "a"), ("NA", "b"))
    ]


def read(folder, text, name="cases.csv", **options):
    (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return read_cases(folder / name, **options)


@pytest.mark.parametrize(
    "text",
    [
        *(CLEAN.replace(",", mark) for mark in (",", ";", "\t", "|", " , ", "   ")),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r", "\r\r\n", ",,\n", "\n\n,,\n")),
        *(CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")),
        *(title + CLEAN for title in ("Image list\n\n", "Images,,\n", "# a; b\n", '"Liver, 2"\n')),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("/", "\\"),
        CLEAN.replace("007", '="007"'),
        CLEAN.replace("NA,", "# a remark\nid,image,label\nNA,"),
        f"```csv\n{CLEAN}Total,,\n```\n",
        CLEAN.rstrip() + "\x1a",
        " ID ,Image Path,MASK\n" + BODY,
        "case_id,scan,seg\n" + BODY,
        "id,image_t1,image_mask\n" + BODY,
        "id,image,image_label\n" + BODY,
        CLEAN.replace("NA,", "ID,Image,Label\nNA,"),
        ",id,image,label\n0,007,im/a.nii.gz,lb/a.nii.gz\n1,NA,im/b.nii.gz,lb/b.nii.gz\n",
        '"id" "image" "label"\n"1" 007 im/a.nii.gz lb/a.nii.gz\n"2" NA im/b.nii.gz lb/b.nii.gz\n',
        "label,id,image\nlb/a.nii.gz,007,im/a.nii.gz\nlb/b.nii.gz,NA,im/b.nii.gz",
    ],
    ids=lambda text: ascii(text[:24]),
)
def test_lists_as_people_save_them(tmp_path, text):
    assert read(tmp_path, text) == expected(tmp_path)


@pytest.mark.parametrize(("encoding", "word"), [("cp1252", "Müller"), ("cp1251", "Иван")])
def test_an_older_code_page_is_read_and_named(tmp_path, encoding, word):
    (path := tmp_path / unicodedata.normalize("NFD", f"{word}.nii")).touch()
    with pytest.warns(DataWarning, match="not in UTF-8. The list was read as"):
        cases = read(tmp_path, f"id,image\n{word},{word}.nii".encode(encoding))
    assert cases == [Case(word, path)]


@pytest.mark.parametrize("word", ["Müller", "肝臓", "µ", "a+b-c", "~{x~}"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_unicode_is_never_taken_for_a_code_page(tmp_path, encoding, word):
    rows = "".join(f"{n},{n}.nii\n" for n in range(20_000)) * (encoding == "utf-8" and word == "µ")
    text = f"id,image\n{rows}" + "".join(f"{word}{n},{word}{n}.nii\n" for n in range(5))
    assert read(tmp_path, text.encode(encoding))[-1] == Case(f"{word}4", tmp_path / f"{word}4.nii")


def test_ascii_that_passes_for_another_encoding_is_not_changed_in_silence(tmp_path):
    with warnings.catch_warnings(record=True, action="always") as heard:
        (case,) = read(tmp_path, "id,image\na,+AOk-.nii\n")
    assert case.images[0].name == "+AOk-.nii" or "not in UTF-8" in str(heard[0].message)


def test_channels_and_other_columns(tmp_path):
    text = 'id,image_t2,image_quality,image_t1,label,mask,note\na,2.nii,good,1.nii,1,m.nii,"x,\ny"'
    columns = {"image_quality": "good", "label": "1", "note": "x,\ny"}
    images = [tmp_path / "2.nii", tmp_path / "1.nii"]
    assert read(tmp_path, text) == [Case("a", images, tmp_path / "m.nii", columns=columns)]
    (case,) = read(
        tmp_path, "id,CT,PET,truth\na,1.nii,2.nii,m.nii", images=["pet", "CT"], label="truth"
    )
    assert case == Case("a", images, tmp_path / "m.nii")


def test_ids_come_from_the_files_if_there_are_none(tmp_path):
    for text in ("image\nx/a.nii.gz\nx/b.mha", "image\na/ct.nii\nb/ct.nii"):
        assert [(c.id, c.label) for c in read(tmp_path, text)] == [("a", None), ("b", None)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("id,image,label\n", "no cases"),
        (BODY, "no header"),
        (b"PK\x03\x04", "workbook"),
        (CLEAN + "\0\0\0x", "damaged"),
        (CLEAN + "007,c.nii,d.nii", "007 .*same id"),
        (CLEAN + "c,,d.nii\n,e.nii,f.nii", "2 of 4(.|\n)*line 4 has nothing.*\n.*line 5 has no id"),
        (CLEAN + "c,x,y.nii,d.nii", "line 4 .*4 fields"),
        (CLEAN.replace("007", '"007'), "line 2: a quote"),
        ('id,image,note\na,a.nii,"5\nb,b.nii,6"\n', "line 2: a quote"),
        ("id,image,mask,seg\na,a.nii,b.nii,c.nii", "'mask' and 'seg'.*label="),
        ("id,image,image_t2\na,a.nii,b.nii", "'image' and 'image_t2'.*images="),
        ("id,image,Image\na,a.nii,b.nii", "ambiguous"),
        ("id,image_t1,image_t2\na,a.nii,", "nothing in the column 'image_t2'"),
    ],
)
def test_bad_lists_say_why(tmp_path, text, cause):
    with pytest.raises(DataError, match=cause) as error:
        read(tmp_path, text)
    assert "cases.csv" in str(error.value)


def test_data_frames(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = pd.DataFrame(
        [line.split(",") for line in BODY.split()], columns=["id", "image", "label"]
    )
    assert read_cases(frame) == read_cases(frame.set_index("id")) == expected(tmp_path)
    frame.loc[1, "label"] = None
    assert read_cases(frame)[1].label is None
    gappy = pd.DataFrame({"id": [1, None, 2], "image": ["a.nii", None, "b.nii"]})
    assert [case.id for case in read_cases(gappy)] == ["1", "2"]


def test_decathlon_and_nnunet(tmp_path):
    def cases(**described):
        return read(tmp_path, json.dumps(described), "dataset.json")

    label, whole = tmp_path / "labelsTr/a_1.nii.gz", tmp_path / "imagesTr/a_1.nii.gz"
    parts = [tmp_path / f"imagesTr/a_1_000{n}.nii.gz" for n in range(2)]
    training = [{"image": "./imagesTr/a_1.nii.gz", "label": "./labelsTr/a_1.nii.gz"}]
    names = {"0": "T1", "1": "T2"}
    assert cases(training=training, modality=names) == [Case("a_1", whole, label)]
    for path in (label, *parts, tmp_path / "imagesTr/._a_1_0000.nii.gz"):
        path.parent.mkdir(exist_ok=True)
        path.touch()
    split = [Case("a_1", parts, label)]
    assert cases(training=training, modality=names) == split
    assert cases(dataset={"a_1": {"images": list(map(str, parts)), "label": str(label)}}) == split
    assert cases(channel_names=names, file_ending=".nii.gz") == read_cases(tmp_path) == split
    with pytest.warns(DataWarning, match="numTraining is 2"):
        cases(training=training, numTraining=2)
    with pytest.raises(DataError, match="'image' is missing"):
        cases(training=[{}])
