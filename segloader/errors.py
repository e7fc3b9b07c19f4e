"""What segloader raises, or warns with, when the data is at fault."""


class DataError(ValueError):
    """A file or list cannot be used. The message names it, the cause and the way out.

    Attributes:
        findings: For an error about the cases of a list, a pair (id, text) for each bad case,
            also those that a long message leaves out. Otherwise empty.
    """

    findings: tuple[tuple[str, str], ...] = ()


class DataWarning(UserWarning):
    """A file is unusual, but gives the right result.

    Attributes:
        findings: As for `DataError`.
    """

    findings: tuple[tuple[str, str], ...] = ()
