"""What segloader raises, or warns with, when the data is at fault."""


class DataError(ValueError):
    """A file or list cannot be used. The message names it, the cause and the way out."""


class DataWarning(UserWarning):
    """A file is doubtful but usable."""
