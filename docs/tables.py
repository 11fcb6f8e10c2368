"""Rewrites the tables in results.md from the files in results/. Run: python docs/tables.py"""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

DOCS = Path(__file__).parent
RATIOS = ("1/64", "1/32", "1/16", "1/8", "1/4", "1/2")
Row = dict[str, Any]


def rows(pattern: str) -> list[Row]:
    return [row for path in sorted(DOCS.glob(f"results/{pattern}.json")) for row in json.loads(path.read_text())]


def cell(found: Sequence[Row], key: str = "psnr", **wanted: Any) -> Any:
    return next((row[key] for row in found if row[key] is not None and wanted.items() <= row.items()), None)


def table(head: Sequence[str], lines: Sequence[Sequence[Any]], digits: int = 2) -> str:
    def text(value: Any) -> str:
        return "" if value is None else f"{value:.{digits}f}" if isinstance(value, float) else str(value)

    filled = [line for line in lines if any(isinstance(value, float) for value in line)]
    return "".join(f"| {' | '.join(map(text, line))} |\n" for line in [head, ["---"] * len(head), *filled])


def by_ratio(pattern: str, key: str, targets: Sequence[str] = RATIOS) -> str:
    found, lines = rows(pattern), []
    methods = ("multirate", "mrccsnet", "rkccsnet", "csnet", "gsr", "tv", "bcs-spl")
    for dataset in ("set5", "set14", "set11", "bsds100"):
        for method in methods:
            for label, column in ((method, key), (f"*{method}, published*", f"published_{key}")):
                lines.append(
                    [dataset, label, *(cell(found, column, dataset=dataset, method=method, target=t) for t in targets)]
                )
    return table(["Set", "Method", *targets], lines, 2 if key == "psnr" else 4)


def sizes() -> str:
    found, lines = rows("size-*"), []
    for dataset in ("set14", "bsds100"):
        for target in ("0.25 bpp", "0.5 bpp", "1 bpp"):
            ours, whole = (
                cell(found, dataset=dataset, target=target, method="multirate", payload_only=p) for p in (True, False)
            )
            rivals = [cell(found, dataset=dataset, target=target, method=name) for name in ("jpeg", "webp", "avif")]
            lines.append([dataset, target, ours, whole, *(f"{ours - r:+.2f} ({whole - r:+.2f})" for r in rivals)])
    return table(["Set", "Size", "ccs, payload", "ccs, whole file", "over JPEG", "over WebP", "over AVIF"], lines)


def default_step() -> str:
    plain, packed = rows("native-multirate"), rows("default-step-luma")
    costs = [cell(plain, dataset="set14", target=t) - cell(packed, target=t) for t in RATIOS]
    return table(
        ["Set14, luma", *RATIOS],
        [["cost in dB", *costs], ["bits per pixel", *(cell(packed, "bpp", target=t) for t in RATIOS)]],
    )


def colour_file() -> str:
    found = rows("default-step-rgb")
    return table(["Set14, RGB, 1/16", "bits per pixel", "PSNR"], [[r["method"], r["bpp"], r["psnr"]] for r in found])


def noise(pattern: str) -> str:
    found = rows(pattern)
    sigmas, methods = sorted({row["noise"] for row in found}), dict.fromkeys(row["method"] for row in found)
    lines = [
        [name.removesuffix(".safetensors"), *(cell(found, method=name, noise=s) for s in sigmas)] for name in methods
    ]
    return table(["Network", *(f"sigma {sigma:g}" for sigma in sigmas)], lines)


def ablations() -> str:
    lines = [[row["method"].removesuffix(".safetensors"), row["psnr"]] for row in rows("ablation-mrccsnet")]
    return table(["mrccsnet", "PSNR"], lines)


def speed() -> str:
    share = [row["matrix_share"] and f"{row['matrix_share']:.0%}" for row in rows("speed")]
    keys = ("stage", "seconds", "peer", "peer_seconds", "relative")
    lines = [[*(row[key] for key in keys), part] for row, part in zip(rows("speed"), share, strict=True)]
    first = rows("speed")[0]
    rate = f"\nThe matrix rate was {first['matrix_rate'] / 1e9:.0f} G multiply-adds per second in {first['dtype']}.\n"
    return table(["Stage", "Seconds", "Peer", "Peer's seconds", "Time / peer", "Of the matrix rate"], lines, 3) + rate


TABLES: dict[str, Callable[[], str]] = {
    "paper-psnr": lambda: by_ratio("paper-*", "psnr"),
    "paper-ssim": lambda: by_ratio("paper-*", "ssim"),
    "native": lambda: by_ratio("native-*", "psnr", (*RATIOS[:3], "1/10", *RATIOS[3:])),
    "sizes": sizes,
    "default-step": default_step,
    "colour-file": colour_file,
    "noise": lambda: noise("noise-*"),
    "ablation-mrccsnet": ablations,
    "ablation-multirate": lambda: noise("ablation-multirate-*"),
    "speed": speed,
}


def rewritten(page: str) -> str:
    return re.sub(
        r"(<!-- table (\S+) -->\n).*?(<!-- end -->)", lambda m: f"{m[1]}{TABLES[m[2]]()}\n{m[3]}", page, flags=re.S
    )


if __name__ == "__main__":
    path = DOCS / "results.md"
    path.write_text(rewritten(path.read_text("utf-8")), "utf-8")
