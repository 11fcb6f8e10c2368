"""The sampling ratio: how many measurements are taken for each sample of an image."""

from fractions import Fraction

from ccs_cli.errors import OptionError

Ratio = Fraction | float | str
DEFAULT_RATIO = Fraction(1, 16)
# One measurement for each cell of 16×16 pixels.
LEAST_RATIO = Fraction(1, 256)
# Added to a count of measurements before it is rounded down, as a ratio that came as a float,
# such as 49 / 768, may fall just short.
_FLOAT_ERROR = Fraction(1, 10**9)

# An operator with ordered rows has cells of this many pixels.
_CELL_PIXELS = 256
# It has at most this many rows, which is a ratio of 1/2.
MOST_ORDERED_ROWS = 128
# Of every so many rows of a colour image, Cb and Cr get one each.
_ROWS_PER_CHROMA_ROW = 12


def measurements_at(ratio: Fraction, samples: int) -> int:
    """How many measurements of that many samples a ratio allows."""
    return int(ratio * samples + _FLOAT_ERROR)


def share_rows(ratio: Fraction, planes: int) -> tuple[int, ...]:
    """How many ordered rows a ratio gives to Y, or to Y, Cb and Cr.

    No plane's share falls as the ratio grows, so trimming a file equals encoding it again.
    """
    if ratio * _CELL_PIXELS > MOST_ORDERED_ROWS:
        raise OptionError(f"with this model the ratio must be from 1/256 to 1/2, not {ratio}")
    total = measurements_at(ratio, planes * _CELL_PIXELS)
    if planes == 1:
        return (total,)
    # Cb is rounded to the nearest and Cr down, so that they gain their rows in turn.
    cb = max((total + _ROWS_PER_CHROMA_ROW // 2) // _ROWS_PER_CHROMA_ROW, 1)
    cr = max(total // _ROWS_PER_CHROMA_ROW, 1)
    if total - cb - cr <= MOST_ORDERED_ROWS:
        return total - cb - cr, cb, cr
    chroma = total - MOST_ORDERED_ROWS
    return MOST_ORDERED_ROWS, (chroma + 1) // 2, chroma // 2


def parse_ratio(value: Ratio) -> Fraction:
    """Reads a ratio that is written as 0.0625, "0.0625", "1/16" or "6.25%"."""
    text = str(value).strip()
    number = text.removesuffix("%")
    try:
        # A decimal goes through float, so that 1e999999999 is not expanded digit by digit.
        ratio = Fraction(number if "/" in number else str(float(number)))
    except (ValueError, ZeroDivisionError):
        raise OptionError(f"'{text}' is not a ratio; write 0.0625, 1/16 or 6.25%") from None
    ratio /= 100 if text.endswith("%") else 1
    if not LEAST_RATIO <= ratio <= 1:
        raise OptionError(f"the ratio must be from 1/256 to 1, not {text}")
    return ratio
