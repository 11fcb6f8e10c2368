"""The coder for operators on a whole scene. formats/global.md defines the stream.

Measurements that mix many coefficients are nearly Gaussian. So they are cut into *segments*, and
each is coded with the Gaussian table that suits it best: as it is, or as successive differences.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from ccs_cli.entropy import rans, sections, stored_tensors
from ccs_cli.entropy.tokens import MAX_MAGNITUDE, TOKENS, RawBits, raw_bits, token_costs, tokenise
from ccs_cli.errors import FormatError

_DEFAULT_LENGTH = 256  # measurements in a segment; shorter ones adapt better, and cost more bytes
_BYTES_PER_LANE = 1000  # more lanes decode faster, but each wastes about _LANE_OVERHEAD
_LANE_OVERHEAD = 4  # bytes
_SEGMENT_OVERHEAD = 3  # bytes, about, for a segment's length and kind


@cache
def gaussian_tables() -> np.ndarray:
    """(tables, TOKENS): frequencies for Gaussians whose sigmas rise by quarter octaves."""
    return stored_tensors("gaussian")["frequencies"].astype(np.int64)


class Segmented(NamedTuple):
    """Vectors that are joined into one and cut into segments, ready to code."""

    lengths: np.ndarray  # of each segment
    kinds: np.ndarray  # of each segment: twice its table's number, plus 1 if it holds differences
    values: np.ndarray  # the integers to code, which in such a segment are the differences
    bits: float  # what their tokens and raw bits will take

    @property
    def lanes(self) -> int:
        """How many rANS lanes the stream gets."""
        needed = -(-len(self.values) // rans.MAX_SYMBOLS_PER_LANE)
        return max(int(self.bits / 8 / _BYTES_PER_LANE), needed, 1)

    @property
    def size(self) -> float:
        """A close estimate of the coded length, in bytes."""
        return self.bits / 8 + _LANE_OVERHEAD * self.lanes + _SEGMENT_OVERHEAD * len(self.lengths)


def _bits_by_table(values: np.ndarray, segment_of: np.ndarray) -> np.ndarray:
    """(segments, tables): the bits that each segment would take under each table."""
    bins = segment_of * TOKENS + tokenise(np.abs(values))
    counts = np.bincount(bins, minlength=(segment_of[-1] + 1) * TOKENS)
    return counts.reshape(-1, TOKENS) @ token_costs(gaussian_tables()).T


def analyse(vectors: Sequence[np.ndarray], lengths: np.ndarray | None = None) -> Segmented:
    """Finds the cheapest kind for each segment of the joined int32 `vectors`.

    `lengths` should cut them into segments whose values are alike in magnitude.
    """
    values = np.concatenate(vectors)
    if lengths is None:
        lengths = np.diff([*range(0, len(values), _DEFAULT_LENGTH), len(values)])
    lengths = lengths[lengths > 0]
    segment_of, starts = np.repeat(np.arange(len(lengths)), lengths), lengths.cumsum() - lengths
    differences = np.diff(values, prepend=np.int32(0))
    differences[starts] = values[starts]
    if np.abs(differences).max() > MAX_MAGNITUDE:
        differences = values  # never cheaper than the values themselves, so never chosen
    bits = np.stack([_bits_by_table(each, segment_of) for each in (values, differences)], 2)
    bits_by_kind = bits.reshape(len(lengths), -1)
    kinds = bits_by_kind.argmin(1)
    to_code = np.where(np.repeat(kinds % 2, lengths), differences, values)
    return Segmented(lengths, kinds, to_code, bits_by_kind.min(1).sum())


def encode(segmented: Segmented) -> bytes:
    """The stream for the result of `analyse`."""
    lengths, kinds, values, _ = segmented
    codes = np.repeat(kinds // 2 * TOKENS, lengths) + tokenise(np.abs(values))
    numbers = [segmented.lanes, *np.stack([lengths, kinds], 1).ravel().tolist()]
    coded = rans.encode([codes], segmented.lanes, gaussian_tables())
    raw = np.packbits(np.concatenate(list(raw_bits(values[values != 0]))))
    return sections.join([sections.pack_numbers(numbers), coded]) + raw.tobytes()


def decode(data: bytes, counts: Sequence[int]) -> list[np.ndarray]:
    """The int32 vectors in a stream, given the length of each."""
    numbers, coded, raw = sections.split(data, 2, rest=True)
    lanes, *pairs = [*sections.unpack_numbers(numbers)] or [0]  # no lanes are refused below
    lengths, kinds, total = pairs[::2], pairs[1::2], sum(counts)
    lengths_fit = len(lengths) == len(kinds) and sum(lengths) == total and min(lengths) > 0
    lanes_fit = lanes * rans.MAX_SYMBOLS_PER_LANE >= total
    if not (lengths_fit and lanes_fit and max(kinds) < 2 * len(gaussian_tables())):
        raise FormatError("damaged: the coded measurements do not fit the header")
    symbols, bits = rans.SymbolReader(coded, lanes, gaussian_tables()), RawBits(raw)
    values = bits.values(symbols.read(np.repeat(np.array(kinds, np.uint8) // 2, lengths)))
    symbols.finish()
    bits.finish()
    for segment, kind in zip(np.split(values, np.cumsum(lengths)), kinds, strict=False):
        if kind % 2:
            segment[:] = segment.cumsum()
    return np.split(values, np.cumsum(counts)[:-1])
