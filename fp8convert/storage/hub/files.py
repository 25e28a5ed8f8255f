"""A model on the Hub, at one commit. Uncached files are read with range requests."""

import os
import re
import shutil
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from pathlib import Path
from queue import Empty, Full, Queue
from threading import Event, Lock, Thread
from urllib.parse import urljoin

from huggingface_hub import (
    HfApi,
    RepoFile,
    constants,
    get_cached_repo_tree,
    get_hf_file_metadata,
    get_session,
    hf_hub_download,
    hf_hub_url,
)
from huggingface_hub import try_to_load_from_cache as cached_path
from huggingface_hub.errors import CachedRepoTreeNotFoundError, HfHubHTTPError
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    disable_progress_bars,
    get_token_to_send,
    hf_raise_for_status,
)

from fp8convert.arguments import MIB
from fp8convert.errors import Fp8ConvertError, Stopped
from fp8convert.messages import Note, format_size
from fp8convert.storage.account import Part
from fp8convert.storage.documents import CARD, CONFIG, INDEX, MANIFEST
from fp8convert.storage.files import Files, Origin, Reader, Span
from fp8convert.storage.hub.errors import Unreachable, reading, retried, status_of, wait_after
from fp8convert.storage.local import FileReader, LocalFiles
from fp8convert.storage.side_files import (
    QUANTIZATION_FILES,
    TOKENIZER,
    affects_loading,
    has_tokenizer,
    is_in_folder_of_copies,
    is_weights,
)
from fp8convert.storage.tensors import Tensor


@dataclass(frozen=True)
class Login:
    """A token, and the one Hub that it may be sent to."""

    endpoint: str
    token: str | None = field(default=None, repr=False)  # None means this machine's token

    @classmethod
    def of_this_process(cls) -> "Login":
        return cls(constants.ENDPOINT, get_token_to_send(None))


class Addresses:
    """The signed URLs that the Hub redirects large files to. Reads there avoid its rate limits."""

    def __init__(self, repo: str, commit: str) -> None:
        self._repo, self._commit, self._login = repo, commit, Login(constants.ENDPOINT)
        self._known: dict[str, str] = {}
        self._locks: dict[str, Lock] = {}

    def __reduce__(self) -> tuple[type["Addresses"], tuple[str, str]]:
        """Leave out the token and the signed URLs, since a pickle may be written to disk."""
        return Addresses, (self._repo, self._commit)

    def use(self, login: Login) -> None:
        """Use another machine's login, unless this one is set up for a different Hub."""
        if not os.environ.get("HF_ENDPOINT") or login.endpoint == constants.ENDPOINT:
            self._login = login

    def on_hub(self, name: str) -> str:
        return hf_hub_url(self._repo, name, revision=self._commit, endpoint=self._login.endpoint)

    def resolve(self, name: str) -> str:
        """Resolve the URL with HEAD, since a GET's redirect may be signed for its range only."""
        with self._locks.setdefault(name, Lock()):
            if not (address := self._known.get(name)):
                url = self.on_hub(name)
                # By default the client asks for Xet's metadata, which may come with no redirect.
                found = get_hf_file_metadata(url, self._login.token, headers={"Accept": "*/*"})
                address = self._known[name] = urljoin(url, found.location)
            return address

    def forget(self, name: str) -> None:
        self._known.pop(name, None)

    def headers_for(self, url: str) -> dict[str, str]:
        """Return the request headers. The token is only sent to the Hub itself."""
        on_hub = url.startswith(f"{self._login.endpoint}/")
        return build_hf_headers(token=self._login.token) if on_hub else {}


_GAP = 1 << 20  # reading through a gap this large is cheaper than a new request
_CHUNKS_AHEAD = 4
_RANGES_TRIED = 4  # for the next read: codes and scales lie apart, so they need two requests
_POLL = 0.05

# Yields the bytes of a span. It may wait on the event between retries, and stops once that is set.
Fetch = Callable[[Span, Event], Generator[bytes, None, None]]


class _Range:
    """One request. It runs on its own thread, so a reader can abandon it at any time."""

    def __init__(self, fetch: Fetch, span: Span) -> None:
        self.at, self.end = span
        self._fetch, self._chunk = fetch, memoryview(b"")
        self._queue: Queue[bytes | BaseException] | None = None
        self.closed = Event()

    def _download(self, span: Span, queue: "Queue[bytes | BaseException]") -> None:
        def put(item: bytes | BaseException) -> None:
            while not self.closed.is_set():
                with suppress(Full):
                    queue.put(item, timeout=_POLL)
                    return

        try:
            with closing(self._fetch(span, self.closed)) as chunks:
                for chunk in chunks:
                    put(chunk)
        except BaseException as error:
            put(error)

    def _next_chunk(self, stop: Event | None) -> memoryview:
        if self._queue is None:
            self._queue = Queue(_CHUNKS_AHEAD)
            Thread(
                target=self._download, args=((self.at, self.end), self._queue), daemon=True
            ).start()
        while not (stop and stop.is_set()):
            with suppress(Empty):
                if isinstance(item := self._queue.get(timeout=_POLL), BaseException):
                    raise item
                return memoryview(item)
        raise Stopped

    def read_into(self, buffer: memoryview, offset: int, stop: Event | None) -> None:
        while buffer:
            self._chunk = self._chunk or self._next_chunk(stop)
            count = min(len(self._chunk), offset - self.at or len(buffer))
            if self.at == offset:
                buffer[:count] = self._chunk[:count]
                buffer, offset = buffer[count:], offset + count
            self._chunk, self.at = self._chunk[count:], self.at + count


class RangeReader(Reader):
    """A reader for one thread. A read outside `spans` costs an extra request."""

    def __init__(self, fetch: Fetch, spans: Sequence[Span], stop: Event | None) -> None:
        self._fetch, self._stop = fetch, stop
        self._ranges: list[_Range] = []
        for start, end in spans:
            recent = self._ranges[-_RANGES_TRIED:]
            if near := [request for request in recent if 0 <= start - request.end <= _GAP]:
                max(near, key=attrgetter("end")).end = end
            else:
                self._ranges.append(_Range(fetch, (start, end)))

    def read_into(self, buffer: memoryview, offset: int) -> None:
        end = offset + len(buffer)
        holding = (
            request for request in self._ranges if request.at <= offset <= end <= request.end
        )
        found = max(holding, key=attrgetter("at"), default=None)
        if found is None:
            self._ranges.append(found := _Range(self._fetch, (offset, end)))
        found.read_into(buffer, offset, self._stop)
        if found.at == found.end:
            self._ranges.remove(found)

    def close(self) -> None:
        for unfinished in self._ranges:
            unfinished.closed.set()


_HEADERS_AT_ONCE = 8
_EXPIRED = (400, 401, 403, 404, 410)  # what storage returns for an expired URL


def open_hub(repo: str, revision: str | None, download: bool) -> Files:
    try:
        return HubFiles(repo, _commit_of(repo, revision), download, revision)
    except Unreachable as error:
        config, state = cached_path(repo, CONFIG, revision=revision), error.state
        if not isinstance(config, str):
            raise
    files = LocalFiles(Path(config).parent)
    text = (
        f"The Hub {state}, so {repo} is read from the cache, at commit "
        f"{Path(config).parent.name}. Files that are not cached, such as a licence, are not read."
    )
    files.notes = (Note(text, warning=True),)
    why = f"it is not in the Hub cache, and the Hub {state}"
    step = f"Run `hf download {repo}` when the Hub can be reached."
    uncached = _uncached(repo, Path(config).parent.name, files.sizes)
    files.account = tuple(Part(repo, "file", name, "stops", why, step) for name in uncached)
    return files


def _uncached(repo: str, commit: str, cached: Collection[str]) -> list[str]:
    """Return the side files that loaders read, and that the cache lacks."""
    try:
        names = [file.path for file in get_cached_repo_tree(repo, revision=commit)]
    except CachedRepoTreeNotFoundError:  # loading the model alone leaves no list, and no tokenizer
        return [] if has_tokenizer(cached) or "preprocessor_config.json" in cached else [TOKENIZER]
    loaded = (name for name in names if affects_loading(name) and not is_in_folder_of_copies(name))
    return [name for name in loaded if name not in cached and name not in QUANTIZATION_FILES]


def _commit_of(repo: str, revision: str | None) -> str:
    """Return the commit. `resolve_revision` would use the cached one after one 5xx, and otherwise
    point the cache's branch at a commit whose files may never be downloaded.
    """
    if revision and re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", revision):
        return revision
    with reading(repo, revision):
        ask = partial(HfApi().repo_info, repo, revision=revision)
        return str(retried(ask, first_contact=True).sha)


class HubFiles(Files):
    def __init__(self, repo: str, commit: str, download: bool, branch: str | None = None) -> None:
        self.origin, self._branch = Origin(repo, commit), branch
        self._repo, self._commit, self._download = repo, commit, download
        self.addresses = Addresses(repo, commit)
        with reading(repo, commit):
            tree = partial(HfApi().list_repo_tree, repo, revision=commit, recursive=True)
            entries = retried(lambda: list(tree()), first_contact=True)
        self.entries = {file.path: file for file in entries if isinstance(file, RepoFile)}
        self.sizes = {name: file.size for name, file in self.entries.items()}

    def label(self, name: str = "") -> str:
        return f"{self._repo}/{name}" if name else self._repo

    def fingerprint(self, name: str) -> str:
        return f"revision {self._commit}"

    def remote_bytes(self, names: Collection[str]) -> int:
        return 0 if self._download else sum(self.sizes[n] for n in names if not self._cached(n))

    def _in_snapshot(self, name: str) -> Path | None:
        path = cached_path(self._repo, name, revision=self._commit)
        return Path(path) if isinstance(path, str) else None

    def _cached(self, name: str) -> Path | None:
        """Return the cached path. Large files are stored by hash, so any commit's copy works."""
        path, large = self._in_snapshot(name), self.entries[name].lfs
        if path or not large or not large.sha256.isalnum():
            return path
        folder = repo_folder_name(repo_id=self._repo, repo_type="model")
        blob = Path(constants.HF_HUB_CACHE, folder, "blobs", large.sha256)
        return blob if blob.is_file() else None

    def headers(self, names: Sequence[str]) -> Iterator[Sequence[Tensor]]:
        pool = ThreadPoolExecutor(_HEADERS_AT_ONCE)
        stop = Event()
        try:
            yield from pool.map(partial(self.header, stop=stop), names)
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)

    def open(self, name: str, spans: Sequence[Span] = (), stop: Event | None = None) -> Reader:
        if not (path := self._cached(name)):
            return RangeReader(partial(self._fetch, name), spans, stop)
        if path.stat().st_size != self.sizes[name]:
            raise Fp8ConvertError(
                f"The cached copy of {self.label(name)} is damaged. "
                f"Run `hf download {self._repo} --force-download`."
            )
        return FileReader(path)

    def _fetch(self, name: str, span: Span, closed: Event) -> Generator[bytes, None, None]:
        """Yield the span's bytes, resuming from the last byte received after a failure."""
        (at, end), failures = span, 0
        with reading(self._repo, self._commit, name):
            while at < end:
                try:
                    for chunk in self._request(name, at, end):
                        if closed.is_set():
                            raise Stopped
                        yield chunk
                        at, failures = at + len(chunk), 0
                except Exception as error:
                    failures += 1
                    if (wait := wait_after(error, failures)) is None or closed.wait(wait):
                        raise

    def _request(self, name: str, start: int, end: int) -> Iterator[bytes]:
        on_hub = self.addresses.on_hub(name)
        large = self.entries[name].lfs or is_weights(name)
        if large and (address := self.addresses.resolve(name)) != on_hub:
            try:
                yield from self._get(address, name, start, end)
                return
            except HfHubHTTPError as error:
                if status_of(error) not in _EXPIRED:
                    raise
                self.addresses.forget(name)
        yield from self._get(on_hub, name, start, end)

    def _get(self, url: str, name: str, start: int, end: int) -> Iterator[bytes]:
        headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        headers |= self.addresses.headers_for(url)
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with get_session().stream("GET", url, headers=headers, timeout=timeout) as response:
            hf_raise_for_status(response)
            self._check_range(name, response.headers.get("Content-Range", ""), start, end)
            for chunk in response.iter_bytes(MIB):
                yield chunk[: end - start]
                if (start := start + len(chunk)) > end:
                    return
        if start < end:
            raise ConnectionError("the reply was cut short")

    def _check_range(self, name: str, answered: str, start: int, end: int) -> None:
        if answered.startswith(f"bytes {start}-"):
            return
        if answered or start:
            raise Fp8ConvertError(
                f"The server of {self.label(name)} did not send the range that was asked for. "
                "Add --download to read the model through the Hub cache."
            )
        if end < self.sizes[name]:  # the whole file is coming, and its start is what we want
            text = "The server ignores ranges, so any weights are read through the Hub cache."
            self._download, self.notes = True, (Note(text),)

    def prepare(self, names: Collection[str], *, progress: bool) -> None:
        if not self._download:
            return
        # Download the whole model, shards last: offline, a missing shard is noticed, while a
        # missing side file may not be.
        wanted = sorted({*names, CARD, CONFIG, INDEX, MANIFEST} & self.sizes.keys(), key=is_weights)
        missing = [name for name in wanted if not self._in_snapshot(name)]
        needed = sum(self.sizes[name] for name in missing if not self._cached(name))
        with reading(self._repo, self._commit):
            cache = Path(constants.HF_HUB_CACHE)
            cache.mkdir(parents=True, exist_ok=True)
            if needed > (free := shutil.disk_usage(cache).free):
                raise Fp8ConvertError(
                    f"Downloading {self._repo} needs {format_size(needed)}, and {cache} has "
                    f"{format_size(free)} free. Free some space, or point HF_HOME at a larger disk."
                )
            with nullcontext() if progress else disable_progress_bars():
                for name in missing:
                    retried(partial(hf_hub_download, self._repo, name, revision=self._commit))
            HfApi().resolve_revision(self._repo, revision=self._branch)  # for later offline runs
