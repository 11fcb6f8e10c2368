import struct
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
from safetensors.numpy import save_file

from ccs_cli.errors import CcsError, FormatError, LimitError
from ccs_cli.exchange.arrays import read_array, write_arrays
from ccs_cli.exchange.text import read_table
from ccs_cli.limits import MAX_PAGES, MAX_PIXELS, check_sizes

TABLE = np.array([[0.5, -2, 0], [1, 0, 1250.25]])


def save_version_73(path, fill):
    """As MATLAB lays it out: HDF5 behind 512 bytes that start with a line of text."""
    with h5py.File(path, "w", userblock_size=512) as file:
        fill(file)
    with open(path, "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")


def dense_73(file):
    file.create_dataset("Phi", data=TABLE.T, compression="gzip")
    file["Phi"].attrs["MATLAB_class"] = np.bytes_("double")
    file["note"] = np.ones((5, 1), "u2")
    file["note"].attrs["MATLAB_class"] = np.bytes_("char")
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
        (b"n/a\n3\n", r"empty cell, NaN or infinity at \(1, 1\)"),
        (b"1,,3\n", r"empty cell, NaN or infinity at \(1, 2\)"),
        (b"1,2\n3,4\n5,6,7\n", "line 1 has 2 numbers"),
        (b"overflow,2\n3,4\n5,6\n", "line 1, column 1"),
        (b"1.5V\n2\n3\n", "line 1"),
        (b"1.5 V\n950 mV\n", "line 2 is in mV"),
        (b"a,1\nb,2\nTotal,3\n", "line 3 is a Total"),
        (b"volts\n0,51\n0,05\n", "'0,05' may be one number or two"),
        (b"n,value\n0,1.5 mV\n1,1.7 mV\n", "line 2, column 2"),
        (b"a,1\nb,2\nTIMEOUT\nc,3\n", "line 3"),
        (b"1\n2\nTIMEOUT\n3\n", "line 3, column 1"),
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


def labview(separator, *segments):
    """A LabVIEW Measurement file, in which each segment repeats its settings and headings."""
    lines = ["LabVIEW Measurement|", "Writer_Version|2", "Date|2027/01/02", "***End_of_Header***|"]
    for segment in segments:
        lines += ["|", "Channels|3|||", "X0|0|0|0|", "***End_of_Header***||||", *segment]
    return "\r\n".join(lines).replace("|", separator)


HEADINGS = "X_Value|a|b|c|Comment"
INSTRUMENTS = {
    "LabVIEW": labview("\t", [HEADINGS, "|0,5|-2|0", "|1|0|1250,25"]),
    "LabVIEW, two segments": labview(
        ",", [HEADINGS, "0.0|0.5|-2|0|lamp on"], [HEADINGS, "0.1|1|0|1250.25"]
    ),
    "LabVIEW, a time for each channel": labview(
        "\t", ["X_Value|a|X_Value|b|X_Value|c|Comment", "0|.5|0|-2|0|0", "1|1|1|0|1|1250.25"]
    ),
    "words around": "detector,a,b,c,state\nleft,0.5,-2,0,ok\nleft,1,0,1250.25,\n",
    "settings above": "Model,DS1054\nRate,1000\n\na,b,c\nV,V,V\n0.5,-2,0\n1,0,1250.25\n",
    "time stamps": "Interval,1\ntime,a,b,c\n"
    "2027-01-02 12:00:00,0.5,-2,0\n2027-01-02 12:00:01,1,0,1250.25\n",
    "dates and times": "day;clock;a;b;c\n2.1.2027;9:00;0,5;-2;0\n2.1.2027;9:01;1;0;1250,25\n",
    "another separator in a word": "side,a,b,c\nleft; top,0.5,-2,0\nleft,1,0,1250.25\n",
    "months by name": "day,a,b,c\n2 Jan 2027,0.5,-2,0\n3 Jan 2027,1,0,1250.25\n",
    "an unused column": "a,note,b,c\n0.5,,-2,0\n1,,0,1250.25\n",
    "numpy's header": "# a b c\n0.5 -2 0\n1 0 1250.25\n",
}


@pytest.mark.parametrize("kind", INSTRUMENTS)
def test_an_instruments_file_gives_its_numbers_or_one_column(tmp_path, kind):
    path = tmp_path / "run 12:30.txt"
    path.write_bytes(INSTRUMENTS[kind].encode())
    assert np.array_equal(read_array(path), TABLE)
    assert np.array_equal(read_array(f"{path}:b"), TABLE[:, 1:2])


def test_a_spectrometers_wavelengths_are_within_the_limit_of_pages():
    check_sizes([(16, 16)] * 16384, MAX_PIXELS)
    with pytest.raises(LimitError, match="pages"):
        check_sizes([(16, 16)] * (MAX_PAGES + 1), MAX_PIXELS)


def test_headings_may_be_wavelengths():
    text = b"pattern,400,410,420\n0,0.5,-2,0\n1,1,0,1250.25\n"
    assert np.array_equal(read_table(BytesIO(text))[:, 1:], TABLE)
    assert np.array_equal(read_table(BytesIO(text), "410"), TABLE[:, 1:2])


def test_a_column_is_picked_by_heading_or_number_and_never_by_guess(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text("CH1:V,x,x,gain\n1,2,3,10 dB\n4,5,6,10 dB\n")
    assert read_array(f"{path}:CH1:V").tolist() == [[1], [4]]
    assert read_array(f"{path}:3").tolist() == [[3], [6]]
    for name, cause in (("x", "several"), ("y", "CH1:V, x, x, gain"), ("5", "from 1 to 4")):
        with pytest.raises(FormatError, match=cause):
            read_array(f"{path}:{name}")
    path.write_text("time (s) left right\n0 1 2\n1 3 4\n")
    with pytest.raises(FormatError, match="from 1 to 3"):
        read_array(f"{path}:left")


@pytest.mark.parametrize("absent", ["", "n/a", "NA", "#N/A", "null", "NaN"])
@pytest.mark.parametrize(
    "layout", ["name,volts,state\na,{},x\nb,{},x\nc,{},x\n", "{},{},{},4\n", '"{}"\n"{}"\n"{}"\n']
)
@pytest.mark.parametrize("place", [1, 2])
def test_a_reading_that_was_not_taken_keeps_its_place(absent, layout, place):
    cells = [absent if index == place else index for index in range(3)]
    expected = [np.nan if index == place else index for index in range(3)]
    table = read_table(BytesIO(layout.format(*cells).encode()))
    np.testing.assert_array_equal(table.ravel()[:3], expected)


def test_a_first_reading_that_was_not_taken_is_no_heading():
    table = read_table(BytesIO(b"side,volts\nleft,\nleft,2\nleft,3\n"))
    np.testing.assert_array_equal(table.ravel(), [np.nan, 2, 3])


def matlab_object():
    """A variable of class 17, which MATLAB writes for a string, a table or any other object."""

    def element(kind, body):
        return struct.pack("<II", kind, len(body)) + body + bytes(-len(body) % 8)

    flags = element(6, struct.pack("<II", 17, 0))
    names = b"".join(element(1, name) for name in (b"title", b"MCOS", b"string"))
    return element(14, flags + names + element(14, b""))


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("object_first", [False, True])
def test_an_object_in_a_workspace_is_passed_over(tmp_path, compressed, object_first):
    scipy.io.savemat(stream := BytesIO(), {"y": TABLE}, do_compression=compressed)
    header, variable = stream.getvalue()[:128], stream.getvalue()[128:]
    variables = matlab_object() + variable if object_first else variable + matlab_object()
    path = tmp_path / "workspace.mat"
    path.write_bytes(header + variables)
    assert np.array_equal(read_array(path), TABLE)
    assert np.array_equal(read_array(f"{path}:y"), TABLE)


def torch():
    """The other tests here also run in an installation for encoding only."""
    return pytest.importorskip("torch")


TENSOR_SAVERS = {
    "checkpoint": lambda path: torch().save({"net": {"phi": torch().ones(2, 3)}, "epoch": 3}, path),
    "tensor": lambda path: torch().save(torch().ones(2, 3), path),
    "older": lambda path: torch().save({}, path, _use_new_zipfile_serialization=False),
    "safetensors": lambda path: save_file({"phi": TABLE}, path),
}


@pytest.mark.parametrize("kind", TENSOR_SAVERS)
def test_a_file_of_tensors_is_called_what_it_is(tmp_path, kind):
    TENSOR_SAVERS[kind](tmp_path / "phi.pth")
    with pytest.raises(FormatError, match=r"torch checkpoint.*--model"):
        read_array(tmp_path / "phi.pth")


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
