import csv
import io

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from stored_images import IMAGES, RECIPE, batches

from feedline.sources import ImageFolder
from feedline.sources.formats.lists import read_list

FILES = ["a b.jpg", "sub/é.png", "c.JPEG"]
LST = "7\t2.000000\ta b.jpg\n3\t0.000000\tsub/é.png\n5\t2.000000\tc.JPEG\n"
CSV = "path,label\na b.jpg,2\nsub/é.png,0\nc.JPEG,2\n"


@pytest.fixture
def listed(tmp_path):
    (tmp_path / "sub").mkdir()
    for name, data in zip(FILES, IMAGES, strict=False):
        (tmp_path / name).write_bytes(data)

    def open_(text, name="list.csv", **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return ImageFolder(tmp_path / name, **options)

    return open_


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.lst", LST),
        ("a.LST", "\ufeff" + LST.replace("\n", "\r\n\r\n")),
        ("a.lst", LST.replace("\n", "\t\r").replace("sub/", "sub\\")),
        ("a.txt", "a b.jpg 2\r\nsub/é.png\t0\n\nc.JPEG  2"),
        ("a.txt", CSV),
        ("a.csv", CSV.replace("é", "e\u0301")),
        ("a.csv", CSV),
        ("a.csv", "\ufeff" + CSV.replace(",", ";").replace("\n", "\r\n;\r\n")),
        ("a.csv", "sep=|\nTraining set, March\n\n" + CSV.replace(",", " | ")),
        ("a.csv", CSV.replace("\n", ",,\n").replace("\nc.", "\npath,label,,\nc.")),
        ("a.tsv", CSV.replace(",", "\t")),
        ("a.csv", "a b.jpg,2\nsub/é.png,0\npath,label\nc.JPEG,2\n"),
        ("a.csv", "Made by,me\na b.jpg,2\nsub/é.png,0\nc.JPEG,2\npath,label\n"),
        ("a.csv", CSV.replace("\nc.", "\n\ufeffPath,Label\nc.")),
        ("a.csv", CSV.replace("label", "y")),
        ("a.csv", 'path,label,note\na b.jpg,2,"x, y,\nz, v, w"\nsub/é.png,0\nc.JPEG,2,"Hi" he said'),
        ("a.tsv", 'path\tlabel\tnote\na b.jpg\t2\t"Hi\nsub/é.png\t0\tx\nc.JPEG\t2\ty\n'),
        ("a.tsv", 'note\tpath\tlabel\n"Hi\ta b.jpg\t2\nx\tsub/é.png\t0\n5"\tc.JPEG\t2\n'),
        ("a.csv", CSV.removeprefix("path,label\n")),
        ("a.csv", "2,a b.jpg\n0,sub/é.png\n2,c.JPEG"),
        (
            "a.csv",
            ',ID,Class,note,File Name\n0,9,2.0,"x,\ny",./a b.jpg\n1,8,0,,sub/é.png\n2,7,2e+00,,"c.JPEG"',
        ),
    ],
)
def test_lists_as_people_save_them_give_the_same_dataset(listed, tmp_path, name, text):
    dataset = listed(text, name)
    assert list(dataset.files) == [str(tmp_path / file) for file in FILES]
    assert [(type(label), label) for _, label in dataset] == [(int, 2), (int, 0), (int, 2)]
    assert dataset.classes == ["0", "1", "2"]


def test_names_become_sorted_classes_or_follow_those_given(listed):
    text = CSV.replace(",2", ",dog").replace(",0", ",cat")
    dataset = listed(text)
    assert (dataset.classes, dataset.labels.tolist()) == (["cat", "dog"], [1, 0, 1])
    dataset = listed(text, classes=["eel", "cat"])
    assert (dataset.files[0][-5:], dataset.labels.tolist()) == ("é.png", [1])
    with pytest.raises(ValueError, match="line 2: the label 'dog' is nearly the class 'Dog'"):
        listed(text, classes=["cat", "Dog"])
    assert len(listed(text.replace("cat", "Dog"), classes=["dog", "Dog"])) == 3
    assert listed(CSV, classes=["x", "y", "z"]).labels.tolist() == [2, 0, 2]
    assert listed(CSV, classes=["2", "0"]).labels.tolist() == [0, 1, 0]
    assert listed(CSV.replace(",2", ",2.0"), classes=["0", "1", "2"]).labels.tolist() == [2, 0, 2]
    assert listed(CSV.replace(",0", ",x"), classes=["x", "2"]).labels.tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("labels", "dtype", "expected"),
    [("0.25", np.float64, [0.25, 0, 0.25]), ("1\t0.5", np.float32, [[1, 0.5], [0, 0], [1, 0.5]])],
)
def test_fractions_and_vectors_stay_what_they_are(listed, labels, dtype, expected):
    text = LST.replace("0.000000", "\t".join("0" * len(labels.split()))).replace("2.000000", labels)
    dataset = listed(text, "a.lst", transform=RECIPE)
    assert batches(dataset, shuffle=False)[0][1:] == (dtype, expected)
    assert batches(dataset) == batches(dataset, fuse=False)


def test_detection_labels_keep_their_own_lengths(listed):
    dataset = listed(LST.replace("0.000000", "2\t5\t0.5"), "a.lst")
    assert [label.tolist() for _, label in dataset] == [[2], [2, 5, 0.5], [2]]


def test_paths_start_from_the_list_or_from_image_root_or_are_absolute(listed, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"line 2: there is no file .*sub/a b\.jpg.*image_root="):
        listed(CSV, "sub/a.csv")
    assert listed(CSV, "sub/a.csv", image_root=tmp_path).files[0] == str(tmp_path / "a b.jpg")
    assert listed(f"path,label\n{tmp_path}/c.JPEG,1", "sub/a.csv")[0][1] == 1
    with pytest.raises(ValueError, match="are for a list"):
        ImageFolder(tmp_path, image_root=tmp_path)


def test_columns_can_be_named(listed):
    text = "Bild,Art,class,category\nc.JPEG,4,5,6\n"
    with pytest.raises(ValueError, match=r"\['Bild', 'Art', .*path_column="):
        listed(text)
    with pytest.raises(ValueError, match=r"choose among \['class', 'category'\] with label_column="):
        listed(text, path_column="Bild")
    assert listed(text, path_column="bild", label_column="Art").labels.tolist() == [4]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", CSV.replace(",0", ","), "line 3: the label is empty"),
        ("a.csv", CSV.replace(",0", ",N/A"), "line 3: the label 'N/A' is not a number"),
        ("a.csv", CSV.replace(",", ";").replace(";2", ";2,5"), "line 2: the label '2,5' has a comma"),
        ("a.csv", CSV.replace(",2", ",dog").replace(",0", ",Dog."), "line 3: .*'Dog.' and 'dog' are nearly"),
        ("a.csv", CSV.replace("a b", "a,b"), "line 2: expected 2 columns"),
        ("a.csv", CSV.replace(",0", ',"0'), "quotation mark"),
        ("a.csv", 'path,label,note\na b.jpg,2,"Hi\nc.JPEG,2,x\n', "line 2: a quotation mark is left open"),
        ("a.csv", 'path,label,note\na b.jpg,2,"Hi\nc.JPEG,2,5"\n', "line 2: a quotation mark is left open"),
        ("a.csv", 'id,label,note\n7,2,"Hi\n8,2,5"\n', "line 2: a quotation mark is left open"),
        ("a.tsv", CSV.replace(",", "\t").replace("\t0", '\t"0'), "line 3: a quotation mark is left open"),
        ("a.csv", "7,2\nid,label\n8,0\n", "line 1: cannot tell whether .* is a title or a sample"),
        ("a.csv", 'path,label,z\na 1.jfif,2,"Hi\na 2.jfif,0,5"\n', "line 2: a quotation mark is left open"),
        ("a.csv", 'id,label,y,z\n7,2,"Hi\n8,0,5"\n', "line 2: a quotation mark is left open"),
        ("a.csv", 'id,label,z\n7,2,"Hi\nno 8,2\nno 9,2,5"\n', "line 2: a quotation mark is left open"),
        ("a.csv", "7,2,\nid,label,thumb\n8,0,c.JPEG\n", "line 1: cannot tell whether"),
        ("a.csv", "path,label,z\nc.JPEG,crane, bird,\nc.JPEG,dog,\n", "line 2: expected 3 columns"),
        ("a.csv", "path,label,z\nc.JPEG,dog,\nc.JPEG,crane, bird,\n", "line 3: expected 3 columns"),
        ("a.csv", "path,label,z\nc.JPEG,1,5,\nc.JPEG,2,5,\n", "line 2: expected 3 columns"),
        ("a.lst", LST.replace("0.000000", "1\tnan"), "line 2: the label nan is missing"),
        ("a.lst", LST.replace("0.000000", "16777217\t1"), "line 2: .* too large for a float32"),
        ("a.csv", "c.JPEG\n" + CSV, "line 1: expected 2 columns"),
        ("a.csv", "path,note,label,z\na b.jpg,x,cat,\nc.JPEG,x, y,dog,\n", "line 3: expected 4 columns"),
        ("a.csv", "path,size,label,z\na b.jpg,9,1,7\nc.JPEG,1,7\n", "line 3: expected 4 columns"),
        ("a.csv", "filename,x,y,w,h,species\nc.JPEG,1,20,3,4,cat\n", "needs a column named.*label_column="),
        ("a.csv", "filename,y,species\nc.JPEG,2020,cat\n", "needs a column named.*label_column="),
        ("a.txt", "a b.jpg 2\nc.JPEG 1 5\n", "line 2: expected a path, a space and one label"),
        ("a.csv", CSV.encode("cp1252"), "line 3: it is not UTF-8"),
        ("a.csv", CSV.replace("c.JPEG", ""), "line 4: the path is empty"),
        ("a.csv", CSV + "Total,4\n", "line 5: there is no file"),
        ("a.csv", CSV + "memory://a.jpg,1\n", "line 5: .* another kind of storage"),
        ("a.csv", CSV.encode("utf-16"), "not UTF-8"),
        ("a.csv", "path,label\n", "lists no images"),
        ("a.csv", "", "lists no images"),
        ("a.lst", LST.replace("\t", " "), "line 1: expected an index, labels and a path, with tabs"),
        ("a.lst", LST.replace("0.000000", "1\tx"), "line 2: the labels are not all numbers"),
    ],
)
def test_a_list_that_could_be_misread_is_refused_with_its_line(listed, name, text, message):
    with pytest.raises((ValueError, FileNotFoundError), match=f"{name}.*{message}"):
        listed(text, name)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["1 5", "5 1"], "'1 5' seems to be several"),
        (["1", "1|5"], "'1|5' seems to be several"),
        (["red car", "car red"], "'car red' seems to be several"),
        (["cat", "dog", "cat dog"], "'cat dog' seems to be several"),
        (["cat", "cat;eel"], "'cat;eel' seems to be several"),
        (["['cat']", "['dog']"], "seems to be several"),
        (["('cat', 'dog')", "('cat',)"], "seems to be several"),
        (["Action|Comedy", "Drama|War"], "seems to be several"),
        (["cat,indoor", "cat"], "'cat,indoor' seems to be several"),
        (["cat,indoor", "dog,indoor"], "'cat,indoor' seems to be several"),
        (["clear primary", "haze primary", "agriculture clear primary water"], "seems to be several"),
        (["z y", "z x", "y x w", "z y x", "z y w"], "seems to be several"),
        (["0_mask.png", "1_mask.png"], "seems to be a file or a caption"),
        ([f"A dog runs {way}" for way in ("home", "off", "by")], "seems to be a file or a caption"),
        (["1", "01", "001"], "1 and 01 are the same number"),
        (["1E2", "100"], "1E2 and 100 are the same number"),
        (["1", "9007199254740993.0"], "too large to be held exactly"),
        (["cat", "None"], "'None' seems to stand for a missing one"),
        (["1.1", "1.10"], "1.1 and 1.10 are the same number"),
        (["1", "12345678901234567891"], "too large to be held exactly"),
        (["1", "1e999"], "too large to be held exactly"),
        (["cat", "cat\x1b"], "has a control character"),
        (["cat", "cat\u200b"], "nearly the same"),
        (["cat", "NaN"], "'NaN' seems to stand for a missing one"),
    ],
)
def test_labels_that_may_mean_something_else_are_refused_until_they_are_named(listed, labels, message):
    text = "path,label\n" + "".join(f'c.JPEG,"{label}"\n' for label in labels)
    with pytest.raises(ValueError, match=rf"list\.csv, line \d: .*{message}.*classes="):
        listed(text)
    assert listed(text, classes=labels).labels.tolist() == list(range(len(labels)))


def test_names_of_several_words_are_classes(listed):
    names = ["tench, Tinca tinca", "tiger", "tiger shark", "maillot", "tank", "suit", "maillot tank suit"]
    names = sorted([*names, *(f"class{number}" for number in range(100 - len(names)))])
    assert listed("path,label\n" + "".join(f'c.JPEG,"{name}"\n' for name in names)).classes == names


@pytest.mark.parametrize(
    "names",
    [
        ["black bear", "brown bear", "none", "(other)"],
        ["tiger shark", "sand tiger shark", "great white shark"],
        ["Lyon, France", "Paris, France"],
        [f"{crop} {time} blight" for crop in ("potato", "tomato") for time in ("early", "late")],
        ["Audi S4 Sedan 2007", "Audi S4 Sedan 2012", "Audi S6 Sedan 2011"],
    ],
)
def test_names_that_share_words_are_classes(listed, names):
    assert listed("path,label\n" + "".join(f'c.JPEG,"{name}"\n' for name in names * 2)).classes == sorted(
        names
    )


def test_every_row_may_end_with_a_delimiter(listed):
    assert listed("path,label,note\nc.JPEG,1,x,\nc.JPEG,0,y,\n").labels.tolist() == [1, 0]


def test_an_accent_may_be_one_character_or_two(listed):
    dataset = listed("path,label\nc.JPEG,é\nc.JPEG,a\nc.JPEG,e\u0301\n")
    assert (dataset.classes, dataset.labels.tolist()) == (["a", "é"], [1, 0, 1])


def test_a_header_far_down_a_sorted_list_is_not_a_sample(listed):
    dataset = listed("c.JPEG,cat\n" * 30 + "path,label\nsub/é.png,dog\n")
    assert (len(dataset), dataset.classes) == (31, ["cat", "dog"])


def test_a_number_that_is_spelt_unlike_its_class_is_not_left_out(listed):
    with pytest.raises(ValueError, match=r"line 3: the label '7\.0' is nearly the class '7'"):
        listed(CSV.replace(",0", ",7.0"), classes=["2", "7"])


captions = st.text('a ,\t"', max_size=4)


@settings(max_examples=300, deadline=None, suppress_health_check=[HealthCheck.too_slow])
@given(st.lists(captions, min_size=2, max_size=5), st.sampled_from(",\t"), st.permutations(range(3)))
def test_captions_written_without_quoting_never_lose_a_row_or_change_a_label(notes, delimiter, order):
    rows = [("path", "label", "note"), *((f"{at}.jpg", str(at), note) for at, note in enumerate(notes))]
    text = "".join(delimiter.join(row[at] for at in order) + "\n" for row in rows)
    try:
        found = read_list("a.csv", ".csv", text.encode(), None, (None, None))
    except ValueError as error:
        assert "a.csv, line" in str(error)
    else:
        assert found.labels.tolist() == list(range(len(notes)))


cells = st.text("ab é,;|\t\"'#", min_size=1, max_size=6).map(lambda text: f"x{text}x")


@settings(deadline=None, suppress_health_check=[HealthCheck.too_slow])
@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=4), st.sampled_from(",;\t|"))
def test_any_table_that_csv_writes_is_read_back(rows, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("label", "path"), *rows])
    classes = sorted({label for label, _ in rows})  # Otherwise labels that are nearly alike are refused.
    found = read_list("a.csv", ".csv", text.getvalue().encode(), classes, (None, None))
    assert [
        (found.classes[label], path) for label, path in zip(found.labels, found.paths, strict=True)
    ] == rows


pieces = [
    *'\n\r\t,;" 1-.e',
    "path",
    "label",
    "a.jpg",
    "1e999",
    "9" * 30,
    "nan",
    "path,label\n",
    "0\t1\t",
    "²",
]


@settings(max_examples=300, deadline=None, suppress_health_check=[HealthCheck.too_slow])
@given(st.lists(st.sampled_from(pieces), max_size=12), st.sampled_from([".csv", ".lst", ".txt"]))
def test_any_text_gives_a_list_or_an_error_that_names_it(words, suffix):
    try:
        found = read_list("the list", suffix, "".join(words).encode(), None, (None, None))
    except ValueError as error:
        assert "the list" in str(error)
    else:
        assert len(found.paths) == len(found.labels) > 0
