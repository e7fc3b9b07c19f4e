"""Units of length, as files spell them."""

from segloader.images.scan import Source

_MILLIMETRES = {
    **dict.fromkeys(["pm", "picometer", "picometre"], 1e-9),
    **dict.fromkeys(["å", "angstrom", "ångström"], 1e-7),
    **dict.fromkeys(["nm", "nanometer", "nanometre"], 1e-6),
    **dict.fromkeys(["um", "µm", "μm", "micron", "micrometer", "micrometre"], 1e-3),
    **dict.fromkeys(["mm", "millimeter", "millimetre", "", "pixel", "px"], 1.0),
    **dict.fromkeys(["cm", "centimeter", "centimetre"], 10.0),
    **dict.fromkeys(["in", "inch", "inche"], 25.4),
    **dict.fromkeys(["m", "meter", "metre"], 1000.0),
}


def millimetres(source: Source, unit: str) -> float:
    """The length of a unit. An unknown one counts as a millimetre, with a doubt."""
    name = unit.strip().lower().removesuffix("s")
    if name not in _MILLIMETRES:
        cause = f"gives lengths in the unknown unit {unit[:40]!r}; they are taken as millimetres."
        if not any(doubt.endswith(cause) for doubt in source.doubts):
            source.doubt(cause)
    return _MILLIMETRES.get(name, 1.0)
