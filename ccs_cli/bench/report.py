"""A comparison as one self-contained web page with a before/after slider."""

from base64 import b64encode
from html import escape
from importlib.resources import files
from io import BytesIO
from string import Template

import numpy as np

from ccs_cli.bench.compare import Comparison
from ccs_cli.bench.sheet import as_pillow, summary
from ccs_cli.bench.tables import caption, cells


def _embedded(levels: np.ndarray) -> str:
    as_pillow(levels).save(png := BytesIO(), "png")
    return "data:image/png;base64," + b64encode(png.getvalue()).decode()


def write_report(comparison: Comparison) -> bytes:
    shown = [(f"{comparison.name} (original)", comparison.reference)]
    shown += [(f"{row['method']}: {summary(row)}", image) for row, image in comparison.entries if image is not None]
    head, *body = cells([entry.row for entry in comparison.entries])

    def line(tag: str, texts: list[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts) + "</tr>"

    page = Template(files(__package__).joinpath("report.html").read_text("utf-8")).substitute(
        title=escape(comparison.name),
        caption=escape(caption(comparison.rows)),
        options="".join(f'<option data-image="{_embedded(image)}">{escape(label)}</option>' for label, image in shown),
        table=line("th", head) + "".join(line("td", texts) for texts in body),
        width=comparison.reference.shape[1],
    )
    return page.encode(errors="replace")
