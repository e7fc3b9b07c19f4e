"""The name of a case's entry: a digest of everything that decides its contents."""

import secrets
from collections.abc import Sequence

import xxhash

from segloader.cache import entry as entry_file
from segloader.cache.code_fingerprint import Opaque, fingerprint
from segloader.cache.eviction import entry_name
from segloader.cases.case import Case, files_of
from segloader.decoding.options import DecodeOptions, case_settings
from segloader.decoding.preprocess import steps_of

DECODER = 4  # raise it whenever the same files and settings would give another entry
_NO_STEPS_IN_1 = "c24ff855f6730c1b1e83a94b80402a1b"  # format 1's digest of no preprocessing


class Keys:
    """Names entries for one way of decoding. `opaque` says why none can be used again, if so."""

    def __init__(self, recipe: DecodeOptions, levels: tuple[float, ...]) -> None:
        self._recipe = recipe
        self.opaque: str | None = None
        steps = steps_of(recipe.preprocess)
        orientation = recipe.orientation and recipe.orientation.upper()
        settings: list[object] = [orientation, bool(recipe.resample), levels]
        settings.append([self._digest("preprocess", step) for step in steps])
        if recipe.reader is not None:
            settings.append(self._digest("reader", recipe.reader))
        self.salt = ascii((entry_file.VERSION, DECODER, *settings))
        self._salt_of_2 = ascii((2, 4, *settings))
        is_plain = not steps and recipe.reader is None
        self._salt_of_1 = ascii((1, 3, *settings[:3], _NO_STEPS_IN_1)) if is_plain else None

    def name(self, case: Case, stamps: Sequence[str], variant: int = 0) -> str:
        """`stamps` are those of the case's files.

        An entry may be out of date for a reason that no key shows. While another loader uses it,
        its successor is the next `variant`.
        """
        return _name(self.salt, case, stamps, case_settings(self._recipe, case), variant)

    def former_names(self, case: Case, stamps: Sequence[str]) -> list[str]:
        """What formats 2 and 1 called this entry. Format 1 told functions apart in another way."""
        names = [_name(self._salt_of_2, case, stamps, case_settings(self._recipe, case), 0)]
        return [*names, _name(self._salt_of_1, case, stamps)] if self._salt_of_1 else names

    def _digest(self, argument: str, function: object) -> str:
        try:
            return fingerprint(function)
        except Opaque as error:
            self.opaque = f"{argument} uses {error}"
            return secrets.token_hex()


def _name(salt: str, case: Case, stamps: Sequence[str], *more: object) -> str:
    paths = [str(path) for path in files_of(case)]
    key = ascii((salt, len(case.images), paths, list(stamps), *more))
    return entry_name(xxhash.xxh3_128_hexdigest(key.encode()))
