"""The one public error."""

from collections.abc import Iterator
from contextlib import contextmanager
from errno import EACCES, EDQUOT, EFBIG, ENOSPC, EPERM, EROFS


class Fp8ConvertError(Exception):
    """The job could not be done. The message names the cause and the next step."""


_NEXT_STEPS = {
    **dict.fromkeys((ENOSPC, EDQUOT, EFBIG), "Free some space, or choose another disk."),
    **dict.fromkeys((EACCES, EPERM, EROFS), "Check its permissions, or choose another place."),
}


@contextmanager
def explained(action: str) -> Iterator[None]:
    """Turn an OSError into our own, which says "cannot <action>"."""
    try:
        yield
    except OSError as error:
        step = _NEXT_STEPS.get(error.errno or 0, "Check the path and its disk, then run again.")
        raise Fp8ConvertError(f"Cannot {action}: {error.strerror or error}. {step}") from error
