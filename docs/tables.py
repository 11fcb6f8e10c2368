"""Rewrites the tables in results.md from the files in results/. Run: python docs/tables.py"""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ccs_cli.bench.paper_table import paper_table
from ccs_cli.bench.rows import bd_rate
from ccs_cli.bench.tables import to_markdown

DOCS = Path(__file__).parent
RATIOS = ("1/64", "1/32", "1/16", "1/8", "1/4", "1/2")
SET11_RATIOS = ("1/100", "1/25", "1/10", "1/4", "3/10", "1/2")
CODECS = {"jpeg": "JPEG", "webp": "WebP", "avif-psnr": "`avif-psnr`"}  # the rivals in PSNR
Row = dict[str, Any]


def rows(pattern: str) -> list[Row]:
    """All rows of the result files that match."""
    return [
        row
        for path in sorted(DOCS.glob(f"results/{pattern}.json"))
        for row in json.loads(path.read_text())
    ]


def cell(found: Sequence[Row], key: str = "psnr", **wanted: Any) -> Any:
    """The value of `key` in the first row that has one and holds all of `wanted`."""
    return next(
        (row[key] for row in found if row[key] is not None and wanted.items() <= row.items()), None
    )


def distinct(found: Sequence[Row], *keys: str) -> list[tuple[Any, ...]]:
    """Each combination of `keys` among the rows that have scores, in the order of the files."""
    return list(
        dict.fromkeys(tuple(row[key] for key in keys) for row in found if not row["absent"])
    )


def table(head: Sequence[str], lines: Sequence[Sequence[Any]], digits: int = 2) -> str:
    """Markdown, with `digits` decimals for floats."""

    def text(value: Any) -> str:
        if isinstance(value, float):
            return f"{value:.{digits}f}"
        return "" if value is None else str(value)

    return "".join(
        f"| {' | '.join(map(text, line))} |\n" for line in [head, ["---"] * len(head), *lines]
    )


def by_ratio(pattern: str, targets: Sequence[str], *datasets: str) -> str:
    """What `ccs bench --paper-table` prints, for rows that several runs made."""
    found = [
        row for row in rows(pattern) if row["target"] in targets and row["dataset"] in datasets
    ]
    found.sort(key=lambda row: (datasets.index(row["dataset"]), targets.index(row["target"])))
    return to_markdown(paper_table([row for row in found if not row["absent"]]))


def linear_image() -> str:
    """PSNR with no network."""
    lines = [[row["sensing"], row["target"], row["psnr"]] for row in rows("initial")]
    return table(["Sensing", "Ratio", "Set11"], lines)


def sizes() -> str:
    """Each model's lead over the codecs at equal bytes, for the payload and in brackets for the whole file."""
    found, lines = rows("size-*"), []
    ours = [row for row in found if row["sensing"] != "none"]
    for dataset, method, sensing, target in distinct(
        ours, "dataset", "method", "sensing", "target"
    ):
        here = {"dataset": dataset, "target": target}
        payload, whole = (
            cell(ours, method=method, payload_only=only, **here) for only in (True, False)
        )
        rivals = [cell(found, method=name, **here) for name in CODECS]
        leads = [
            f"{payload - psnr:+.2f} ({whole - psnr:+.2f})" if payload else f"({whole - psnr:+.2f})"
            for psnr in rivals
        ]
        lines.append([dataset, method, sensing, target, payload, whole, *leads])
    head = [
        "Set",
        "Method",
        "Sensing",
        "Size",
        "Payload",
        "Whole file",
        *(f"over {name}" for name in CODECS.values()),
    ]
    return table(head, lines)


def size_ssims() -> str:
    """Luma SSIM of whole files at equal bytes."""
    found = [row for row in rows("size-*") if not row["payload_only"] and row["luma_ssim"]]
    targets = [target for (target,) in distinct(found, "target")]
    lines = [
        [
            dataset,
            method,
            sensing,
            *(cell(found, "luma_ssim", dataset=dataset, method=method, target=t) for t in targets),
        ]
        for dataset, method, sensing in distinct(found, "dataset", "method", "sensing")
    ]
    return table(["Set", "Method", "Sensing", *targets], lines, 4)


def bd_rates() -> str:
    """Of whole files, against each codec."""
    found, lines = [row for row in rows("size-*") if not row["payload_only"]], []

    def curve(dataset: str, method: str) -> list[tuple[float, float]]:
        return [
            (row["bpp"], row["psnr"])
            for row in found
            if (row["dataset"], row["method"]) == (dataset, method)
        ]

    for dataset, method, sensing in distinct(found, "dataset", "method", "sensing"):
        if sensing != "none":
            rates = [bd_rate(curve(dataset, method), curve(dataset, name)) for name in CODECS]
            lines.append(
                [
                    dataset,
                    method,
                    sensing,
                    *(None if rate is None else f"{rate:+.1%}" for rate in rates),
                ]
            )
    return table(
        ["Set", "Method", "Sensing", *(f"against {name}" for name in CODECS.values())], lines
    )


def default_step() -> str:
    """What rounding costs, and the bits that it leaves."""
    plain, packed, lines = rows("native-*"), rows("default-step-luma*"), []
    for method, sensing in distinct(packed, "method", "sensing"):
        here = [{"dataset": "set14", "method": method, "target": target} for target in RATIOS]
        lines.append(
            [
                method,
                sensing,
                "cost in dB",
                *(cell(plain, **at) - cell(packed, **at) for at in here),
            ]
        )
        lines.append(
            [method, sensing, "bits per pixel", *(cell(packed, "bpp", **at) for at in here)]
        )
    return table(["Method", "Sensing", "Set14, luma", *RATIOS], lines)


def colour_files(pattern: str, metric: str, heading: str, digits: int) -> str:
    """A line per row, for files beside the codecs at their size."""
    lines = [
        [
            row["method"],
            row["sensing"],
            row["target"],
            row["bpp"],
            row["psnr"],
            f"{row[metric]:.{digits}f}",
        ]
        for row in rows(pattern)
    ]
    return table(["Set14, RGB", "Sensing", "Target", "bits per pixel", "PSNR", heading], lines)


def by_eye() -> str:
    """SSIMULACRA 2 and PSNR at equal bytes."""
    found = rows("eye-*")
    methods = [method for (method,) in distinct(found, "method")]

    def both(**at: str) -> str:
        return f"{cell(found, 'ssimulacra2', **at):.1f} / {cell(found, **at):.2f}"

    lines = [
        [
            dataset,
            target,
            *(both(dataset=dataset, target=target, method=method) for method in methods),
        ]
        for dataset, target in distinct(found, "dataset", "target")
    ]
    return table(["Set", "Size", *methods], lines)


def by_method(pattern: str) -> str:
    """A line per row."""
    lines = [
        [
            row["method"].removesuffix(".safetensors"),
            row["sensing"],
            row["psnr"],
            f"{row['ssim']:.4f}",
        ]
        for row in rows(pattern)
    ]
    return table(["Method", "Sensing", "PSNR", "SSIM"], lines)


def noise(pattern: str) -> str:
    """PSNR for each sigma."""
    found = rows(pattern)
    sigmas = sorted({row["noise"] for row in found})
    lines = [
        [
            name.removesuffix(".safetensors"),
            sensing,
            *(cell(found, method=name, noise=sigma) for sigma in sigmas),
        ]
        for name, sensing in distinct(found, "method", "sensing")
    ]
    return table(["Network", "Sensing", *(f"sigma {sigma:g}" for sigma in sigmas)], lines)


def speed() -> str:
    """The rows of `ccs bench --speed`."""
    found, lines = rows("speed"), []
    for row in found:
        share = row["matrix_share"] and f"{row['matrix_share']:.0%}"
        lines.append(
            [*(row[key] for key in ("stage", "seconds", "peer", "peer_seconds", "relative")), share]
        )
    first = found[0]
    rate = f"\nThe matrix rate was {first['matrix_rate'] / 1e9:.0f} G multiply-adds per second in {first['dtype']}.\n"
    return (
        table(
            ["Stage", "Seconds", "Peer", "Peer's seconds", "Time / peer", "Of the matrix rate"],
            lines,
            3,
        )
        + rate
    )


TABLES: dict[str, Callable[[], str]] = {
    "paper": lambda: by_ratio("paper-*", RATIOS, "set5", "set14", "bsds100"),
    "native": lambda: by_ratio("native-*", RATIOS, "set5", "set14"),
    "set11-sixteenth": lambda: by_ratio("native-*", ["1/16"], "set11"),
    "set11": lambda: by_ratio("native-*", SET11_RATIOS, "set11"),
    "initial": linear_image,
    "sizes": sizes,
    "size-ssim": size_ssims,
    "bd-rates": bd_rates,
    "default-step": default_step,
    "colour-file": lambda: colour_files("default-step-rgb", "luma_ssim", "luma SSIM", 4),
    "default-file": lambda: colour_files("default-quality", "ssimulacra2", "SSIMULACRA 2", 1),
    "eye": by_eye,
    "urban100": lambda: by_method("urban100"),
    "matrix": lambda: by_method("matrix-*"),
    "walsh": lambda: by_method("walsh"),
    "noise": lambda: noise("noise"),
    "ablation-mrccsnet": lambda: by_method("ablation-mrccsnet"),
    "ablation-multirate": lambda: noise("ablation-multirate-*"),
    "speed": speed,
}


def rewritten(page: str) -> str:
    """`page` with fresh text between each <!-- table NAME --> and the next <!-- end -->."""
    return re.sub(
        r"(<!-- table (\S+) -->\n).*?(<!-- end -->)",
        lambda m: f"{m[1]}{TABLES[m[2]]()}\n{m[3]}",
        page,
        flags=re.S,
    )


if __name__ == "__main__":
    path = DOCS / "results.md"
    path.write_text(rewritten(path.read_text("utf-8")), "utf-8")
