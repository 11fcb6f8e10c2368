"""The coder of operators on a whole scene. formats/global.md defines the stream.

Mixed measurements are nearly Gaussian, so a vector is cut into segments, each with the table that suits it best.
"""

from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from ccs_cli.entropy import rans, sections
from ccs_cli.entropy.tokens import MAX_MAGNITUDE, TOKENS, RawBits, raw_bits, token_costs, tokenise
from ccs_cli.errors import FormatError

_USUAL_LENGTH = 256  # of a segment, where the caller knows no better
_BYTES_PER_LANE = 1000  # a lane wastes about 4 bytes, and more lanes are faster
_SYMBOLS_PER_LANE = 1 << 16  # at most, which bounds the time that any file can take


@cache
def gaussian_tables() -> np.ndarray:
    """(tables, TOKENS): frequencies for sigmas that rise by quarter octaves. They are part of the format."""
    return safetensors.numpy.load((files(__package__) / "gaussian.safetensors").read_bytes())["frequencies"].astype(
        np.int64
    )


class Segmented(NamedTuple):
    """Vectors that are ready to code, joined into one."""

    lengths: np.ndarray
    kinds: np.ndarray  # of each segment: twice its table, plus 1 if it holds differences
    values: np.ndarray
    bits: float

    @property
    def lanes(self) -> int:
        return max(int(self.bits / 8 / _BYTES_PER_LANE), -(-len(self.values) // _SYMBOLS_PER_LANE), 1)

    @property
    def size(self) -> float:
        """Its bytes once coded, nearly."""
        return self.bits / 8 + 4 * self.lanes + 3 * len(self.lengths)


def _bits_by_table(values: np.ndarray, segment_of: np.ndarray) -> np.ndarray:
    """(segments, tables)."""
    counts = np.bincount(segment_of * TOKENS + tokenise(np.abs(values)), minlength=(segment_of[-1] + 1) * TOKENS)
    return counts.reshape(-1, TOKENS) @ token_costs(gaussian_tables()).T


def analyse(vectors: Sequence[np.ndarray], lengths: np.ndarray | None = None) -> Segmented:
    """`lengths` cut the joined int32 vectors into parts whose values are alike in size."""
    values = np.concatenate(vectors)
    if lengths is None:
        lengths = np.diff([*range(0, len(values), _USUAL_LENGTH), len(values)])
    lengths = lengths[lengths > 0]
    segment_of, starts = np.repeat(np.arange(len(lengths)), lengths), lengths.cumsum() - lengths
    differences = np.diff(values, prepend=np.int32(0))
    differences[starts] = values[starts]
    if np.abs(differences).max() > MAX_MAGNITUDE:
        differences = values  # never cheaper than the values themselves, so never chosen
    bits = np.stack([_bits_by_table(each, segment_of) for each in (values, differences)], 2).reshape(len(lengths), -1)
    kinds = bits.argmin(1)
    return Segmented(lengths, kinds, np.where(np.repeat(kinds % 2, lengths), differences, values), bits.min(1).sum())


def encode(segmented: Segmented) -> bytes:
    lengths, kinds, values, _ = segmented
    codes = np.repeat(kinds // 2 * TOKENS, lengths) + tokenise(np.abs(values))
    numbers = sections.pack_numbers([segmented.lanes, *np.stack([lengths, kinds], 1).ravel().tolist()])
    raw = np.packbits(np.concatenate(list(raw_bits(values[values != 0]))))
    return sections.join([numbers, rans.encode([codes], segmented.lanes, gaussian_tables())]) + raw.tobytes()


def decode(data: bytes, counts: Sequence[int]) -> list[np.ndarray]:
    """The int32 vectors of these lengths."""
    numbers, coded, raw = sections.split(data, 2, rest=True)
    lanes, *pairs = [*sections.unpack_numbers(numbers)] or [0]
    lengths, kinds, total = pairs[::2], pairs[1::2], sum(counts)
    are_segments = len(lengths) == len(kinds) and sum(lengths) == total and min(lengths) > 0
    if not (are_segments and max(kinds) < 2 * len(gaussian_tables()) and lanes * _SYMBOLS_PER_LANE >= total):
        raise FormatError("damaged: the coded measurements do not fit the header")
    symbols, bits = rans.SymbolReader(coded, lanes, gaussian_tables()), RawBits(raw)
    values = bits.values(symbols.read(np.repeat(np.array(kinds, np.uint8) // 2, lengths)))
    symbols.finish()
    bits.finish()
    for segment, kind in zip(np.split(values, np.cumsum(lengths)), kinds, strict=False):
        if kind % 2:
            segment[:] = segment.cumsum()
    return np.split(values, np.cumsum(counts)[:-1])
