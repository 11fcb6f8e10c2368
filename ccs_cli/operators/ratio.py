"""The sampling ratio: how many measurements are taken for each sample of an image."""

from fractions import Fraction

from ccs_cli.errors import OptionError

Ratio = Fraction | float | str
DEFAULT_RATIO = Fraction(1, 16)
_LOWEST = Fraction(1, 256)
_HAIR = Fraction(1, 10**9)  # a ratio that was given as a float, such as 49 / 768, may fall just short


def measurements_at(ratio: Fraction, samples: int) -> int:
    """How many measurements of that many samples a ratio allows."""
    return int(ratio * samples + _HAIR)


def parse_ratio(value: Ratio) -> Fraction:
    """Takes 0.0625, "0.0625", "1/16" or "6.25%"."""
    text = str(value).strip()
    try:
        number = text.removesuffix("%")
        # Through float, so that 1e999999999 is not expanded digit by digit.
        ratio = Fraction(number if "/" in number else str(float(number))) / (100 if text.endswith("%") else 1)
    except (ValueError, ZeroDivisionError):
        raise OptionError(f"'{text}' is not a ratio; write 0.0625, 1/16 or 6.25%") from None
    if not _LOWEST <= ratio <= 1:
        raise OptionError(f"the ratio must be from 1/256 to 1, not {text}")
    return ratio
