"""What segloader raises, or warns with, when the data is at fault."""

import re

LOGIN = r"[^/?:\s]*(?::(?!\d+/)[^@\s]*)?@"  # of a URL. A password may hold slashes.
_SECRETS = re.compile(rf"(?<=\w://)(?:{LOGIN})?([^\s?]*)(?:\?[^\s'\"]*[^\s'\".,:])?")


def without_secrets(text: str) -> str:
    """The text, without the password and query of any URL in it."""
    return _SECRETS.sub(r"\1", text)


class DataError(ValueError):
    """A file or list cannot be used. The message names it, the cause and the way out.

    Attributes:
        findings: For an error about the cases of a list, a pair (id, text) for each bad case,
            also those that a long message leaves out. Otherwise empty.
    """

    findings: tuple[tuple[str, str], ...] = ()

    def __init__(self, *args: object) -> None:
        super().__init__(*(without_secrets(one) if type(one) is str else one for one in args))


class DataWarning(UserWarning):
    """A file is unusual, but gives the right result.

    Attributes:
        findings: As for `DataError`.
    """

    findings: tuple[tuple[str, str], ...] = ()
