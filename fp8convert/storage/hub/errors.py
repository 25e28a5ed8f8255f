"""Failed requests: which are retried, and how the others are reported.

The client's messages may contain signed URLs, so we never print them.
"""

import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from difflib import get_close_matches
from email.utils import parsedate_to_datetime
from typing import Any, TypeGuard, TypeVar

from huggingface_hub import HfApi, constants, errors, get_token
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

from fp8convert.errors import Fp8ConvertError, Stopped, explain
from fp8convert.messages import printable

_LONGEST_REASON = 400
# For Xet and LFS errors the client keeps only its own message, not the response.
_XET_STATUS = re.compile(r"HTTP status \w+ error \((\d{3}) ")
_LFS_REASON = re.compile(r"Encountered error for file with OID \w+: `(.*)")
_SECRET = re.compile(
    r"https?://(?!(huggingface|hf)\.co/)\S+"  # any URL except the Hub's own pages
    r"|\?\S+=\S*|[\w-]*(signature|sig|credential|token|policy|key)[\w-]*=\S+"
    r"|\bBearer \S{12,}|\bhf_[\w.-]{20,}",
    re.IGNORECASE,
)


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def response_of(error: BaseException) -> Any:
    """Return the response behind an error, which the client may have wrapped in another."""
    replies = (getattr(cause, "response", None) for cause in _with_causes(error))
    return next((reply for reply in replies if reply is not None), None)


def status_of(error: BaseException) -> int | None:
    if (response := response_of(error)) is not None:
        return int(response.status_code)
    found = (_XET_STATUS.search(str(cause)) for cause in _with_causes(error))
    return next((int(match[1]) for match in found if match), None)


def reason_of(error: BaseException) -> str:
    """Return the Hub's error message, safe to print, or an empty string if it gave none."""
    token = ""
    if (response := response_of(error)) is None:
        texts = _LFS_REASON.findall(str(error))
    else:
        texts = _in_body(response) or [response.headers.get("X-Error-Message", "")]
        token = response.request.headers.get("Authorization", "").removeprefix("Bearer ")
    return "; ".join(dict.fromkeys(_cleaned(text, token) for text in texts))


def _in_body(response: Any) -> list[str]:
    """Return the body's errors: one per field of a rejected card, or one that the header lacks."""
    with suppress(ValueError, RuntimeError):  # no JSON, or a stream that was not read
        match response.json():
            case {"errors": [*entries]}:
                return [_of_field(entry) for entry in entries if isinstance(entry, dict)]
            case {"error": str(text)} if "X-Error-Message" not in response.headers:
                return [text]
    return []


def _of_field(entry: dict[str, Any]) -> str:
    text, path = str(entry.get("message", "")), entry.get("path")
    field = str(path[0]) if path and isinstance(path, list) else ""
    return text if field in text else f"{field}: {text}"


def _cleaned(text: str, token: str) -> str:
    words = " ".join((text.replace(token, "[hidden]") if token else text).split())
    shown = printable(_SECRET.sub("[hidden]", words[: 4 * _LONGEST_REASON])).rstrip(".")
    return f"{shown[:_LONGEST_REASON]} [...]" if len(shown) > _LONGEST_REASON else shown


def cause_of(error: BaseException) -> str:
    """Return a short cause, such as `HTTP 403: Storage quota exceeded`, or `ConnectError`."""
    status = status_of(error)
    parts = f"HTTP {status}" if status else "", reason_of(error)
    return ": ".join(filter(None, parts)) or type(error.__cause__ or error).__name__


ATTEMPTS = 8  # the waits add up to about a minute
FIRST_WAIT = 0.5
_LONGEST_WAIT = 600  # the Hub counts requests in windows of five minutes
_ANNOUNCED_WAIT = 4  # log waits this long, or they would look like a hang
_PASSING = (408, 429, 500, 502, 503, 504)

T = TypeVar("T")
_log = logging.getLogger("fp8convert")

# The client logs each failed request with its URL, which may be signed.
logging.getLogger("huggingface_hub.utils._http").setLevel(logging.ERROR)


def is_network_error(error: BaseException | None) -> bool:
    # Match by class name, since the client's two major versions use different HTTP libraries.
    kinds = {kind.__name__ for kind in type(error).__mro__}
    if error is None or "OfflineModeIsEnabled" in kinds:
        return False
    return bool(kinds & {"TransportError", "ConnectionError"}) or is_network_error(error.__cause__)


def wait_after(error: Exception, failures: int) -> float | None:
    """Return the seconds to wait before retrying, or None to give up."""
    status = status_of(error)
    passing = status in _PASSING if status else is_network_error(error)
    if isinstance(error, Fp8ConvertError) or not passing or failures >= ATTEMPTS:
        return None
    asked, headers = 0.0, getattr(response_of(error), "headers", {})
    if status == 429 and (limit := parse_ratelimit_headers(headers)):
        asked = limit.reset_in_seconds
    if after := headers.get("Retry-After"):
        with suppress(ValueError):
            if after.isdecimal():
                asked = int(after)
            else:
                asked = parsedate_to_datetime(after).timestamp() - time.time()
    wait = min(max(asked, FIRST_WAIT * 2.0 ** (failures - 1)), _LONGEST_WAIT)
    if wait >= _ANNOUNCED_WAIT:
        cause = f"HTTP {status}" if status else "no answer"
        _log.warning("A request to the Hub failed (%s). Trying again in %.0f s.", cause, wait)
    return wait


def retried(request: Callable[[], T], *, first_contact: bool = False) -> T:
    """Run a request with retries. With `first_contact`, give up early on an unreachable Hub."""
    failures = 0
    while True:
        try:
            return request()
        except Exception as error:
            failures += 1
            wait = wait_after(error, failures)
            if wait is None or (first_contact and not status_of(error) and failures > 2):
                raise
        time.sleep(wait)


class Unreachable(Fp8ConvertError):
    """The Hub cannot serve the model now, so we may fall back to the cache."""

    def __init__(self, message: str, state: str = "is out of reach") -> None:
        super().__init__(message)
        self.state = state  # completes "The Hub ..."


def _is_of_this_machine(error: Exception) -> TypeGuard[OSError]:
    """Return whether this is a local OS error. Client and network errors are OSErrors too."""
    return isinstance(error, OSError) and bool(error.errno) and not is_network_error(error)


@contextmanager
def reading(repo: str, revision: str | None, file: str | None = None) -> Iterator[None]:
    """Turn Hub read failures into our errors. `file`, if given, is known to be in the repo."""
    try:
        yield
    except (Fp8ConvertError, Stopped):
        raise
    except errors.GatedRepoError as error:
        raise Fp8ConvertError(
            f"{repo} is gated{_aside(error)}. Ask for access on its Hub page, then run "
            "`hf auth login`."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise Fp8ConvertError(
            f"{repo} has no revision '{revision}'. Give a branch, a tag or a commit after the @."
        ) from error
    except Exception as error:
        status, name = status_of(error), f"{repo}/{file}" if file else repo
        if _is_refusal(error):
            state = f"refuses the request ({cause_of(error)})"
            text = f"Cannot read {name}: the Hub {state}. Deal with that, then run again."
            raise (Fp8ConvertError(text) if status == 403 else Unreachable(text, state)) from error
        if file and status not in (401, 403):
            raise Unreachable(
                f"Cannot read {name} from the Hub ({cause_of(error)}). Check the network, "
                "then run again: a conversion goes on from its finished shards."
            ) from error
        if isinstance(error, errors.OfflineModeIsEnabled):
            raise Unreachable(
                f"'{repo}' is neither a path nor in the Hub cache, and HF_HUB_OFFLINE is set. "
                "Check the spelling, or unset that and run once with --download."
            ) from error
        if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
            raise Fp8ConvertError(
                f"'{repo}' is neither a path nor a Hub repo that you can read{_aside(error)}. "
                f"{_why(repo, status)}"
            ) from error
        if _is_of_this_machine(error):
            raise Fp8ConvertError(
                f"Cannot use the Hub cache at {constants.HF_HUB_CACHE}: {error.strerror}. "
                "Mend that, or point HF_HOME at another folder."
            ) from error
        raise Unreachable(
            f"'{repo}' is not a path, and the Hub could not be asked for it ({cause_of(error)}). "
            "Check the spelling and the network, then run again."
        ) from error


def _is_refusal(error: Exception) -> bool:
    """Return whether the Hub refused for a reason that only its own words can give.

    A 403 can mean missing rights, but also a full quota, a blocked region and more.
    """
    status = status_of(error)
    if status in (None, 403):
        return bool(reason_of(error))
    return status is not None and 400 <= status < 500 and status not in (401, 404, 408, 429)


def _aside(error: Exception) -> str:
    return f" ({cause_of(error)})" if reason_of(error) else ""


def _why(repo: str, status: int | None) -> str:
    """Suggest a fix. Without access, a private repo looks the same as a missing one."""
    owner, slash, _ = repo.partition("/")
    if status is None:
        return "Check the spelling: a Hub id is ORG/NAME."
    with suppress(Exception):
        models = HfApi().list_models(author=owner, limit=1000) if slash else ()
        if nearest := get_close_matches(repo, [m.id for m in models if m.id != repo], 1, 0.9):
            return f"Did you mean {nearest[0]}?"
    if not get_token():
        return "If it is private, run `hf auth login`; if not, check the spelling."
    if status == 401:
        return "The Hub refused your token: run `hf auth login` again, and check the spelling."
    if status == 403:
        return "Your token may not read it: give the token access to this repo."
    return "It does not exist, or not for your account. Check the spelling."


@contextmanager
def writing(repo: str) -> Iterator[None]:
    try:
        yield
    except Fp8ConvertError:
        raise
    except errors.HFValidationError as error:
        raise Fp8ConvertError(f"'{repo}' is no Hub id. Give ORG/NAME.") from error
    except errors.OfflineModeIsEnabled as error:
        raise Fp8ConvertError(
            f"Cannot upload to {repo} while HF_HUB_OFFLINE is set. Unset it, and run again."
        ) from error
    except Exception as error:
        if _is_of_this_machine(error):
            raise explain(f"read {error.filename}", error) from error
        refused = "The Hub refuses it: deal with that, then run again"
        steps = {
            400: refused if reason_of(error) else "Check the card's metadata and the branch's name",
            401: "The token is wrong or has expired: run `hf auth login`, then run again",
            403: f"{refused}. If you may not write there, log in anew or use `upload --create-pr`",
            404: "Your token cannot see that repo or its owner: check both",
            412: "The branch changed during the upload: run again",
        }
        otherwise = refused if _is_refusal(error) else "Run the same command to go on"
        step = steps.get(status_of(error) or 0, otherwise)
        raise Fp8ConvertError(
            f"Cannot upload to {repo} ({cause_of(error)}). {step}; finished shards are not sent "
            "twice."
        ) from error
