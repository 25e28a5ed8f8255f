"""The one public error, and how the system's errors become it."""

from collections.abc import Iterator
from contextlib import contextmanager
from errno import EACCES, EDQUOT, EFBIG, ENOSPC, EPERM, EROFS


class Fp8ConvertError(Exception):
    """The job could not be done. The message names the cause and the next step."""


class BrokenCheckpoint(Fp8ConvertError):
    """Its files could be read, but are no whole checkpoint."""


class BadSource(Fp8ConvertError):
    """The source must change before the job can be done, so the work so far is of no use."""


class Stopped(Exception):
    """Ends a thread's wait, because another thread has failed or the run was interrupted."""


_NEXT_STEPS = {
    **dict.fromkeys((ENOSPC, EDQUOT, EFBIG), "Free some space, or choose another disk."),
    **dict.fromkeys((EACCES, EPERM, EROFS), "Check its permissions, or choose another place."),
}


def explain(action: str, error: OSError) -> Fp8ConvertError:
    step = _NEXT_STEPS.get(error.errno or 0, "Check the path and its disk, then run again.")
    return Fp8ConvertError(f"Cannot {action}: {error.strerror or error}. {step}")


@contextmanager
def explained(action: str) -> Iterator[None]:
    """Turn an OSError into our own, which says "cannot <action>"."""
    try:
        yield
    except OSError as error:
        raise explain(action, error) from error
