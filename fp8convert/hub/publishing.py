"""A folder's files into a Hub repo, in one commit that is then checked."""

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from huggingface_hub import (
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    RepoFile,
    errors,
    get_token,
)
from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

from fp8convert.checkpoint.documents import CONFIG, INDEX, Document
from fp8convert.errors import BrokenCheckpoint, Fp8ConvertError, explain
from fp8convert.hub.errors import cause_of
from fp8convert.hub.files import HubFiles
from fp8convert.hub.retries import is_network_error, retried, status_of

_SHARD = re.compile(r"model(\.safetensors)?(-\d+-of-\d+)?\.safetensors")


@dataclass(frozen=True)
class Head:
    """A branch as it is now. A repo or a branch that does not exist has no commit."""

    commit: str | None
    files: Mapping[str, RepoFile]
    config: Document
    shards: frozenset[str]  # and their index


@contextmanager
def _writing(repo: str) -> Iterator[None]:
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
        status = status_of(error)
        if isinstance(error, OSError) and error.errno and not is_network_error(error):
            raise explain(f"read {error.filename}", error) from error
        step = {
            400: "Check the model card's metadata and the branch's name, then run again",
            401: "The token is wrong or has expired: run `hf auth login`, then run again",
            403: "Your token may not write there: use one that may, or `upload --create-pr`",
            404: "Your token cannot see that repo or its owner: check both",
            412: "The branch changed during the upload: run again",
        }.get(status or 0, "Run the same command to go on")
        raise Fp8ConvertError(
            f"Cannot upload to {repo} ({cause_of(error)}). {step}; finished shards are not sent "
            "twice."
        ) from error


class Repo:
    def __init__(self, name: str, revision: str | None, create_pr: bool) -> None:
        """Fails unless the token may write there, as far as can be known without writing."""
        self._api, self._revision, self._create_pr = HfApi(), revision, create_pr
        if not get_token():
            raise Fp8ConvertError("An upload needs a token. Run `hf auth login`, or set HF_TOKEN.")
        self.name, self.exists, self.private = name, False, True
        with _writing(name):
            user = retried(self._api.whoami, first_contact=True)
            self.name = name if "/" in name else f"{user['name']}/{name}"
            with suppress(errors.RepositoryNotFoundError):
                self.private, self.exists = (
                    bool(retried(partial(self._api.repo_info, self.name)).private),
                    True,
                )
            if self.exists:
                retried(partial(self._api.auth_check, self.name, write=not create_pr))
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

    def head(self) -> Head:
        """A new branch starts from the main one."""
        if not self.exists:
            return Head(None, {}, {}, frozenset())
        with _writing(self.name):
            try:
                commit = retried(
                    partial(self._api.repo_info, self.name, revision=self._revision)
                ).sha
            except errors.RevisionNotFoundError:
                commit = retried(partial(self._api.repo_info, self.name)).sha
            return self._at(str(commit))

    def _at(self, commit: str) -> Head:
        files, documents = HubFiles(self.name, commit, download=False), dict[str, Document]()
        for name in {CONFIG, INDEX} & files.sizes.keys():
            with suppress(BrokenCheckpoint):
                documents[name] = files.document(name)
        listed = documents.get(INDEX, {}).get("weight_map")
        indexed = set(map(str, listed.values())) if isinstance(listed, dict) else set()
        shards = (
            n
            for n in files.sizes
            if n == INDEX or _SHARD.fullmatch(n) or (n in indexed and n.endswith(".safetensors"))
        )
        return Head(commit, files.entries, documents.get(CONFIG, {}), frozenset(shards))

    def create(self, public: bool) -> None:
        """The repo and the branch, where they are missing."""
        with _writing(self.name):
            if not self.exists:
                retried(
                    partial(self._api.create_repo, self.name, private=not public, exist_ok=True)
                )
                self.private, self.exists = (
                    bool(retried(partial(self._api.repo_info, self.name)).private),
                    True,
                )
            if self._revision and not retried(
                partial(self._api.revision_exists, self.name, self._revision)
            ):
                retried(
                    partial(
                        self._api.create_branch, self.name, branch=self._revision, exist_ok=True
                    )
                )

    def commit(
        self,
        parent: Head,
        additions: Mapping[str, "LocalFile"],
        deletions: list[str],
        advance: Callable[[int], object],
        before_commit: Callable[[], None],
        bars: bool,
    ) -> tuple[str, str]:
        """Returns the commit, and the address of it or of its pull request."""
        where: dict[str, Any] = {"revision": self._revision, "create_pr": self._create_pr}
        with _writing(self.name), nullcontext() if bars else disable_progress_bars():
            for file in additions.values():
                send = partial(
                    self._api.preupload_lfs_files,
                    self.name,
                    [file.operation],
                    free_memory=False,
                    **where,
                )
                retried(send)
                advance(file.size)
            before_commit()
            operations: list[Any] = [
                *(file.operation for file in additions.values()),
                *map(CommitOperationDelete, deletions),
            ]
            attempts = count()

            def attempt() -> tuple[str, str]:
                # A commit whose answer was lost may have landed all the same.
                now = self.head() if next(attempts) else parent
                if now.commit != parent.commit and not differing(additions, now):
                    return str(now.commit), f"{self.url}/commit/{now.commit}"
                with self._once() if self._create_pr else nullcontext():
                    made = self._api.create_commit(
                        self.name,
                        operations,
                        commit_message="Upload the FP8 model",
                        parent_commit=parent.commit,
                        **where,
                    )
                return made.oid, made.pr_url or made.commit_url

            return retried(attempt)

    @contextmanager
    def _once(self) -> Iterator[None]:
        """A pull request whose answer was lost may be open, and a retry would open another."""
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

    def check(self, commit: str, files: Mapping[str, "LocalFile"], deleted: list[str]) -> None:
        with _writing(self.name):
            head = self._at(commit)
        if wrong := differing(files, head) + [name for name in deleted if name in head.files]:
            raise Fp8ConvertError(
                f"After commit {commit}, {wrong[0]} in {self.name} is not what was sent. "
                "Run the same command again; if the repo has a .gitignore, check that too."
            )


class LocalFile:
    def __init__(self, name: str, path: Path) -> None:
        self._path, self.operation = path, CommitOperationAdd(name, path)
        self.size = self.operation.upload_info.size

    def equals(self, remote: RepoFile | None) -> bool:
        """By size, and by the hash that the Hub reports: a large file's SHA-256, or else Git's."""
        if remote is None or remote.size != self.size:
            return False
        if remote.lfs:
            return remote.lfs.sha256 == self.operation.upload_info.sha256.hex()
        blob = b"blob %d\0" % self.size + self._path.read_bytes()
        return remote.blob_id == hashlib.sha1(blob, usedforsecurity=False).hexdigest()


def differing(files: Mapping[str, LocalFile], head: Head) -> list[str]:
    return [name for name, file in files.items() if not file.equals(head.files.get(name))]
