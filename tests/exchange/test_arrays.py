import tracemalloc
from io import BytesIO

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from ccs_cli.errors import CcsError, FormatError, LimitError
from ccs_cli.exchange.arrays import read_array, write_arrays
from ccs_cli.exchange.text import read_table

TABLE = np.array([[0.5, -2, 0], [1, 0, 1250.25]])


def save_version_73(path, fill):
    """As MATLAB lays it out: HDF5 behind 512 bytes that start with a line of text."""
    with h5py.File(path, "w", userblock_size=512) as file:
        fill(file)
    with open(path, "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")


def dense_73(file):
    file.create_dataset("Phi", data=TABLE.T, compression="gzip").attrs["MATLAB_class"] = np.bytes_(
        "double"
    )
    file.create_dataset("note", data=np.ones((5, 1), "u2")).attrs["MATLAB_class"] = np.bytes_(
        "char"
    )
    file.create_group("#refs#")


def sparse_73(file):
    columns, group = scipy.sparse.csc_array(TABLE), file.create_group("S")
    group.update(data=columns.data, ir=columns.indices.astype("u8"), jc=columns.indptr.astype("u8"))
    group.attrs.update(MATLAB_class=np.bytes_("double"), MATLAB_sparse=np.uint64(2))


SAVERS = {
    "a.npy": lambda path: np.save(path, TABLE),
    "fortran.npy": lambda path: np.save(path, np.asfortranarray(TABLE, ">f4")),
    "no-imaginary-part.npy": lambda path: np.save(path, TABLE + 0j),
    "a.npz": lambda path: np.savez_compressed(path, anything=TABLE, block=33, note="text"),
    "usual.npz": lambda path: np.savez(path, y=TABLE + 1, Phi=TABLE),
    "v4.mat": lambda path: scipy.io.savemat(path, {"A": TABLE}, format="4"),
    "v7.mat": lambda path: scipy.io.savemat(
        path, {"A": TABLE, "B": 33, "note": "text"}, do_compression=True
    ),
    "sparse.mat": lambda path: scipy.io.savemat(path, {"A": scipy.sparse.csc_matrix(TABLE)}),
    "v73.mat": lambda path: save_version_73(path, dense_73),
    "sparse-v73.mat": lambda path: save_version_73(path, sparse_73),
}


@pytest.mark.parametrize("name", SAVERS)
def test_every_kind_of_file_gives_the_same_numbers_and_a_cut_one_none(tmp_path, name):
    path = tmp_path / name
    SAVERS[name](path)
    assert np.array_equal(read_array(path, ["phi"]), TABLE)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2 + 3])
    with pytest.raises(FormatError, match=name):
        read_array(path, ["phi"])


@pytest.mark.parametrize("suffix", [".npz", ".mat"])
def test_one_of_several_arrays_is_picked_by_name(tmp_path, suffix):
    path = tmp_path / f"both{suffix}"
    path.write_bytes(write_arrays({"first": TABLE + 1, "second": TABLE}, suffix))
    assert np.array_equal(read_array(f"{path}:second"), TABLE)
    for source in (path, f"{path}:third"):
        with pytest.raises(FormatError, match="first, second"):
            read_array(source)


@pytest.mark.parametrize(
    "text",
    [
        "0.5,-2,0\n1,0,1250.25",
        "\ufeff0.5, -2, 0,\r\n\r\n1, 0, 1250.25,\r\n,,,\r\n",
        "sep=;\n0,5;−2;0\n1;0;1250,25\n",
        '"0,5",-2,0\n1,0,"1250,25"\n',
        "   5.0e-01  -2.0e+00   0\n   1   0   1.25025e+03\n",
        "Run of Monday\n# gain 3\na\tb\tc\n.5\t-2\tFALSE\nTRUE\t0\t1250.25\n",
        ",0,1,2\n0,0.5,-2,0\n1,1,0,1250.25\n",
        "0,1,2\n0.5,-2,0\n1,0,1250.25\n",
        '"","V1","V2","V3"\n"1",0.5,-2,0\n"2",1,0,1250.25\n',
    ],
)
def test_text_as_people_save_it(text):
    assert np.array_equal(read_table(BytesIO(text.encode())), TABLE)


@given(
    arrays(float, array_shapes(min_dims=2, max_dims=2), elements=st.floats(-1e30, 1e30)),
    st.sampled_from(",;\t "),
)
def test_what_numpy_writes_as_text_is_read_exactly(table, separator):
    np.savetxt(stream := BytesIO(), table, delimiter=separator)
    assert np.array_equal(read_table(BytesIO(stream.getvalue())), table)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"1,2,3\n4,5\n", "line 2 has 2 numbers"),
        (b"1,2\n3,NaN\n", r"NaN or infinity at \(2, 2\)"),
        (b"#DIV/0!,2\n3,4\n", "line 1, column 1"),
        (b"n/a\n3\n", "line 1, column 1"),
        (b"1,,3\n", "column 2"),
        (b"1+2i,3\n", "is complex"),
        (b"1,234;5\n", "thousands"),
        (b"1,5;1.234\n", "thousands"),
        ("1,2\n".encode("utf-16"), "UTF-8"),
        (b"", "no plain numbers"),
        (b"# Created by Octave 9\n1 2\n", "-v7"),
    ],
)
def test_text_that_is_wrong_or_ambiguous_names_the_cause(tmp_path, data, cause):
    (tmp_path / "a.csv").write_bytes(data)
    with pytest.raises(FormatError, match=cause):
        read_array(tmp_path / "a.csv")


def test_pickles_and_complex_numbers_are_refused(tmp_path):
    np.save(tmp_path / "ragged.npy", np.array([[1], [1, 2]], object))
    pairs = np.ones((2, 2), [("real", "f8"), ("imag", "f8")])
    save_version_73(tmp_path / "pairs.mat", lambda file: file.create_dataset("A", data=pairs))
    for source, cause in (("ragged.npy", "differ in length"), ("pairs.mat", "are complex")):
        with pytest.raises(FormatError, match=cause):
            read_array(tmp_path / source)
    with pytest.raises(CcsError, match="not an array"):
        read_array([[1], [1, 2]])


def test_a_huge_array_is_refused_by_its_header(tmp_path):
    shape = (10**6, 10**6)
    with open(tmp_path / "a.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f8", "fortran_order": False, "shape": shape}
        )
    save_version_73(
        tmp_path / "a.mat", lambda file: file.create_dataset("A", shape, "f8", chunks=(9, 9))
    )
    scipy.io.savemat(tmp_path / "sparse.mat", {"A": scipy.sparse.csc_matrix((10**6, 10**4))})
    for name in ("a.npy", "a.mat", "sparse.mat"):
        with pytest.raises(LimitError):
            read_array(tmp_path / name)


def sparse_with(name, **dataset):
    def fill(file):
        sparse_73(file)
        del file["S"][name]
        file["S"].create_dataset(name, **dataset)

    return fill


WIDE = np.dtype(("f8", (1000, 100)))
SPACED = np.dtype({"names": ["real", "imag"], "formats": ["f8", "f8"], "itemsize": 800_000})
SWOLLEN = {
    "an array type": lambda file: file.create_dataset("A", (5, 5), WIDE),
    "arrays as complex parts": lambda file: file.create_dataset(
        "A", (5, 5), [("real", WIDE), ("imag", WIDE)]
    ),
    "padded pairs": lambda file: file.create_dataset("A", (5, 5), SPACED),
    "long strings": lambda file: file.create_dataset("A", (5, 5), "S800000"),
    "huge chunks": lambda file: file.create_dataset(
        "A", (5, 5), "f8", maxshape=(None, None), chunks=(9000, 9000)
    ),
    "sparse values": sparse_with("data", shape=(4,), dtype=WIDE),
    "sparse rows": sparse_with("ir", shape=(4,), dtype=WIDE),
    "sparse columns": sparse_with("jc", shape=(4, 10**6), dtype="u8"),
}


@pytest.mark.parametrize("kind", SWOLLEN)
def test_a_tiny_matlab_file_cannot_take_much_memory(tmp_path, kind):
    save_version_73(tmp_path / "a.mat", SWOLLEN[kind])
    tracemalloc.start()
    try:
        with pytest.raises(FormatError, match=r"no array of numbers|does not fit|chunks"):
            read_array(tmp_path / "a.mat")
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
