"""Options that several commands share, and parsers for their values."""

import re
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

import ccs_cli
from ccs_cli.codec.table import built_in_names
from ccs_cli.errors import OptionError

if TYPE_CHECKING:
    from ccs_cli.operators.matrix import Matrix
    from ccs_cli.operators.transform import Patterns

# Bytes, by the lower-case prefix of a size's unit.
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}

MODELS = ", ".join(built_in_names())
MATRIX_HELP = (
    "Patterns in .npy, .npz, .mat, .csv or a folder of images; gsm, walsh or fourier; "
    "or gaussian, binary or hadamard for a seeded matrix."
)
BLOCK_HELP = "The side of a block.  [default: 32; for gsm, walsh and fourier, the scene]"

EncodedInputs = Annotated[list[str] | None, Argument(help=".ccs files, or - for stdin.")]
OutputName = Annotated[
    str | None, Option("--output", "-o", metavar="PATH", help="A file, a folder, or - for stdout.")
]
Force = Annotated[bool, Option("--force", "-f", help="Overwrite existing files.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Print only errors.")]
Recursive = Annotated[
    bool, Option("--recursive", "-r", help="Take whole folders; -o mirrors their tree.")
]
SkipExisting = Annotated[
    bool, Option("--skip-existing", help="Leave out inputs whose output exists.")
]
JsonLines = Annotated[bool, Option("--json", help="Print one line of JSON per file.")]
PageNumber = Annotated[
    int | None, Option(min=1, help="Take only this page or frame, counted from 1.")
]
MaxPixels = Annotated[int, Option(min=1, help="Refuse input with more pixels, all pages together.")]
Device = Annotated[
    Literal["auto", "cpu", "cuda", "mps"], Option(help="auto prefers CUDA, then Apple's MPS.")
]
Step = Annotated[float | None, Option(help="Round measurements to this many grey levels.")]
Bpp = Annotated[float | None, Option(help="Fit the file into this many bits per pixel.")]
Size = Annotated[str | None, Option(help="Fit the file into this many bytes, as 40000 or 40k.")]
Gray = Annotated[bool, Option("--gray", help="Use luma only.")]
Seed = Annotated[int, Option(min=0, max=2**32, help="Seeds everything random.")]
MatrixName = Annotated[str | None, Option(help=MATRIX_HELP)]
MatrixRatio = Annotated[
    str | None, Option(help="The share of rows to take.  [default: all; 1/16 if seeded]")
]
Block = Annotated[int | None, Option(help=BLOCK_HELP)]
Ordering = Annotated[
    Literal["zigzag", "sequency", "cake-cutting", "natural", "diagonal"] | None,
    Option(help="Of Walsh patterns.  [default: zigzag]"),
]
Pairs = Annotated[bool, Option("--pairs", help="Each pattern is followed by its complement.")]
Phases = Annotated[
    int | None, Option(help="Phase steps of Fourier patterns: 3 or 4.  [default: 4]")
]
Order = Annotated[
    Literal["C", "F"], Option(help="F if the matrix takes blocks by columns, as in MATLAB.")
]
Json = Annotated[bool, Option("--json", help="Short for --format json.")]
TableFormat = Annotated[
    Literal["table", "json", "csv", "markdown", "latex"],
    Option("--format", help="How to print the rows."),
]


def parse_size(text: str | None) -> int | None:
    """The bytes that a size such as 40000, 40k, 1.5MB or 16MiB stands for."""
    if text is None:
        return None
    match = re.fullmatch(r"(\d{1,15}(?:\.\d*)?|\.\d+) ?([kmg]i?|)b?", text.strip().lower())
    if not match:
        raise OptionError(f"'{text}' is not a size; write 40000, 40k or 1.5M")
    number, prefix = match.groups()
    # Rounding first keeps the error of floats from costing a byte: 8.2 × 10⁶ is 8199999.999….
    return int(round(float(number) * _UNITS[prefix], 3))


def choose_matrix(
    name: str | None,
    ratio: str | None,
    block: int | None,
    seed: int,
    order: str,
    ordering: str | None = None,
    pairs: bool = False,
    phases: int | None = None,
    shape: tuple[int, int] | None = None,
) -> "Matrix | Patterns | None":
    """The patterns that --matrix and its companion options describe; None without --matrix."""
    if name is None:
        if block is not None or order != "C" or ordering or pairs or phases:
            raise OptionError("--block, --order, --ordering, --pairs and --phases go with --matrix")
        return None
    return ccs_cli.sensing_matrix(
        name,
        ratio,
        block=block,
        seed=seed,
        order=order,
        ordering=ordering,
        pairs=pairs,
        phases=phases,
        shape=shape,
    )


def split_list(values: list[str] | None) -> list[str]:
    """All values of an option that may be repeated, or hold several with commas between them."""
    return [part.strip() for value in values or [] for part in value.split(",") if part.strip()]
