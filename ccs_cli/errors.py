"""Errors whose message is one line that a user can act on."""

import re

# Control characters, Unicode's line breaks and marks of direction, and the lone surrogates that
# Python puts in place of a file name's bytes if they are not UTF-8.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """The text with its control characters spelt out as Python's escapes.

    Those in a file's name could otherwise steer the terminal, or break a message into two lines.
    """
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


class CcsError(Exception):
    """Base of every error that ccs raises on purpose."""


class FormatError(CcsError):
    """A file is damaged, foreign or too new, or a format cannot hold what it is given."""


class LimitError(CcsError):
    """An input is past a stated limit."""


class ModelError(CcsError):
    """Weights are missing or unusable, or belong to another sensing operator."""


class OptionError(CcsError, ValueError):
    """An option has an impossible value, or contradicts another."""
