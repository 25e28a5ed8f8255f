"""A model on the Hugging Face Hub. Its weights are downloaded only once the plan stands."""

import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from huggingface_hub import HfApi, RepoFile, constants, errors, hf_hub_download, hf_hub_url
from huggingface_hub import try_to_load_from_cache as cached_path
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    disable_progress_bars,
    hf_raise_for_status,
    http_stream_backoff,
)

from fp8convert.checkpoint.documents import CONFIG, INDEX
from fp8convert.checkpoint.files import Files, Origin
from fp8convert.checkpoint.local import LocalFiles
from fp8convert.checkpoint.reader import Reader
from fp8convert.checkpoint.side_files import is_weights
from fp8convert.errors import Fp8ConvertError
from fp8convert.messages import Note
from fp8convert.sizes import format_size


class _Unreachable(Fp8ConvertError):
    """The Hub gave no answer, so the cache may stand in for it."""


def open_hub(repo: str, revision: str | None) -> Files:
    with _hub_errors(repo, revision):
        commit = HfApi().resolve_revision(repo, revision=revision).resolved
    try:
        return HubFiles(repo, commit)
    except _Unreachable:
        config = cached_path(repo, CONFIG, revision=commit)
        if not isinstance(config, str):
            raise
    files = LocalFiles(Path(config).parent)
    text = "The Hub is out of reach. Side files that are not in its cache are not in the output."
    files.notes = (Note(text, warning=True),)
    return files


class HubFiles(Files):
    def __init__(self, repo: str, commit: str) -> None:
        self.origin = Origin(repo, commit)
        self._repo, self._commit = repo, commit
        with _hub_errors(repo, commit):
            tree = HfApi().list_repo_tree(repo, revision=commit, recursive=True)
            self.sizes = {file.path: file.size for file in tree if isinstance(file, RepoFile)}

    def label(self, name: str = "") -> str:
        return f"{self._repo}/{name}" if name else self._repo

    def stamp(self, name: str) -> str:
        return f"revision {self._commit}"

    def _cached(self, name: str) -> Path | None:
        path = cached_path(self._repo, name, revision=self._commit)
        return Path(path) if isinstance(path, str) else None

    def head(self, name: str, size: int) -> bytes:
        with _hub_errors(self._repo, self._commit):
            if path := self._cached(name):
                with path.open("rb") as file:
                    return file.read(size)
            return self._download_head(name, size) if size else b""

    def _download_head(self, name: str, size: int) -> bytes:
        data = bytearray()
        with http_stream_backoff(
            "GET",
            hf_hub_url(self._repo, name, revision=self._commit),
            headers={
                **build_hf_headers(),
                "Range": f"bytes=0-{size - 1}",
                "Accept-Encoding": "identity",
            },
            timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
        ) as response:
            hf_raise_for_status(response)
            # A server that ignores the range starts at byte 0 too: we just hang up on it.
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) > size:
                    break
        if len(data) < size:
            raise ConnectionError("the reply was cut short")
        return bytes(data[:size])

    def prepare(self, names: Collection[str], *, progress: bool) -> None:
        # The cache gets a whole model, shards last: offline, a missing shard is noticed, while a
        # missing tokenizer is not.
        wanted = sorted({*names, CONFIG, INDEX} & self.sizes.keys(), key=is_weights)
        missing = [name for name in wanted if not self._cached(name)]
        needed = sum(self.sizes[name] for name in missing)
        with _hub_errors(self._repo, self._commit):
            cache = Path(constants.HF_HUB_CACHE)
            cache.mkdir(parents=True, exist_ok=True)
            if needed > (free := shutil.disk_usage(cache).free):
                raise Fp8ConvertError(
                    f"Downloading {self._repo} needs {format_size(needed)}, and {cache} has "
                    f"{format_size(free)} free. Free some space, or point HF_HOME at a larger disk."
                )
            with nullcontext() if progress else disable_progress_bars():
                for name in missing:
                    hf_hub_download(self._repo, name, revision=self._commit)

    def open(self, name: str) -> Reader:
        path = self._cached(name)
        if not path or path.stat().st_size != self.sizes[name]:
            raise Fp8ConvertError(
                f"The cached copy of {self.label(name)} is damaged. "
                f"Run `hf download {self._repo} --force-download`."
            )
        return Reader(path)


@contextmanager
def _hub_errors(repo: str, revision: str | None) -> Iterator[None]:
    """The client's own messages are long, and may hold signed addresses, so none is repeated."""
    try:
        yield
    except Fp8ConvertError:
        raise
    except errors.GatedRepoError as error:
        raise Fp8ConvertError(
            f"{repo} is gated. Ask for access on its Hub page, then run `hf auth login`."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise Fp8ConvertError(
            f"{repo} has no revision '{revision}'. Give a branch, a tag or a commit after the @."
        ) from error
    except Exception as error:  # the two supported major versions use different HTTP libraries
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
            named = f"{repo}@{revision}" if revision else repo
            raise Fp8ConvertError(
                f"'{named}' is neither a path nor a Hub repo that you can read. "
                "Check the spelling; for a private repo, run `hf auth login`."
            ) from error
        if isinstance(error, OSError) and error.errno:
            raise Fp8ConvertError(
                f"Cannot use the Hub cache at {constants.HF_HUB_CACHE}: {error.strerror}. "
                "Mend that, or point HF_HOME at another folder."
            ) from error
        cause = f"HTTP {status}" if status else type(error.__cause__ or error).__name__
        raise _Unreachable(
            f"'{repo}' is not a path, and the Hub could not be asked for it ({cause}). "
            "Check the spelling, the network and HF_HUB_OFFLINE, then run again."
        ) from error
