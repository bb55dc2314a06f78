"""A column, an order or a code is accepted only where the contents bear it out."""

import io
import json
import re
import tarfile

import datasets
import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Subset
from torchvision.datasets import ImageFolder

import vitscope
from vitscope import Data, InputError
from vitscope.audits.survey_checks import _check_class_order
from vitscope.compact.splits import Classes
from vitscope.compact.teacher import Teacher
from vitscope.data.class_names import read_labels
from vitscope.data.dataset import read_data
from vitscope.data.images import read_image
from vitscope.data.listing import case_of, check_no_doubts
from vitscope.data.tables import write_table
from vitscope.probes.fitting import choose_penalty, held_out_rows, targets_of
from vitscope.targets.labels import classes_of

TEXT_ORDER = sorted(map(str, range(12)))


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def encoded(grey, kind="png"):
    Image.new("L", (8, 8), grey).save(content := io.BytesIO(), kind)
    return content.getvalue()


def folders(root, names):
    for name in names:
        (root / name).mkdir(parents=True)
        (root / name / "0.png").write_bytes(encoded(0))
    return root


def table(folder, header, rows):
    """Each row starts with its image."""
    for number in range(len(rows)):
        (folder / f"{number}.png").write_bytes(encoded(number))
    lines = [f"image,{header}", *(f"{number}.png,{row}" for number, row in enumerate(rows))]
    (folder / "table.csv").write_text("\n".join(lines))
    return folder / "table.csv"


def labels(data, **options):
    check_no_doubts(examples := read_data(Data(data, **options)))
    return [example.label for example in examples]


def with_classes(tiny, names):
    """A model with these class names, or with this many classes and no names."""
    names = [f"class {index}" for index in range(names)] if isinstance(names, int) else list(names)
    return tiny.derive(labels=names, num_outputs=len(names))


def outputs(model, data, limit=None):
    return classes_of(model, read_data(data, limit)).tolist()


def hub_rows(names, indices):
    feature = datasets.Value("int64") if names is None else datasets.ClassLabel(names=names)
    columns = {"image": [{"bytes": encoded(0), "path": None} for _ in indices], "label": list(indices)}
    return datasets.Dataset.from_dict(columns, datasets.Features({"image": datasets.Image(), "label": feature}))


def archive(path, files):
    with tarfile.open(path, "w") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return path


def samples(numbers):
    return {name: content for n in numbers for name, content in ((f"{n}.png", encoded(n)), (f"{n}.cls", b"%d" % n))}


@pytest.mark.parametrize("names", [TEXT_ORDER, [str(number) for number in range(1, 13)], ["2", "10"]])
def test_numbered_folders_need_their_order(tiny, tmp_path, names):
    with pytest.raises(InputError, match=r"--labels [01],1\d?,1\d,.*ImageFolder.*--labels [01],[12],[23],"):
        outputs(with_classes(tiny, 12), folders(tmp_path / "set", names), limit=1)


def test_numbered_folders_whose_order_is_plain(tiny, tmp_path):
    assert outputs(with_classes(tiny, TEXT_ORDER), folders(tmp_path / "a", TEXT_ORDER)) == list(range(12))
    assert outputs(with_classes(tiny, 12), folders(tmp_path / "b", [f"{n:02}" for n in range(12)])) == list(range(12))
    assert outputs(with_classes(tiny, 10), folders(tmp_path / "c", "379")) == [3, 7, 9]
    assert outputs(with_classes(tiny, 12), table(tmp_path, "label", range(12))) == list(range(12))


def test_numbered_folders_in_splits(tiny, tmp_path):
    for split in ("train", "test"):
        folders(tmp_path / "set" / split, TEXT_ORDER)
    for split in ("train", "all"):
        with pytest.raises(InputError, match="in which order"):
            outputs(with_classes(tiny, 12), Data(tmp_path / "set", split=split))


@pytest.mark.parametrize("names", [TEXT_ORDER, ["dog", "cat"]])
def test_a_class_label_gives_its_own_index(tiny, tmp_path, names):
    rows = hub_rows(names, range(len(names)))
    rows.to_parquet(tmp_path / "a.parquet")
    for data in (rows, tmp_path / "a.parquet"):
        assert outputs(with_classes(tiny, len(names)), data) == list(range(len(names)))


def test_each_shard_has_its_own_class_order(tiny, tmp_path):
    hub_rows(["cat", "dog"], [0, 1]).to_parquet(tmp_path / "a.parquet")
    hub_rows(["dog", "cat"], [0, 1]).to_parquet(tmp_path / "b.parquet")
    assert labels("*.parquet") == ["cat", "dog", "dog", "cat"]
    with pytest.raises(InputError, match="--labels"):
        outputs(with_classes(tiny, 2), "*.parquet")
    hub_rows(None, [0, 1]).to_parquet(tmp_path / "c.parquet")
    with pytest.raises(InputError, match=r"c\.parquet does not name the classes"):
        labels("*.parquet")


def test_splits_with_other_class_orders():
    splits = datasets.DatasetDict(train=hub_rows(["cat", "dog"], [0]), test=hub_rows(["dog", "cat"], [0]))
    with pytest.raises(InputError, match=r"differ.*--split"):
        labels(splits, split="all")


@pytest.mark.parametrize(
    ("predictions", "message"),
    [
        ([1, 0] * 45 + [0, 1] * 5, r"right on only 10 of 100.*class order.*--labels"),
        ([1, 0, 2, 3] * 25, r"'class 0' for 'class 1', and the reverse.*--labels"),
    ],
)
def test_an_audit_asks_about_the_class_order(tiny, monkeypatch, predictions, message):
    count = len(set(predictions))
    images = [(Image.new("RGB", (40, 40), (number, 0, 0)), number % count) for number in range(100)]

    def with_outputs(reader, pixels):
        numbers = [tiny.preprocess.restore(image).getpixel((0, 0))[0] for image in pixels]
        return torch.eye(count)[predictions][numbers], reader.tokens(pixels)

    monkeypatch.setattr("vitscope.audits.tokens.TokenReader.with_outputs", with_outputs)
    with pytest.raises(InputError, match=message):
        vitscope.audit(with_classes(tiny, count), images, progress=False)


def test_classes_that_differ_in_case(tiny, tmp_path):
    with pytest.raises(InputError, match=r"line 2: the labels 'm' and 'M'.*alike.*indices"):
        labels(table(tmp_path, "label", "MFmf"))
    assert outputs(with_classes(tiny, "ABab"), table(tmp_path, "label", range(4))) == [0, 1, 2, 3]
    with pytest.raises(InputError, match="both 'aa' and 'AA'"):
        outputs(with_classes(tiny, ["AA", "aa"]), table(tmp_path, "label", ["AA", "aa"]))
    if not (tmp_path / "TABLE.CSV").exists():  # where letter case tells folders apart
        for split in ("train", "test"):
            folders(tmp_path / "set" / split, ["A", "Polish", "a", "polish"])
        model = with_classes(tiny, ["A", "Polish", "a", "polish"])
        assert outputs(model, Data(tmp_path / "set", split="all")) == [0, 1, 2, 3] * 2


@pytest.mark.parametrize("later", ["", '"second'])
def test_an_unclosed_quote(tmp_path, later):
    with pytest.raises(InputError, match="line 3: a quote is not closed"):
        labels(table(tmp_path, "label,notes", ["cat,", 'dog,"blurred', "cat,", f"dog,{later}", "cat,"]))
    assert labels(table(tmp_path, "label,notes", ['cat,"two\nlines"', 'dog,a 5" lens'])) == ["cat", "dog"]


def test_a_name_like_a_formula_is_read_as_it_was_written(tmp_path):
    names = ["-ve", "+ve", "'=1", "'tis"]
    write_table(tmp_path / "swaps.csv", ["image", "label"], [[f"{n}.png", name] for n, name in enumerate(names)])
    assert labels("swaps.csv") == names and ",'-ve" in (tmp_path / "swaps.csv").read_text()


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("Finding Labels,Patient ID,PixelSpacing[x,y]", "{label},{n},0.14{n},0.14{n}"),
        ("x,y,species", "{n},{n},{label}"),
        ("true_label,target", "{label},0.{n}5"),
    ],
)
def test_a_measurement_is_not_a_label(tmp_path, header, row):
    names = ["cat", "dog"] * 3
    assert labels(table(tmp_path, header, [row.format(n=n % 3, label=name) for n, name in enumerate(names)])) == names


def test_numbers_that_are_labels(tmp_path):
    assert labels(table(tmp_path, "y,place", ["0,1", "1,1"])) == ["0", "1"]
    assert labels(table(tmp_path, "diagnosis,age", ["0.5,60", "1,70"] * 2)) == ["0.5", "1"] * 2


def test_marks_for_a_missing_value_are_not_classes(tmp_path):
    path = table(tmp_path, "label", ["cat", "NA", "#N/A", "nan", "none"])
    with pytest.raises(InputError, match=r"line 3: 'NA' may be a class or a missing label"):
        labels(path)
    assert [example.label for example in read_data(path)] == ["cat", None, None, None, "none"]


@pytest.mark.parametrize("cells", [["EU", "NA"], ["MEL", "NA", "NV"]])
def test_na_among_capitals_may_be_missing(tmp_path, cells):
    with pytest.raises(InputError, match=r"line 3: 'NA' may be a class or a missing label.*another name"):
        labels(table(tmp_path, "label", cells))


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "export",
    [
        {"classes": ["cat", "dog"], "labels": {"a": 0, "b": 1}},
        {"images": [{"id": 1, "file_name": "a.png"}], "annotations": [], "categories": []},
        [{"id": 7, "data": {"image": "/data/upload/1/a.png"}, "annotations": []}],
    ],
    ids=["FiftyOne", "COCO", "Label Studio"],
)
def test_nested_exports_get_advice_that_works(tmp_path, export, indent):
    (tmp_path / "labels.json").write_text(json.dumps(export, indent=indent))
    with pytest.raises(InputError, match="CSV with a row for each image"):
        labels("labels.json")


@pytest.mark.parametrize("kept", [4096, 4096 + 100, 4096 + 520])
def test_an_archive_that_is_cut_short(tmp_path, kept):
    path = archive(tmp_path / "a.tar", samples(range(4)))
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(InputError, match="Cannot read the shard"):
        labels(path)


def test_two_archives_in_one_file(tmp_path):
    parts = [archive(tmp_path / "a.tar", samples([n])).read_bytes() for n in range(2)]
    (tmp_path / "a.tar").write_bytes(b"".join(parts))
    with pytest.raises(InputError, match="after the end of its first archive"):
        labels("a.tar")


def test_an_archive_in_any_order_and_with_mixed_formats(tmp_path):
    files = {"0.png": encoded(0), "1.jpg": encoded(200, "jpeg"), "1.cls": b"dog", "0.cls": b"cat"}
    examples = read_data(archive(tmp_path / "a.tar", files))
    assert [(each.label, read_image(each.source()).getpixel((0, 0))[0]) for each in examples] == [
        ("cat", 0),
        ("dog", 200),
    ]


def test_a_mask_does_not_replace_its_photo(tmp_path):
    path = archive(tmp_path / "a.tar", {"0.jpg": encoded(200, "jpeg"), "0.png": encoded(1), "0.cls": b"cat"})
    with pytest.raises(InputError, match=r"'jpg', 'png'.*--image-column"):
        read_data(path)
    (example,) = read_data(Data(path, image_column="jpg"))
    assert (example.label, read_image(example.source()).getpixel((0, 0))[0]) == ("cat", 200)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["cat", None], "Label 1 is None"),
        ({"0": "cat", "1": None}, "Label 1 is None"),
        ([{"id": 0, "name": "cat"}], "not a name"),
        ({name: str(index) for index, name in enumerate(TEXT_ORDER)}, "names to indices, or indices to names"),
    ],
)
def test_lists_of_names_that_are_refused(tmp_path, names, message):
    (tmp_path / "a.json").write_text(json.dumps(names))
    with pytest.raises(InputError, match=message):
        read_labels(tmp_path / "a.json")


def test_names_in_pairs_and_mappings():
    for names in ([[1, "dog"], [0, "cat"]], [["dog", 1], ["cat", 0]], {"0": ["n1", "cat"], "1": ["n2", "dog"]}):
        assert read_labels(names) == ["cat", "dog"]
    assert read_labels({name: index for index, name in enumerate(TEXT_ORDER)}) == TEXT_ORDER
    assert read_labels(dict(enumerate(TEXT_ORDER))) == TEXT_ORDER


def test_an_image_folder_gives_its_own_index(tiny, tmp_path):
    folder, model = ImageFolder(folders(tmp_path / "set", TEXT_ORDER)), with_classes(tiny, 12)
    assert outputs(model, folder) == list(range(12))
    assert outputs(model, ConcatDataset([Subset(folder, [2]), Subset(folder, [4])])) == [2, 4]


def test_a_teacher_without_names_needs_the_order(tiny, tmp_path):
    example = read_data(folders(tmp_path / "set", TEXT_ORDER))[0]
    with pytest.raises(InputError, match="in which order"):
        Teacher.of(with_classes(tiny, 12), Classes.named(sorted(TEXT_ORDER, key=int)), example)


def test_a_column_of_ticks_for_each_label(tmp_path):
    mostly_one = read_data(table(tmp_path, "crack,dent", ["1,0", "0,1"] * 3 + ["1,1"]))
    assert targets_of(mostly_one, True)[1][-2:].tolist() == [[0, 1], [1, 1]]
    with pytest.raises(InputError, match=r"6.png has the labels crack;dent.*--multi-label"):
        targets_of(mostly_one, False)
    signed = table(tmp_path, "Bald,Young,Male", ["1,1,1", "-1,-1,1", "-1,1,-1"])
    assert labels(signed, label_column="Bald,Young") == ["Bald;Young", None, "Young"]
    with pytest.raises(InputError, match=r"'Edema'.*uncertain"):
        labels(table(tmp_path, "Edema,Mass", ["1.0,", "-1.0,1.0", ",0.0"]), label_column="Edema,Mass")


@pytest.mark.parametrize(
    ("cells", "multi_label", "message"),
    [
        (["1.0", "", "0.0", "-1.0"], True, "yes-or-no codes"),
        (["clear primary", "clear primary water", "cloudy"], True, "one label or several"),
        (["Effusion", "Effusion|Mass", "No Finding"], False, "several labels.*--multi-label"),
    ],
)
def test_codes_and_lists_are_not_classes(tmp_path, cells, multi_label, message):
    with pytest.raises(InputError, match=message):
        targets_of(read_data(table(tmp_path, "label", cells)), multi_label)


def test_a_probe_holds_out_whole_lesions(tiny, tmp_path):
    """Each lesion is other noise, so its label can only be remembered."""
    path = table(tmp_path, "lesion_id,dx", [f"L{n // 4},{('mel', 'nv')[n // 4 % 2]}" for n in range(120)])
    for n in range(120):
        noise = torch.randint(256, (4, 4, 3), generator=torch.Generator().manual_seed(n // 4), dtype=torch.uint8)
        Image.fromarray(noise.numpy()).save(tmp_path / f"{n}.png")
    assert vitscope.fit_probe(tiny, path, progress=False).held_out_accuracy < 0.7


@pytest.mark.parametrize(("header", "row"), [("X,y,age", "{n},{y},7"), ("age_x,y", "2{n},{y}")])
def test_a_y_beside_an_x_must_be_named(tmp_path, header, row):
    path = table(tmp_path, header, [row.format(n=n, y=n % 2) for n in range(8)])
    with pytest.raises(InputError, match=r"'y'.*--label-column"):
        labels(path)
    assert labels(path, label_column="y") == ["0", "1"] * 4


def test_a_y_beside_a_whole_point_is_a_label(tmp_path):
    assert labels(table(tmp_path, "center_x,center_y,y", [f"{n},{n},{n % 2}" for n in range(8)])) == ["0", "1"] * 4


def test_two_columns_of_splits_must_agree(tmp_path):
    assert labels(table(tmp_path, "label,set,subset", ["cat,train,train", "dog,test,test"])) == ["dog"]
    with pytest.raises(InputError, match=r"splits in 'set', 'subset'.*rename"):
        labels(table(tmp_path, "label,set,subset", ["cat,train,test", "dog,test,train"]))


@pytest.mark.parametrize("mark", ["n/a", "N/A", "#DIV/0!", "#REF!"])
def test_spreadsheet_errors_are_not_classes(tmp_path, mark):
    with pytest.raises(InputError, match=r"line 3: .* may be a class or a missing label"):
        labels(table(tmp_path, "label", ["0", mark, "1"]))


def test_a_patient_is_one_case_however_the_number_is_written(tmp_path):
    path = table(tmp_path, "label,patient_id", ["cat,7", "dog,7.0", "cat,8", "dog,8"])
    assert list(map(case_of, read_data(path))) == ["7", "7", "8", "8"]


def test_accents_in_a_list_of_names_are_composed():
    assert read_labels(["cafe\u0301", "tea"]) == ["caf\u00e9", "tea"]


def test_patients_that_are_groups_are_still_cases(tmp_path):
    path = table(tmp_path, "label,patient_id", ["cat,a", "dog,a", "cat,b"])
    assert list(map(case_of, read_data(Data(path, group_column="patient_id")))) == ["a", "a", "b"]


def test_the_rows_of_a_grid_are_not_labels(tmp_path):
    assert labels(table(tmp_path, "x,y,species", [f"{n},{n % 2},cat" for n in range(8)])) == ["cat"] * 8
    with pytest.raises(InputError, match=r"'x', 'y'.*--label-column"):
        labels(table(tmp_path, "x,y", [f"{n // 3},{n % 3}" for n in range(9)]))


@pytest.mark.parametrize(("name", "values", "cases"), [("lesion", 4, 0), ("study_id", 2, 0), ("study_id", 10, 10)])
def test_a_kind_of_lesion_or_a_trial_is_not_a_case(tmp_path, name, values, cases):
    examples = read_data(table(tmp_path, f"label,{name}", [f"cat,{n % values}" for n in range(20)]))
    assert len(set(map(case_of, examples)) - {None}) == cases


def test_one_of_few_patients_is_held_out():
    classes = torch.arange(24) // 4 % 2
    held_out = held_out_rows(classes, 0, [n - n % 4 for n in range(24)])
    assert choose_penalty(torch.eye(2)[classes], classes, held_out)[1] == 1


def test_a_weak_model_is_not_asked_about_its_class_order(tiny):
    classes = torch.arange(1000) % 2
    _check_class_order(with_classes(tiny, 2), classes, torch.where(torch.arange(1000) < 440, classes, 1 - classes))


@pytest.mark.filterwarnings("error")
def test_any_data_can_be_read_without_its_labels(tmp_path):
    np.savez("a.npz", test_images=np.zeros((2, 8, 8), "u1"), test_labels=[[0], [1]])
    for data in ("a.npz", ImageFolder(folders(tmp_path / "set", "ab")), [("0.png", 0), ("1.png", 1)]):
        assert labels(data, label_column="none") == [None, None]


@pytest.mark.parametrize(
    "text",
    [
        'image,label\n0.png,"a" \n1.png,"b" ',
        '"image" , "label" , "notes"\n"0.png" , "a" , "two\nlines" \n"1.png" , "b" , ""\n',
        'image\tlabel\tcaption\n0.png\ta\t"Rex" in the park\n1.png\tb\t"Tom" at home\n',
    ],
)
def test_text_after_a_closing_quote(tmp_path, text):
    table(tmp_path, "label", "ab").write_text(text)
    with pytest.raises(InputError, match=r"line [12]: a quote is not closed.*remove the cell's quotes"):
        labels("table.csv")
    (tmp_path / "table.csv").write_text(text.replace('"', "").replace("two\n", "two "))
    assert labels("table.csv") == ["a", "b"]


@pytest.mark.parametrize("last", ['"dog,blurred', '"dog,"blurred"'])
def test_a_quote_that_swallows_a_cell(tmp_path, last):
    with pytest.raises(InputError, match="line 3: a quote is not closed"):
        labels(table(tmp_path, "label,notes", ["cat,", last]))


def test_the_order_of_many_numbered_folders_can_be_given(tiny, tmp_path):
    folder = folders(tmp_path / "set", ["2", "10"])
    with pytest.raises(InputError) as refusal:
        outputs(with_classes(tiny, 40), folder)
    orders = [read_labels(order) for order in re.findall(r"--labels ([\d,]+)", str(refusal.value))]
    assert orders == [sorted(map(str, range(40))), list(map(str, range(40)))]
    with pytest.raises(InputError, match="text file with one name on each line"):
        outputs(with_classes(tiny, 201), folder)
    for names in (sorted(map(str, range(201))), list(map(str, range(201)))):
        (tmp_path / "names.txt").write_text("\n".join(names))
        assert read_labels("names.txt") == names


def test_spellings_of_a_group_are_one_group(tmp_path):
    examples = read_data(table(tmp_path, "label,group", ["cat,south", "cat,South", "dog,south", "dog,1.0"]))
    assert [example.group for example in examples] == ["south", "south", "south", "1.0"]


def test_a_blank_name_does_not_shift_the_others():
    with pytest.raises(InputError, match="Label 1 is ''"):
        read_labels({"0": "cat", "1": "", "2": "fox"})
    assert read_labels(["cat", "dog", ""]) == read_labels("cat,dog,") == ["cat", "dog"]


@pytest.mark.parametrize(("names", "index"), [("cat,,fox", 1), (",dog,fox", 0), ("cat, ,fox", 1)])
def test_a_blank_in_a_comma_list_or_a_text_file(tmp_path, names, index):
    (tmp_path / "names.txt").write_text(names.replace(",", "\n"))
    for given in (names, "names.txt"):
        with pytest.raises(InputError, match=f"Label {index} is ''"):
            read_labels(given)


@pytest.mark.parametrize("text", ["cat\ndog\n\n\n", "\n0,cat\n\n1,dog\n"])
def test_blank_lines_that_shift_no_name(tmp_path, text):
    (tmp_path / "names.txt").write_text(text)
    assert read_labels("names.txt") == ["cat", "dog"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("index\n0\n1\n2", "'index' may be a header.*JSON list"),
        ("Nr\n0\n1\n2", "'Nr' may be a header"),
        ("class_id,\n1,\n2,", "'class_id' may be a header"),
        ("name\ncat\ndog", "'name' may be a header"),
        ("0,\n1,\n2,", "'0,' has an index and no name"),
        ("0,cat\n1,", "'1,' has an index and no name"),
    ],
)
def test_indices_and_headers_are_not_names(tmp_path, text, message):
    (tmp_path / "names.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_labels("names.csv")


def test_signed_attributes_are_not_taken_for_one_hot_classes(tmp_path):
    rows = ["1,-1,young", "-1,1,old"] * 3
    assert labels(table(tmp_path, "Male,Wearing_Lipstick,age_class", rows)) == ["young", "old"] * 3


def test_a_column_of_words_does_not_unpair_x_and_y(tmp_path):
    rows = [f"{number},{7 * number},no,{'cat' if number % 2 else 'dog'}" for number in range(6)]
    assert labels(table(tmp_path, "x,y,flip_y,species", rows)) == ["dog", "cat"] * 3


@pytest.mark.parametrize("header", ['"x"', "0", "species"])
def test_the_header_of_an_exported_column_is_no_class(tmp_path, header):
    (tmp_path / "names.csv").write_text(f"{header}\ncat\ndog\n")
    with pytest.raises(InputError, match="may be a header or a class"):
        read_labels(tmp_path / "names.csv")


def test_one_json_object_gets_the_advice_to_export_a_table(tmp_path):
    (tmp_path / "labels.json").write_text(json.dumps({"cat": ["0.png"], "dog": ["1.png"]}))
    with pytest.raises(InputError, match="is one object with the keys cat, dog"):
        read_data(tmp_path / "labels.json")
