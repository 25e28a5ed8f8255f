"""Read the source of a conversion, in one way for `convert` and for the checks of its output."""

from collections.abc import Sequence

from fp8convert.arguments import PathLike
from fp8convert.model.mending import mended
from fp8convert.storage.documents import Document
from fp8convert.storage.listing import Listing, read_listing
from fp8convert.storage.sources import finished, locate


def read_source(
    place: PathLike,
    download: bool = False,
    config_from: PathLike | None = None,
    leave_out: Sequence[str] = (),
    restores_mtp: bool = False,
    rules: Document | None = None,
) -> Listing:
    """Read it mended, and without what `leave_out` names. Its account's stops are not raised."""
    files = finished(locate(place, download, config_from, leave_out))
    return mended(read_listing(files, leave_out), restores_mtp, rules)
