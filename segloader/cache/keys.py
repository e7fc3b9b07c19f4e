"""The name of a case's entry: a digest of everything that decides its contents."""

import secrets
from collections.abc import Sequence

import xxhash

from segloader.cache import entry_file
from segloader.cache.code_fingerprint import Opaque, fingerprint
from segloader.cache.folder import entry_name
from segloader.cases.case import Case, files_of
from segloader.decoding.preprocess import steps_of
from segloader.decoding.recipe import Recipe, case_settings

DECODER = 4  # raise it whenever the same files and settings would give another entry


class Keys:
    """Names entries for one way of decoding. `opaque` says why none can be used again, if so."""

    def __init__(self, recipe: Recipe, levels: tuple[float, ...]) -> None:
        self._recipe = recipe
        self.opaque: str | None = None
        steps = steps_of(recipe.preprocess)
        orientation = recipe.orientation and recipe.orientation.upper()
        settings: list[object] = [orientation, bool(recipe.resample), levels]
        settings.append([self._digest("preprocess", step) for step in steps])
        if recipe.reader is not None:
            settings.append(self._digest("reader", recipe.reader))
        self.salt = ascii((entry_file.VERSION, DECODER, *settings))

    def name(self, case: Case, stamps: Sequence[str], variant: int = 0) -> str:
        """`stamps` are those of the case's files.

        An entry may be out of date for a reason that no key shows. While another loader uses it,
        its successor is the next `variant`.
        """
        paths = [str(path) for path in files_of(case)]
        own = case_settings(self._recipe, case)
        key = ascii((self.salt, len(case.images), paths, list(stamps), own, variant))
        return entry_name(xxhash.xxh3_128_hexdigest(key.encode()))

    def _digest(self, argument: str, function: object) -> str:
        try:
            return fingerprint(function)
        except Opaque as error:
            self.opaque = f"{argument} uses {error}"
            return secrets.token_hex()
