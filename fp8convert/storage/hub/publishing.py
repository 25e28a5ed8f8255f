"""Put a folder's changed files into a Hub repo in one commit, and check the result."""

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import quote

from huggingface_hub import (
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    RepoFile,
    constants,
    errors,
    get_session,
    get_token,
)
from huggingface_hub.utils import build_hf_headers, disable_progress_bars, hf_raise_for_status  # type: ignore[attr-defined]

from fp8convert.errors import BrokenCheckpoint, Fp8ConvertError
from fp8convert.messages import Advance
from fp8convert.storage.documents import CONFIG, INDEX, MANIFEST, Document
from fp8convert.storage.hub.errors import (
    cause_of,
    is_network_error,
    reason_of,
    response_of,
    retried,
    status_of,
    writing,
)
from fp8convert.storage.hub.files import HubFiles
from fp8convert.storage.migrations import migrated
from fp8convert.storage.side_files import files_listed

_SHARD = re.compile(r"model(\.safetensors)?(-\d+-of-\d+)?\.safetensors")


@dataclass(frozen=True)
class Branch:
    """A branch's current state. `commit` is None if the repo or the branch does not exist."""

    commit: str | None
    files: Mapping[str, RepoFile]
    config: Document
    shards: frozenset[str]  # and their index
    converted: frozenset[str] = frozenset()  # the files that its manifest lists


def head_at(repo: str, commit: str) -> Branch:
    files, documents = HubFiles(repo, commit, download=False), dict[str, Document]()
    for name in {CONFIG, INDEX, MANIFEST} & files.sizes.keys():
        with suppress(BrokenCheckpoint):
            documents[name] = files.document(name)
    listed = documents.get(INDEX, {}).get("weight_map")
    indexed = map(str, listed.values()) if isinstance(listed, dict) else ()
    known = {INDEX, *(name for name in indexed if name.endswith(".safetensors"))}
    shards = frozenset(name for name in files.sizes if name in known or _SHARD.fullmatch(name))
    converted = files_listed(migrated(documents.get(MANIFEST, {}), files.label(MANIFEST)))
    return Branch(commit, files.entries, documents.get(CONFIG, {}), shards, converted)


class LocalFile:
    def __init__(self, name: str, path: Path) -> None:
        self._path, self.operation = path, CommitOperationAdd(name, path)
        self.size = self.operation.upload_info.size

    def equals(self, remote: RepoFile | None) -> bool:
        """Compare by size and by the Hub's hash: SHA-256 for a large file, else the Git blob id."""
        if remote is None or remote.size != self.size:
            return False
        if remote.lfs:
            return remote.lfs.sha256 == self.operation.upload_info.sha256.hex()
        blob = b"blob %d\0" % self.size + self._path.read_bytes()
        digest = hashlib.sha256 if len(remote.blob_id) == 64 else hashlib.sha1  # the repo's choice
        return remote.blob_id == digest(blob, usedforsecurity=False).hexdigest()


def differing(files: Mapping[str, LocalFile], head: Branch) -> list[str]:
    return [name for name, file in files.items() if not file.equals(head.files.get(name))]


_TIMEOUT = 60


def is_gated(repo: str) -> bool:
    """Return whether the repo is gated, or False if unknown: it may be gone, or on another Hub."""
    with suppress(Exception):
        return bool(retried(partial(HfApi().repo_info, repo), first_contact=True).gated)
    return False


class Repo:
    def __init__(self, name: str, revision: str | None, create_pr: bool) -> None:
        """Check that the token has write access, as far as we can tell without writing."""
        self._api, self._revision, self._create_pr = HfApi(), revision, create_pr
        if not get_token():
            raise Fp8ConvertError("An upload needs a token. Run `hf auth login`, or set HF_TOKEN.")
        self.name, self.exists, self.private, self.gated = name, False, True, False
        with writing(name):
            user = retried(self._api.whoami, first_contact=True)
            self.name = name if "/" in name else f"{user['name']}/{name}"
            with suppress(errors.RepositoryNotFoundError):
                self._look_up()
            if self.exists:
                self._ask(self._api.auth_check, write=not create_pr)
        owners = {user["name"].lower(), *(org["name"].lower() for org in user.get("orgs", ()))}
        if user.get("auth", {}).get("accessToken", {}).get("role") == "read":
            raise Fp8ConvertError(
                "Your token may only read. Make one that may write, and log in with it."
            )
        if not self.exists and (owner := self.name.partition("/")[0]).lower() not in owners:
            raise Fp8ConvertError(
                f"{self.name} does not exist for you, and you cannot create a repo under {owner}. "
                f"Check the spelling, or upload to {user['name']}/NAME."
            )

    def _ask(self, request: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        """Call the API for this repo, with retries."""
        return retried(partial(request, self.name, *arguments, **named))

    def _look_up(self) -> None:
        info = self._ask(self._api.repo_info)
        self.exists, self.private, self.gated = True, bool(info.private), bool(info.gated)

    def _call(self, method: str, path: str, **named: Any) -> None:
        """Send a request that the client has no public function for."""
        url, headers = f"{self._api.endpoint}/api/{path}", build_hf_headers()
        hf_raise_for_status(
            get_session().request(method, url, headers=headers, timeout=_TIMEOUT, **named)
        )

    def check_card(self, card: bytes, label: str) -> None:
        """Validate the card early. The client only does so at commit, after all shards are sent."""
        try:
            body = {"content": card.decode(), "repoType": "model"}
        except UnicodeDecodeError as error:
            raise Fp8ConvertError(
                f"{label} is not UTF-8, which the Hub needs. Save it as that, then upload again."
            ) from error
        with writing(self.name):
            try:
                retried(partial(self._call, "POST", "validate-yaml", json=body))
            except errors.BadRequestError as error:
                raise Fp8ConvertError(
                    f"The Hub refuses the metadata of {label}: {reason_of(error) or 'invalid'}. "
                    "Correct it there, then run `fp8convert upload`. Nothing was uploaded."
                ) from error

    def head(self) -> Branch:
        """Return the branch's current state, or the main branch's if this one is new."""
        if not self.exists:
            return Branch(None, {}, {}, frozenset())
        with writing(self.name):
            try:
                commit = self._ask(self._api.repo_info, revision=self._revision).sha
            except errors.RevisionNotFoundError:
                commit = self._ask(self._api.repo_info).sha
            return head_at(self.name, commit)

    def create(self, public: bool) -> None:
        """Create the repo and the branch if they are missing."""
        with writing(self.name):
            if not self.exists:
                self._ask(self._api.create_repo, private=not public, exist_ok=True)
                self._look_up()
            if self._revision and not self._ask(self._api.revision_exists, self._revision):
                self._ask(self._api.create_branch, branch=self._revision, exist_ok=True)

    def commit(
        self,
        parent: Branch,
        additions: Mapping[str, LocalFile],
        deletions: list[str],
        advance: Advance,
        before_commit: Callable[[], None],
        bars: bool,
    ) -> tuple[str, str]:
        """Upload and commit. Return the commit id, and its URL or that of its pull request."""
        where: dict[str, Any] = {"revision": self._revision, "create_pr": self._create_pr}
        with writing(self.name), nullcontext() if bars else disable_progress_bars():
            for file in additions.values():
                with self._with_xets_reason():
                    self._ask(
                        self._api.preupload_lfs_files, [file.operation], free_memory=False, **where
                    )
                advance(file.size)
            before_commit()
            operations: list[Any] = [
                *(file.operation for file in additions.values()),
                *map(CommitOperationDelete, deletions),
            ]
            attempts = count()
            # Older clients reject a SHA-256 commit id, but the Hub accepts a prefix.
            parent_id = constants.REGEX_COMMIT_OID.match(parent.commit or "")

            def attempt() -> tuple[str, str]:
                # The commit may have landed even though its response was lost.
                now = self.head() if next(attempts) else parent
                if now.commit != parent.commit and not differing(additions, now):
                    return str(now.commit), f"{self.url}/commit/{now.commit}"
                with self._once() if self._create_pr else nullcontext():
                    made = self._api.create_commit(
                        self.name,
                        operations,
                        commit_message="Upload the FP8 model",
                        parent_commit=parent_id[0] if parent_id else None,
                        **where,
                    )
                return made.oid, made.pr_url or made.commit_url

            return retried(attempt)

    @contextmanager
    def _with_xets_reason(self) -> Iterator[None]:
        """Ask again why a write token was refused, since hf_xet keeps only the status."""
        try:
            yield
        except Exception as error:
            if response_of(error) is None and 400 <= (status_of(error) or 0) < 500:
                branch = quote(self._revision or "main", safe="")
                path = f"models/{self.name}/xet-write-token/{branch}"
                try:
                    self._call("GET", f"{path}?create_pr=1" if self._create_pr else path)
                except Exception as again:
                    if status_of(again) == status_of(error):
                        raise
            raise

    @contextmanager
    def _once(self) -> Iterator[None]:
        """Prevent retries: a pull request whose response was lost may already be open."""
        try:
            yield
        except Exception as error:
            if (status_of(error) or 0) < 500 and not is_network_error(error):
                raise
            raise Fp8ConvertError(
                f"The Hub did not confirm the pull request ({cause_of(error)}). Look for it at "
                f"{self.url}/discussions, and run again if it is not there."
            ) from error

    @property
    def url(self) -> str:
        return f"{self._api.endpoint}/{self.name}"

    def check(self, commit: str, files: Mapping[str, LocalFile], deleted: list[str]) -> None:
        with writing(self.name):
            head = head_at(self.name, commit)
        if wrong := differing(files, head) + [name for name in deleted if name in head.files]:
            raise Fp8ConvertError(
                f"After commit {commit}, {wrong[0]} in {self.name} is not what was sent. "
                "Run the same command again; if the repo has a .gitignore, check that too."
            )
