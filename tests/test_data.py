import gzip
import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import save_file

from trainexport import InputError
from trainexport.artifact.signature import Dim, Leaf, Parameter, Signature, TensorType
from trainexport.data.batches import Batches
from trainexport.data.dataset import open_dataset


def signature(width=2, smallest=1, largest=None):
    tensors = {"x": TensorType("float32", ("batch", width)), "target": TensorType("int64", ("batch",))}
    parameters = tuple(Parameter(key, Leaf(key)) for key in tensors)
    return Signature(parameters, tensors, {"batch": Dim(smallest, 4, largest)}, target="target")


X, Y = np.array([[1.5, -2.25], [1234.5, 4e-3], [0.0, 7.0]]), np.array([0, 2, 1], np.int32)
CLEAN = "a,b,label\n1.5,-2.25,0\n1234.5,4e-3,2\n0,7,1\n"


def assert_clean(*paths, chosen=None, decimal=None):
    dataset = open_dataset(paths, signature(), chosen or {}, decimal)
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
    ],
)
def test_a_doubtful_table_is_refused_with_its_place(text, message, tmp_path):
    (tmp_path / "data.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        open_dataset([tmp_path / "data.csv"], signature(), {})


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
        ({"x": X, "y": np.array(list("abc"))}, "cannot convert"),
    ]:
        np.savez(tmp_path / "bad.npz", **arrays)
        with pytest.raises(InputError, match=message):
            open_dataset([tmp_path / "bad.npz"], signature(), {})


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_large_file_is_never_loaded_whole(save, tmp_path):
    save(tmp_path / "large.npz", x=np.ones((20_000, 1000)), y=np.zeros(20_000, int))
    tracemalloc.start()
    batch = open_dataset([tmp_path / "large.npz"], signature(1000), {}).batch(np.arange(19_968, 20_000))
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
