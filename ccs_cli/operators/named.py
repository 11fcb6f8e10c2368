"""The table of named patterns: from a user's options, or from a header, to the patterns."""

from fractions import Fraction

from ccs_cli.container.header import Header
from ccs_cli.operators.binary_gsm import BinaryGSM
from ccs_cli.operators.fourier import Fourier
from ccs_cli.operators.transform import Patterns, check_block
from ccs_cli.operators.walsh import Walsh

KINDS: dict[str, type[Patterns]] = {"gsm": BinaryGSM, "walsh": Walsh, "fourier": Fourier}


def named_patterns(
    kind: str,
    ratio: Fraction | None,
    block: int | None,
    ordering: str | None,
    pairs: bool,
    phases: int | None,
) -> Patterns:
    """The patterns of one of the KINDS, once the options that go with it are checked."""
    if block is not None:
        check_block(block)
    ordering, shown = KINDS[kind].checked_options(ordering, pairs, phases)
    return KINDS[kind](kind, ordering, shown, block, ratio)


def patterns_of(header: Header) -> Patterns | None:
    """The named patterns that sensed a page; None if something else did."""
    note = header.matrix
    if not note or note.kind not in KINDS:
        return None
    return KINDS[note.kind](note.kind, note.ordering, note.shown, header.grid.stride or None)
