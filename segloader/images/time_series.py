"""Warning that a file's frames in time have become channels."""

from segloader.images.scan import Source

MANY = 8  # more volumes than this along a fourth axis are hardly contrasts


def doubt_time(source: Source, frames: int, *, stated: bool = True) -> None:
    """Unless the header has `stated` that the axis is time, only many frames are doubted."""
    if source.is_label or frames <= (1 if stated else MANY):
        return
    source.doubt(
        f"{'is' if stated else 'looks like'} a time series, whose {frames} frames become "
        f"{frames} channels. To segment each frame, save it as a file of its own. If they are "
        "meant as channels, save them as a vector image, or list a file for each."
    )
