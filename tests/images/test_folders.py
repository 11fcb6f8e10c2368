from pathlib import Path

from image_files import saved, tiff


def test_a_folder_is_taken_by_content_and_the_rest_is_counted(ccs_here, small):
    small = small[:16, :16]
    images = dict.fromkeys(
        ["a.tif", "b.stk", "c.ome.btf", "deep/d.lsm", "scan.001", "scan.002"], tiff(small)
    )
    images |= {"e.dib": saved(small, "bmp"), "f.raster": saved(small, "ppm")}
    others = {
        "a.NEF": tiff(small),
        "a.tif.ovr": tiff(small),
        "._a.tif": b"",
        "x.txt": b"P1 was dry",
        "y.txt": b"",
    }
    for name, data in (images | others).items():
        Path("lab", name).parent.mkdir(parents=True, exist_ok=True)
        Path("lab", name).write_bytes(data)
    messages = ccs_here("encode", "-r", "lab", "-o", "out").err
    written = {
        path.relative_to("out").as_posix().removesuffix(".ccs")
        for path in Path("out").rglob("*.ccs")
    }
    assert written == {"a", "b", "c.ome", "deep/d", "scan.001", "scan.002", "e", "f"}
    summary = messages.splitlines()[-1]
    assert summary == "ccs: 5 other files passed over (.txt: 2, hidden: 1, .nef: 1, .ovr: 1)"
    assert "passed over" not in ccs_here("decode", "-r", "out", "-o", "back", "--initial").err
    assert not ccs_here("encode", "-r", "lab", "-o", "out", "--skip-existing", "-q").err
