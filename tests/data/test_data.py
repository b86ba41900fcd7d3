import bz2
import gzip
import io
import json
import pickle
import sys
import tracemalloc
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import save_file

from trainexport import InputError
from trainexport.artifact.signature import Dim, Leaf, Parameter, Signature, TensorType
from trainexport.data.batches import Batches
from trainexport.data.csv_table import CsvOptions
from trainexport.data.dataset import open_dataset


def signature(width=2, smallest=1, largest=None):
    tensors = {"x": TensorType("float32", ("batch", width)), "target": TensorType("int64", ("batch",))}
    parameters = tuple(Parameter(key, Leaf(key)) for key in tensors)
    return Signature(parameters, tensors, {"batch": Dim(smallest, 4, largest)}, target="target")


X, Y = np.array([[1.5, -2.25], [1234.5, 4e-3], [0.0, 7.0]]), np.array([0, 2, 1], np.int32)
CLEAN = "a,b,label\n1.5,-2.25,0\n1234.5,4e-3,2\n0,7,1\n"


def assert_clean(*paths, chosen=None, decimal=None):
    dataset = open_dataset(paths, signature(), chosen or {}, CsvOptions(decimal))
    batch = dataset.batch(np.arange(len(dataset)))
    np.testing.assert_array_equal(batch["x"], X.astype(np.float32), strict=True)
    np.testing.assert_array_equal(batch["target"], Y.astype(np.int64), strict=True)


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        CLEAN.replace(",", ";").replace(".", ",").encode(),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\n,,\n\n").encode(),
        f"Measurements, 2024\nRésumé,,\n\n{CLEAN.upper()}".encode("cp1252"),
        gzip.compress(CLEAN.encode(), mtime=0),
        b'sep=;\nLabel ; a; b;\n0;1,5;-2,25;\n2;"1.234,5";0,004;\n1,0;0;7;',
        b",x1,y,x0\n0,-2.25,0,1.5\n1,4e-3,2,1234.5\n2,7,1,0\n",
        b"name,x_0,x_1,class\nAda,1.5,-2.25,0\nBo,1234.5,.004,2\nCy,0,7,1\n",
        b"a,Remarks,b,label\n1.5,fine,-2.25,0\n1234.5,,.004,2\n0,late,7,1\n",
        CLEAN.replace("a,b,", "t-2,t-1,").encode(),
        b"# measured in May\n# a b label\n 1.5  -2.25\t0\n1234.5 4e-3 2 \n0 7 1\n# 3 rows in all\n",
        b'a,b,y,note\n1.5,-2.25,0,"two\nlines, 3 commas, or so"\n1234.5,4e-3,2,5" wide\n0,7,1\n',
        b'note,a,b,y\n"two\nlines",1.5,-2.25,0\n#7,1234.5,4e-3,2\n"so" it is,0,7,1\n',
        CLEAN.encode() + b"\x1a",
        b"0,1,target\n1.5,-2.25,0\n1234.5,4e-3,2\n0,7,1\n",
    ],
)
def test_tables_as_people_save_them(data, tmp_path):
    (tmp_path / "data.csv").write_bytes(data)
    assert_clean(tmp_path / "data.csv")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("4e-3", ""), r"row 3, column 2 \('b'\): the cell is empty"),
        (CLEAN.replace("4e-3", "n/a"), "row 3, column 2.*'n/a'"),
        (CLEAN.replace("-2.25", "NaN"), "row 2, column 2.*'NaN'"),
        (CLEAN.replace(",2\n", ",2.5\n"), "row 3, column 3.*does not fit the int64"),
        (CLEAN.replace("1234.5", "1,234.5"), "row 3, column 4.*more cells"),
        (CLEAN.replace("1234.5", "1e60"), "row 3, column 1.*does not fit the float32"),
        ("a;b;y\n1,234;2;0\n", "row 2, column 1.*--decimal"),
        ("a;b;y\n1,5;2.5;0\n", "row 2, column 2.*decimal mark"),
        ("a,y,label\n1,2,0\n", "could be any of 'y', 'label'"),
        ("id,a,b,y\n1,1,2,0\n", "needs 2 columns, and 3"),
        (CLEAN.partition("\n")[2], "no header"),
        ("a,b,y\n", "no rows"),
        ("", "no rows"),
        (CLEAN.replace(",7,", ",10²,"), "row 4, column 2.*'10²'"),
        (CLEAN.replace("0,7,1", "#N/A,,"), "row 4, column 1.*'#N/A'"),
        ("x0,x1,y,id\n1,2,0,7\n1,0,8\n3,4,1,9\n", "row 3: the row has 3 cells for 4 columns"),
        ("x0,x1,y,note\n1,2,0,\n1,234,2,0,\n3,4,1,\n", "row 3.*more cells"),
        ("a b y\n1 2 0\n3 1\n3 4 1\n", "row 3: the row has 2 cells"),
        ("a,b,y\nr1,1,2,0\nr2,3,4,1\n", "3 names, and the rows have 4"),
        ("age,ticket class,survived\n20,3,1\n", "--map target="),
        ("age,class,survived\n20,3,1\n", "'class' may be the target.*--map target="),
        ("speed,x,y\n20,3,1\n", "--map"),
        ("x,y,z\n20,3,1\n", "'y' may be the target"),
        ("x1,y1,speed\n20,3,1\n", "'y1' may be the target"),
    ],
)
def test_a_doubtful_table_is_refused_with_its_place(text, message, tmp_path):
    (tmp_path / "data.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        open_dataset([tmp_path / "data.csv"], signature(), {}, CsvOptions())


def test_columns_can_be_chosen(tmp_path):
    (tmp_path / "data.csv").write_text(CLEAN.partition("\n")[2])
    assert_clean(tmp_path / "data.csv", chosen={"target": "3"})
    (tmp_path / "data.csv").write_text(CLEAN.replace("label", "digit"))
    assert_clean(tmp_path / "data.csv", chosen={"x": "A:B", "target": "digit"})


def test_array_files(tmp_path):
    np.savez(tmp_path / "named.npz", Labels=Y[:, None], images=np.asfortranarray(X))
    np.savez_compressed(tmp_path / "bare.npz", X.astype(">f8"), Y.astype(float))
    save_file({"X": X, "y": Y, "spare": Y}, tmp_path / "data.safetensors")
    np.save(tmp_path / "x_train.npy", X), np.save(tmp_path / "y_train.npy", Y)
    for names in (["named.npz"], ["bare.npz"], ["data.safetensors"], ["y_train.npy", "x_train.npy"]):
        assert_clean(*(tmp_path / name for name in names))
    for arrays, message in [
        ({"x": X, "y_train": Y, "y_test": Y}, "--map target="),
        ({"x": X, "y": Y[:2]}, "same number of rows"),
        ({"x": X.T, "y": Y}, r"shape \[rows, 2\]"),
        ({"x": X, "y": np.array([{}, 1, 2])}, "pickled"),
        ({"x": X.astype(object), "y": Y}, "dtype object.*astype"),
        ({"x": X, "class_weights": Y, "outcome": Y}, "--map target="),
        ({"x": X, "y": np.array(list("abc"))}, "cannot convert"),
    ]:
        np.savez(tmp_path / "bad.npz", **arrays)
        with pytest.raises(InputError, match=message):
            open_dataset([tmp_path / "bad.npz"], signature(), {}, CsvOptions())


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_large_file_is_never_loaded_whole(save, tmp_path):
    save(tmp_path / "large.npz", x=np.ones((20_000, 1000)), y=np.zeros(20_000, int))
    tracemalloc.start()
    batch = open_dataset([tmp_path / "large.npz"], signature(1000), {}, CsvOptions()).batch(np.arange(19_968, 20_000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert batch["x"].sum() == 32_000 and peak < 20e6


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize(("smallest", "largest"), [(1, None), (2, None), (4, 4)])
def test_every_row_is_taken_once_in_batches_that_the_artifact_takes(ranks, smallest, largest):
    for rows in range(12, 40):
        batches = Batches.of(signature(2, smallest, largest), rows, 4, ranks)
        order = batches.order(3, 1)
        shards = [batches.take(order, number, rank) for number in range(len(batches)) for rank in range(ranks)]
        assert all(smallest <= len(shard) <= (largest or rows) for shard in shards)
        assert len(set(np.concatenate(shards))) == sum(map(len, shards)) == rows - batches.dropped
        assert batches.dropped == (rows % (4 * ranks) if largest else 0)


RANDOM = np.column_stack([np.random.default_rng(0).normal(size=(12, 2)).round(4), np.arange(12) % 3])
LINES = [f"{a},{b},{y:.0f}" for a, b, y in RANDOM]


@pytest.fixture
def read(tmp_path):
    """`read(content)` opens a file that holds these bytes, this text or these lines."""

    def opened(content, chosen=None, name="data.csv", expected=None, earlier=None, **options):
        content = "".join(f"{line}\n" for line in content) if isinstance(content, list) else content
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return open_dataset([tmp_path / name], expected or signature(), chosen or {}, CsvOptions(**options), earlier)

    return opened


def assert_rows(dataset, rows=RANDOM):
    batch = dataset.batch(np.arange(len(dataset)))
    np.testing.assert_array_equal(batch["x"], np.asarray(rows)[:, :2].astype(np.float32), strict=True)
    np.testing.assert_array_equal(batch["target"], np.asarray(rows)[:, 2])


def warnings_of(dataset):
    return [note.partition(": ")[2].partition(": ")[2] for note in dataset.notes if note.startswith("Warning")]


@pytest.mark.parametrize("encoding", "utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 cp1252".split())
@pytest.mark.parametrize("repeats", [1, 1200])
def test_encodings(read, encoding, repeats):
    text = "Größe;Preis €;label;Ort\n" + f"1\xa0234,5;2;1;{'éàü' * 9}\n" * repeats
    dataset = read(text.encode(encoding))
    assert dataset.columns["x"] == ["Größe", "Preis €"]
    assert_rows(dataset, [[1234.5, 2, 1]] * repeats)


def test_text_that_starts_as_ascii_goes_on_as_utf8_and_other_code_pages_keep_their_numbers(read):
    padded = ["a,b,y,note", *["1,2,0," + "z" * 1000] * 70, "\N{MINUS SIGN}1,2,1,"]
    assert_rows(read(padded), [[1, 2, 0]] * 70 + [[-1, 2, 1]])
    for header, encoding in (("身長,体重,y", "shift_jis"), ("Ширина,Глубина,y", "cp1251")):
        assert_rows(read("\n".join([header, *LINES]).encode(encoding)))


@pytest.mark.parametrize(
    ("options", "chosen"),
    [
        ({}, {"target": "3"}),
        ({"fmt": "%9.4f", "newline": "\r\n"}, {"target": "3"}),
        ({"header": "run 7 of 9, seed 1", "footer": "12 rows"}, {"target": "3"}),
        ({"header": "made on day 3\nu v label"}, {}),
        ({"header": "u,v,label"}, {}),
        ({"header": "u v label", "comments": ""}, {}),
        ({"header": "u,v,label", "delimiter": ",", "footer": "the end, at last"}, {}),
        ({"header": "u, v, label", "delimiter": ", "}, {}),
        ({"delimiter": "\t"}, {"target": "3"}),
    ],
)
def test_savetxt(read, options, chosen):
    np.savetxt(text := io.StringIO(), RANDOM, **options)
    assert_rows(read(text.getvalue(), chosen, "data.txt"))


@pytest.mark.parametrize("delimiter", [",", ";"])
@pytest.mark.parametrize("strays", [[0], [1], [5], [11], [3, 4], [0, 1], [2, 9]])
@pytest.mark.parametrize("form", ["{note},{row}", "{row},{note}"])
def test_a_stray_quote_loses_no_rows(read, delimiter, strays, form):
    notes = ['"best' if n in strays else "ok" for n in range(13)]
    lines = [form.format(note=note, row=row) for note, row in zip(notes, ["a,b,y", *LINES], strict=True)]
    lines = [line.replace(",", delimiter) for line in lines]
    with pytest.raises(InputError, match=f"row {strays[0] + 1}: a quote.*--no-quotes"):
        read(lines)
    assert_rows(read(lines, quotes=False))


def test_a_cell_that_holds_rows_can_be_meant(read):
    lines = ["a,b,y,note", '1,2,0,"was:', '3,4,1,old"', "5,6,2,"]
    with pytest.raises(InputError, match="pass --quotes"):
        read(lines)
    assert_rows(read(lines, quotes=True), [[1, 2, 0], [5, 6, 2]])


SUMS = "{:.2f},{:.2f},{:.0f}".format(*RANDOM.sum(0))


@pytest.mark.parametrize(
    ("position", "row"),
    [(12, f"Total,{SUMS}"), (12, f",{SUMS}"), (0, f"Yhteensä,{SUMS}"), (4, "North total,1,1,3"), (12, "Mean:,0,0,1")],
)
def test_a_row_of_totals_is_a_doubt(read, position, row):
    lines = [f"n{number},{line}" for number, line in enumerate(LINES)]
    lines.insert(position, row)
    with pytest.raises(InputError, match=f"row {position + 2} looks like a row of totals.*--keep-totals"):
        read(["name,a,b,y", *lines])
    assert len(read(["name,a,b,y", *lines], keep_totals=True)) == 13


def test_a_category_is_no_row_of_totals(read):
    assert_rows(read(["grade,a,b,y", *(f"{('good', 'average')[n % 2]},{line}" for n, line in enumerate(LINES))]))


@pytest.mark.parametrize("first", ["0,1,0", "1,2,3", "2021,2022,2023", "5,17,8", "0,0,0", "1.5,oops,0"])
def test_a_first_row_that_may_be_names_is_a_doubt(read, first):
    with pytest.raises(InputError, match=r"row 1: cannot tell.*--header or --no-header"):
        read([first, *LINES], {"target": "3"})
    if first != "1,2,3":
        assert_rows(read([first, *LINES], {"target": "3"}, header=True))
    if "oops" not in first:
        assert_rows(read([first, *LINES], {"target": "3"}, header=False), [json.loads(f"[{first}]"), *RANDOM])


def test_numbers_as_names(read):
    dataset = read(["0,1,2", *LINES[:6], "0,1,2", *LINES[6:]], {"target": "2"})
    assert_rows(dataset)
    assert "--no-header" in warnings_of(dataset)[0] and "repeat the header: 8" in warnings_of(dataset)[1]
    assert_rows(read(["0,1,2", "4,4,0", "0,1,2"], {"target": "2"}, header=True), [[4, 4, 0], [0, 1, 2]])
    with pytest.raises(InputError, match=r"row 2.*second row of names"):
        read(["x,x,y", "0,1,0", *LINES])


@pytest.mark.parametrize("first", ["n,nan,2,0", "n,,2,0", "n,1,2,"])
def test_an_incomplete_first_example_is_no_title(read, first):
    with pytest.raises(InputError, match="row 1, column"):
        read([first, *(f"n,{line}" for line in LINES)], {"target": "4"})


def test_what_is_taken_and_what_is_left_out_is_told(read, tmp_path):
    lines = ["Survey", "", "id,x1,x0,label", "1,2,3,0", ",,,", "# checked", "id,x1,x0,label", "2,5,6,1"]
    assert [note.replace(f"{tmp_path}/", "") for note in read(lines).notes] == [
        "The input 'x' takes 2 columns of data.csv, in this order: 'x0', 'x1'.",
        "The input 'target' takes the column 'label' of data.csv.",
        "No input takes these columns of data.csv: 'id'.",
        "Warning: data.csv: left out the rows above the table: 1.",
        "Warning: data.csv: left out the rows with empty cells only: 5.",
        "Warning: data.csv: left out the rows that are comments: 6.",
        "Warning: data.csv: left out the rows that repeat the header: 7.",
    ]


def inputs(**tensors):
    return Signature(tuple(Parameter(key, Leaf(key)) for key in tensors), tensors, {"batch": Dim(1, 4)})


def test_a_column_feeds_two_inputs_only_when_asked(read, tmp_path):
    scalar = TensorType("float32", ("batch",))
    with pytest.raises(InputError, match=r"'x' would feed both.*--map"):
        read("x,z\n1,2\n", expected=inputs(**{"left.x": scalar, "right.x": scalar}))
    with pytest.raises(InputError, match="'x' would feed both"):
        read("x,z\n1,2\n", {"target": "x"}, expected=signature(1))
    both = read("x,z\n1,2\n", {"x": "x", "target": "x"}, expected=signature(1))
    assert both.columns == {"x": ["x"], "target": ["x"]} and "more than one input" in warnings_of(both)[0]
    np.savez(tmp_path / "ids.npz", ids=Y)
    assert (
        len(open_dataset([tmp_path / "ids.npz"], inputs(ids=scalar, labels=scalar), {"labels": "ids"}, CsvOptions()))
        == 3
    )
    with pytest.raises(InputError, match="'ids' would feed both"):
        open_dataset([tmp_path / "ids.npz"], inputs(ids=scalar, mask=scalar), {"mask": "ids"}, CsvOptions())


def test_an_array_of_one_value_feeds_a_scalar_input(tmp_path):
    np.savez(tmp_path / "data.npz", x=Y, weight=[0.5])
    expected = inputs(x=TensorType("float32", ("batch",)), weight=TensorType("float32", ()))
    batch = open_dataset([tmp_path / "data.npz"], expected, {}, CsvOptions()).batch(np.arange(2))
    np.testing.assert_array_equal(batch["weight"], np.float32(0.5), strict=True)


def test_later_files_follow_the_first_by_name(read):
    earlier = {"x": ["a", "b"], "target": ["label"]}
    assert_rows(read("id,B,y,A\n9,2,0,1\n", earlier=earlier), [[1, 2, 0]])
    assert_rows(read("b,a,label\n2,1,0\n", {"x": "1:2"}, earlier=earlier), [[1, 2, 0]])
    with pytest.raises(InputError, match=r"trained on the columns 'a', 'b'.*'b_cm', 'a'.*--map x="):
        read("b_cm,a,label\n2,1,0\n", earlier=earlier)
    assert "no header" in read("2,1,0\n", {"target": "3"}, earlier=earlier).notes[-1]


def parquet(columns):
    pq.write_table(pa.table(columns), file := io.BytesIO(), row_group_size=2)
    return file.getvalue()


def json_lines(columns):
    return "".join(f"{json.dumps(row)}\n" for row in pa.table(columns).to_pylist()).encode()


@pytest.fixture(params=[parquet, json_lines])
def written(request, monkeypatch):
    """Writes columns in one format, which is then read a row or two at a time."""
    monkeypatch.setattr("trainexport.data.arrow._BLOCK_VALUES", 4)
    monkeypatch.setattr("trainexport.data.arrow._BLOCK_CHARACTERS", 30)
    return request.param


@pytest.mark.parametrize(
    "columns",
    [
        {"a": X[:, 0], "b": X[:, 1], "label": Y},
        {"name": ["p", None, "r"], "y": Y, "x1": X[:, 1], "x0": X[:, 0]},
        {"id": [7, 8, 9], "features": X.tolist(), "label": pa.array(Y).dictionary_encode()},
        {"x": pa.array(X.tolist(), pa.list_(pa.float64(), 2)), "other": X.tolist(), "y": Y[:, None].tolist()},
        {"point": [{"u": u, "v": v} for u, v in X], "label": Y.astype(float), "__index_level_0__": [4, 5, 6]},
    ],
)
def test_parquet_and_json_lines(read, written, columns):
    assert_rows(read(written(columns), name="data"), np.column_stack([X, Y]))


def test_integers_stay_exact(read, written):
    ids = [[2**63 - 1, 1], [2**53 + 1, -(2**62) - 1], [3, 4]]
    expected = inputs(ids=TensorType("int64", ("batch", "length")), image=TensorType("bfloat16", ("batch", "h", "w")))
    images = np.arange(18).reshape(3, 2, 3).tolist()
    batch = read(written({"image": images, "ids": ids}), name="data", expected=expected).batch(np.arange(3))
    assert batch["ids"].tolist() == ids and batch["image"].astype(int).tolist() == images
    assert read(f"a,b,y\n1,2,{2**53 + 1}\n").batch(np.arange(1))["target"].tolist() == [2**53 + 1]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"x": X.tolist(), "y": [0, 1, None]}, "row 3, column 'y': a value is null"),
        ({"x": [[1, 2], [3, 4], [5, None]], "y": Y}, "row 3, column 'x': a value is null"),
        ({"x": [[1, 2], None, [5, 6]], "y": Y}, "row 2, column 'x': a value is null"),
        ({"x": [[1, 2], [3, 4], [5]], "y": Y}, "row 3, column 'x': a list has 1 values.*Pad"),
        ({"x": [[1, 2, 3]] * 3, "y": Y}, r"shape \[rows, 2\]"),
        ({"x": X.tolist(), "y": [0, 1, 2.5]}, "row 3, column 'y': 2.5 does not fit"),
        ({"x": X.tolist(), "y": [0, 1, 2.0**60]}, "row 3, column 'y'.*too large to be exact"),
        ({"x": X.tolist(), "y": ["cat", "dog", "cat"]}, "row 1, column 'y': expected a number.*'cat'"),
        ({"u": X.tolist(), "v": X.tolist(), "y": Y}, "any of 'u', 'v'.*--map"),
    ],
)
def test_a_bad_record_is_named(read, written, columns, message):
    with pytest.raises(InputError, match=message):
        read(written(columns), name="data")


def test_json_lines_as_people_write_them(read, monkeypatch):
    text = '{"a": 1, "b": 2, "y": 0}\r\n\r\n{"y": 1, "b": 2.5, "a": 3, "late": 1}'
    for line, message in [
        ('{"a": 1, "y": 0}', "row 4, column 'b': a value is null or missing"),
        ('{"a": 1, "b": 2', "row 4: expected one whole JSON object"),
        ('{"a": 1, "b": oops}', "row 4: JSON parse error"),
        ('{"a": 1, "b": 2, "y": 0} {"a": 1, "b": 2, "y": 0}', "one object on each"),
    ]:
        with pytest.raises(InputError, match=message):
            read(f"{text}\n{line}", {"x": "a,b"})
    monkeypatch.setattr("trainexport.data.arrow._BLOCK_CHARACTERS", 1)
    for content in (text.encode("utf-8-sig"), text.encode("utf-16"), gzip.compress(text.encode())):
        assert_rows(dataset := read(content), [[1, 2, 0], [3, 2.5, 1]])
        assert "only later rows have: 'late'" in warnings_of(dataset)[0]


def test_without_pyarrow_the_error_names_the_extra(read, written, monkeypatch):
    content = written({"x": X.tolist(), "y": Y})
    monkeypatch.delitem(sys.modules, "trainexport.data.arrow")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InputError, match=r"trainexport\[tables\]"):
        read(content)


def archive(member):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as opened:
        opened.writestr(member, "")
    return file.getvalue()


OTHER_FORMATS = {
    "a JSON array": json.dumps([{"x": [1, 2], "y": 0}] * 3),
    "one JSON document": json.dumps({"x": X.tolist(), "y": [0, 1, 2]}),
    "JSON document": json.dumps({"x": X.tolist()}, indent=2),
    "row 1: expected one whole JSON object": '# made by hand\n{"x": [1, 2], "y": 0}\n',
    "a single line": "1.5," * 100_000,
    "line 2: a single line": "a,b,y\n" + "1.5," * 2_200_000,
    "Excel": archive("xl/workbook.xml"),
    "torch.save": archive("data/data.pkl"),
    "a pickle": pickle.dumps(X),
    "HDF5": b"\x89HDF\r\n\x1a\n" + bytes(100),
    "bzip2": bz2.compress(CLEAN.encode()),
    "XML": "<?xml version='1.0'?>\n<rows/>",
    "LIBSVM": "1 1:0.5 7:2\n0 2:1 3:1\n",
    "binary file": bytes(range(256)) * 4,
    "as Parquet": parquet({"x": Y})[:-20],
    "Cannot read": gzip.compress(CLEAN.encode())[:-12],
}


@pytest.mark.parametrize("name", OTHER_FORMATS)
def test_another_format_is_refused_by_name(read, name):
    with pytest.raises(InputError, match=name):
        read(OTHER_FORMATS[name])
