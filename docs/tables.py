"""Rewrites the tables in results.md from the files in results/. Run: python docs/tables.py"""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from typing import Any

from ccs_cli.bench.bd_rate import Curve, bd_rate
from ccs_cli.bench.paper_table import paper_table
from ccs_cli.bench.published import published_records
from ccs_cli.bench.records import Record, unique, values_of
from ccs_cli.bench.tables import to_markdown

DOCS = Path(__file__).parent
PAPER_RATIOS = ("1/64", "1/32", "1/16", "1/8", "1/4", "1/2")  # those of the MR-CCSNet paper
SET11_RATIOS = ("1/100", "1/25", "1/10", "1/4", "3/10", "1/2")  # those of most other papers
# The ordinary codecs whose PSNR is compared with ours, and their headings.
CODECS = {"jpeg": "JPEG", "webp": "WebP", "avif-psnr": "`avif-psnr`"}


def load(pattern: str) -> list[Record]:
    """The records of all result files whose names match."""
    paths = sorted(DOCS.glob(f"results/{pattern}.json"))
    return [record for path in paths for record in json.loads(path.read_text())]


def matching(records: Sequence[Record], **wanted: Any) -> list[Record]:
    """The records that have all the `wanted` values."""
    return [record for record in records if wanted.items() <= record.items()]


def look_up(records: Sequence[Record], key: str = "psnr", **wanted: Any) -> Any:
    """The first value of `key` among the records that have the `wanted` values, or None."""
    values = (record[key] for record in matching(records, **wanted))
    return next((value for value in values if value is not None), None)


def combinations(records: Sequence[Record], *keys: str) -> list[tuple[Any, ...]]:
    """Each combination of the values of `keys` among the records that have scores."""
    return unique(tuple(record[key] for key in keys) for record in records if not record["absent"])


def markdown(head: Sequence[str], lines: Sequence[Sequence[Any]], digits: int = 2) -> str:
    """A pipe table, in which floats have `digits` decimals."""

    def text(value: Any) -> str:
        if isinstance(value, float):
            return f"{value:.{digits}f}"
        return "" if value is None else str(value)

    rule = ["---"] * len(head)
    return "".join(f"| {' | '.join(map(text, line))} |\n" for line in [head, rule, *lines])


def by_ratio(pattern: str, targets: Sequence[str], *datasets: str) -> str:
    """What `ccs bench --paper-table` prints, for records that several runs made."""
    scored = matching(load(pattern), absent=None)
    records = []
    for dataset in datasets:
        for target in targets:
            records += matching(scored, dataset=dataset, target=target)
    return to_markdown(paper_table(records))


def linear_image() -> str:
    """PSNR with no network."""
    lines = [[record["sensing"], record["target"], record["psnr"]] for record in load("initial")]
    return markdown(["Sensing", "Ratio", "Set11"], lines)


def sizes() -> str:
    """Each model's lead over the codecs at equal bytes: by payload, and in brackets by file."""
    records = load("size-*")
    ours = [record for record in records if record["sensing"] != "none"]
    lines = []
    for labels in combinations(ours, "dataset", "method", "sensing", "target"):
        dataset, method, _, target = labels
        here = matching(records, dataset=dataset, target=target)
        payload = look_up(here, method=method, payload_only=True)
        whole = look_up(here, method=method, payload_only=False)
        leads = []
        for codec in CODECS:
            theirs = look_up(here, method=codec)
            by_payload = f"{payload - theirs:+.2f} " if payload else ""
            leads.append(f"{by_payload}({whole - theirs:+.2f})")
        lines.append([*labels, payload, whole, *leads])
    over = [f"over {name}" for name in CODECS.values()]
    return markdown(["Set", "Method", "Sensing", "Size", "Payload", "Whole file", *over], lines)


def size_ssims() -> str:
    """Luma SSIM of whole files at equal bytes."""
    records = [each for each in matching(load("size-*"), payload_only=False) if each["luma_ssim"]]
    targets = values_of(records, "target")
    lines = []
    for dataset, method, sensing in combinations(records, "dataset", "method", "sensing"):
        here = matching(records, dataset=dataset, method=method)
        scores = [look_up(here, "luma_ssim", target=target) for target in targets]
        lines.append([dataset, method, sensing, *scores])
    return markdown(["Set", "Method", "Sensing", *targets], lines, digits=4)


def bd_rates() -> str:
    """The BD-rate of whole files against each codec."""
    records = matching(load("size-*"), payload_only=False)

    def curve(dataset: str, method: str) -> Curve:
        points = matching(records, dataset=dataset, method=method)
        return [(point["bpp"], point["psnr"]) for point in points]

    lines = []
    for dataset, method, sensing in combinations(records, "dataset", "method", "sensing"):
        if sensing != "none":
            rates = [bd_rate(curve(dataset, method), curve(dataset, codec)) for codec in CODECS]
            texts = [None if rate is None else f"{rate:+.1%}" for rate in rates]
            lines.append([dataset, method, sensing, *texts])
    against = [f"against {name}" for name in CODECS.values()]
    return markdown(["Set", "Method", "Sensing", *against], lines)


def default_step() -> str:
    """What rounding at the default step costs in PSNR, and the size of the file."""
    unrounded = load("native-*")
    rounded = load("default-step-luma*")
    lines = []
    for method, sensing in combinations(rounded, "method", "sensing"):
        cases = [{"dataset": "set14", "method": method, "target": each} for each in PAPER_RATIOS]
        costs = [look_up(unrounded, **case) - look_up(rounded, **case) for case in cases]
        bits = [look_up(rounded, "bpp", **case) for case in cases]
        lines.append([method, sensing, "cost in dB", *costs])
        lines.append([method, sensing, "bits per pixel", *bits])
    return markdown(["Method", "Sensing", "Set14, luma", *PAPER_RATIOS], lines)


def colour_files(pattern: str, metric: str, heading: str, digits: int) -> str:
    """Files beside the codecs at their size, with one further metric to so many digits."""
    keys = ("method", "sensing", "target", "bpp", "psnr")
    lines = [[*map(each.get, keys), f"{each[metric]:.{digits}f}"] for each in load(pattern)]
    return markdown(["Set14, RGB", "Sensing", "Target", "bits per pixel", "PSNR", heading], lines)


def by_eye() -> str:
    """SSIMULACRA 2 and PSNR at equal bytes."""
    records = load("eye-*")
    methods = values_of(records, "method")

    def both(**case: str) -> str:
        return f"{look_up(records, 'ssimulacra2', **case):.1f} / {look_up(records, **case):.2f}"

    lines = []
    for dataset, target in combinations(records, "dataset", "target"):
        scores = [both(dataset=dataset, target=target, method=method) for method in methods]
        lines.append([dataset, target, *scores])
    return markdown(["Set", "Size", *methods], lines)


def by_method(pattern: str) -> str:
    """PSNR and SSIM, with a line for each record."""
    lines = []
    for record in load(pattern):
        name = record["method"].removesuffix(".safetensors")
        lines.append([name, record["sensing"], record["psnr"], f"{record['ssim']:.4f}"])
    return markdown(["Method", "Sensing", "PSNR", "SSIM"], lines)


def by_noise(pattern: str) -> str:
    """PSNR for each sigma of the noise."""
    records = load(pattern)
    sigmas = sorted({record["noise"] for record in records})
    lines = []
    for method, sensing in combinations(records, "method", "sensing"):
        scores = [look_up(records, method=method, noise=sigma) for sigma in sigmas]
        lines.append([method.removesuffix(".safetensors"), sensing, *scores])
    return markdown(["Network", "Sensing", *(f"sigma {sigma:g}" for sigma in sigmas)], lines)


def _best_published(record: Record) -> str | None:
    """The highest published score with fixed sensing that compares with `record`, and its name."""
    rivals = matching(published_records([record]), sensing="fixed")
    best = max(rivals, key=lambda rival: rival["psnr"], default=None)
    return best and f"{best['psnr']:.2f}, {best['name']}"


def learning() -> str:
    """`best` beside the default decoder: the mean, the change of each image, and the times."""
    lines = []
    records = load("best-*")
    for mean in matching(records, method="best", image=None):
        here = {key: mean.get(key) for key in ("dataset", "target", "matrix_name")}
        runs = [each for each in records if all(each.get(key) == here[key] for key in here)]
        default = {each["image"]: each for each in runs if each["method"] != "best"}
        images = [each for each in matching(runs, method="best") if each["image"]]
        changes = [each["psnr"] - default[each["image"]]["psnr"] for each in images]
        spread = " / ".join(f"{pick(changes):+.2f}" for pick in (min, median, max))
        seconds = mean["decode_seconds"]
        time = f"{seconds:.0f} s, {seconds / default[None]['decode_seconds']:.0f}×"
        setting = [here["dataset"], here["matrix_name"] or "global", here["target"]]
        published = None if here["matrix_name"] else _best_published(mean)
        lines.append([*setting, default[None]["psnr"], mean["psnr"], spread, time, published])
    head = ["Set", "Sensing", "Ratio", "Default", "`--best`", "Change: least / median / most"]
    return markdown([*head, "Time per image", "Best published"], lines)


def patterns() -> str:
    """PSNR by the size of the scene and the noise, with a column for each kind of patterns."""
    records = load("patterns") + load("patterns-small")
    kinds = values_of(records, "matrix_name")
    lines = []
    for dataset, noise, target in combinations(records, "dataset", "noise", "target"):
        here = matching(records, dataset=dataset, noise=noise, target=target)
        _, _, side = dataset.partition("-")
        scores = [look_up(here, matrix_name=kind) for kind in kinds]
        lines.append([f"{side}×{side}" if side else "its own", f"{noise:g}", target, *scores])
    return markdown(["Size", "Noise", "Ratio", *kinds], lines)


def estimates() -> str:
    """The records of estimates.py."""
    head = ["Sensing", "Mean difference", "Mean distance", "Worst distance", "Map's correlation"]
    return markdown(head, [list(record.values()) for record in load("estimates")])


def speed() -> str:
    """The records of `ccs bench --speed`."""
    records = load("speed")
    keys = ("stage", "seconds", "peer", "peer_seconds", "relative")
    lines = []
    for record in records:
        share = record["matrix_share"] and f"{record['matrix_share']:.0%}"
        lines.append([*map(record.get, keys), share])
    head = ["Stage", "Seconds", "Peer", "Peer's seconds", "Time / peer", "Of the matrix rate"]
    rate = f"{records[0]['matrix_rate'] / 1e9:.0f} G multiply-adds per second"
    note = f"The matrix rate was {rate} in {records[0]['dtype']}."
    return f"{markdown(head, lines, digits=3)}\n{note}\n"


TABLES: dict[str, Callable[[], str]] = {
    "paper": lambda: by_ratio("paper-*", PAPER_RATIOS, "set5", "set14", "bsds100"),
    "native": lambda: by_ratio("native-*", PAPER_RATIOS, "set5", "set14"),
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
    "urban100": lambda: by_ratio("urban100*", ["1/10"], "urban100"),
    "matrix": lambda: by_method("matrix-*"),
    "walsh": lambda: by_method("walsh"),
    "noise": lambda: by_noise("noise"),
    "ablation-mrccsnet": lambda: by_method("ablation-mrccsnet"),
    "ablation-multirate": lambda: by_noise("ablation-multirate-*"),
    "best": learning,
    "patterns": patterns,
    "estimates": estimates,
    "speed": speed,
}


def rewritten(page: str) -> str:
    """`page` with fresh text between each <!-- table NAME --> and the next <!-- end -->."""

    def fresh(found: re.Match[str]) -> str:
        return f"<!-- table {found[1]} -->\n{TABLES[found[1]]()}\n<!-- end -->"

    return re.sub(r"<!-- table (\S+) -->\n.*?<!-- end -->", fresh, page, flags=re.DOTALL)


if __name__ == "__main__":
    path = DOCS / "results.md"
    path.write_text(rewritten(path.read_text("utf-8")), "utf-8")
