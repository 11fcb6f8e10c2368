"""Rows as text. What users named stays text in every format."""

import csv
import json
import math
import re
from collections.abc import Callable, Sequence
from io import StringIO
from typing import Any

from ccs_cli.bench.rows import Row

# key -> heading, number format
_COLUMNS = {
    "dataset": ("data set", ""),
    "image": ("image", ""),
    "method": ("method", ""),
    "target": ("target", ""),
    "ratio": ("ratio", ".4f"),
    "bpp": ("bpp", ".3f"),
    "psnr": ("PSNR", ".2f"),
    "ssim": ("SSIM", ".4f"),
    "published_psnr": ("published PSNR", ".2f"),
    "published_ssim": ("published SSIM", ".4f"),
    "encode_seconds": ("encode s", ".3f"),
    "decode_seconds": ("decode s", ".3f"),
    "parameters": ("parameters", ","),
    "multiply_adds": ("mult-adds per px", ","),
    "stage": ("stage", ""),
    "seconds": ("seconds", ".3f"),
    "peer": ("peer", ""),
    "peer_seconds": ("peer seconds", ".3f"),
    "relative": ("time / peer", ".3f"),
    "matrix_share": ("of matrix rate", ".0%"),
}
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}", "\n": " "}
_LATEX |= {character: "\\" + character for character in "&%$#_{}"}


def cells(rows: Sequence[Row]) -> list[list[str]]:
    """Headings, then a line per row. Columns that are empty throughout are left out."""
    keys = [key for key in _COLUMNS if any(row.get(key) is not None or (key == "psnr" and key in row) for row in rows)]

    def text(row: Row, key: str) -> str:
        if row.get(key) is None:
            return "absent" if key == "psnr" else ""
        return format(row[key], _COLUMNS[key][1])

    return [[_COLUMNS[key][0] for key in keys], *([text(row, key) for key in keys] for row in rows)]


def caption(rows: Sequence[Row]) -> str:
    row = rows[0]
    parts = [f"{row['protocol']} protocol, scored on {row['planes']}"] if "protocol" in row else []
    parts += [f"{name} {row[name]:g}" for name in ("step", "noise") if row.get(name)]
    parts += ["HDF5's own bytes not counted"] * bool(row.get("payload_only"))
    parts += [f"{row['dtype']} at {row['matrix_rate'] / 1e9:.0f} G multiply-adds/s"] if "matrix_rate" in row else []
    return "; ".join([*parts, row["device"]])


def to_json(rows: Sequence[Row]) -> str:
    """The infinite PSNR of identical images becomes null, since JSON has no infinity."""
    finite = [{key: None if value == math.inf else value for key, value in row.items()} for row in rows]
    return "[\n" + ",\n".join(map(json.dumps, finite)) + "\n]\n"


def to_csv(rows: Sequence[Row]) -> str:
    def inert(value: Any) -> Any:  # a spreadsheet would run these as formulas
        return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value

    writer = csv.DictWriter(text := StringIO(), list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: inert(value) for key, value in row.items()} for row in rows)
    return text.getvalue()


def to_markdown(rows: Sequence[Row]) -> str:
    lines = [
        [re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", cell).replace("\n", " ") for cell in line] for line in cells(rows)
    ]
    lines.insert(1, ["---"] * len(lines[0]))
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + f"\n{caption(rows)}\n"


def to_latex(rows: Sequence[Row]) -> str:
    table = cells(rows)
    head, *body = (" & ".join(cell.translate(str.maketrans(_LATEX)) for cell in line) + r" \\" for line in table)
    start = rf"\begin{{tabular}}{{{'l' * len(table[0])}}}"
    return "\n".join([f"% {caption(rows)}", start, r"\hline", head, r"\hline", *body, r"\hline", "\\end{tabular}\n"])


WRITERS: dict[str, Callable[[Sequence[Row]], str]] = {
    "json": to_json,
    "csv": to_csv,
    "markdown": to_markdown,
    "latex": to_latex,
}
SUFFIXES = {".json": "json", ".csv": "csv", ".md": "markdown", ".tex": "latex"}
