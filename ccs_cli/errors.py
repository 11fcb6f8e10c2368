"""Errors whose message is one line that a user can act on."""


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
