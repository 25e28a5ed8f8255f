"""Resolve a source argument to its files, and join several sources into one set of files."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace

from fp8convert.arguments import PathLike, expand
from fp8convert.errors import BrokenCheckpoint, Fp8ConvertError, explained
from fp8convert.storage.account import AS_ASKED, Part, named_by
from fp8convert.storage.documents import CONFIG, STAGING
from fp8convert.storage.files import Files
from fp8convert.storage.listing import Listing, read_listing
from fp8convert.storage.local import LocalFiles
from fp8convert.storage.overlay import Router, with_config_from
from fp8convert.storage.tensors import Tensor
from fp8convert.storage.trainers.saves import open_save

HUB_ID = re.compile(r"\w[\w.-]*(?:/\w[\w.-]*)?", re.ASCII)
_ON_HUB = re.compile(rf"({HUB_ID.pattern})(?<!\.safetensors)(?:@(\S+))?", re.ASCII)


def finished(files: Files) -> Files:
    path = files.path
    if path and (path / STAGING).is_dir() and not (path / CONFIG).exists():
        raise BrokenCheckpoint(
            f"{files.label()} is an unfinished conversion. Run its command again to finish it."
        )
    return files


def locate(
    source: PathLike,
    download: bool = False,
    config_from: PathLike | None = None,
    leave_out: Sequence[str] = (),
) -> Files:
    """Return a source's files. `config_from` is a model whose config and tokenizer it takes."""
    files = without_files(find_files(source, download), leave_out)
    if config_from is None:
        return open_save(files, None, leave_out)
    configured = without_files(find_files(config_from, download), leave_out)
    return with_config_from(open_save(finished(files), configured, leave_out), configured)


def without_files(files: Files, globs: Sequence[str]) -> Files:
    """Forget the files that the globs name, as if they had been deleted."""
    names = [name for name in filter(named_by(globs), files.sizes) if name != files.only_shard]
    for name in names:
        del files.sizes[name]
    files.account += tuple(Part(files.origin.name, "file", n, "left out", AS_ASKED) for n in names)
    return files


def find_files(source: PathLike, download: bool) -> Files:
    text = os.fspath(source)
    path = expand(text)
    with explained(f"read {text}"):
        if text and path.exists():
            return LocalFiles(path)
    if isinstance(source, str) and (hub_id := _ON_HUB.fullmatch(text)):
        # Imported here, so that a local source does not load the slow Hub client.
        from fp8convert.storage.hub.files import open_hub

        return open_hub(hub_id[1], hub_id[2], download)
    raise Fp8ConvertError(
        f"'{text}' is neither a path nor a Hub repo. Check the spelling: a source is a folder, "
        "a .safetensors file, or ORG/NAME with an optional @REVISION."
    )


class JoinedFiles(Router):
    """Several sources as one. The first keeps its file names; others get /1/, /2/ and so on."""

    def __init__(self) -> None:
        self.members, self.sizes = [], {}

    def add(self, member: Files | Listing) -> Listing:
        """Add a source, and return its listing with the file names that it has here."""
        source = member if isinstance(member, Listing) else read_listing(member)
        if not (prefix := self.join(source.files)):
            self.origin = source.files.origin
            return source
        shards = {
            prefix + name: _in_file(tensors, prefix + name)
            for name, tensors in source.shards.items()
        }
        return replace(source, shards=shards)

    def join(self, member: Files) -> str:
        """Add any files, and return the prefix that their names have here."""
        prefix = f"/{len(self.members)}/" if self.members else ""
        self.members.append(member)
        self.sizes |= {prefix + name: size for name, size in member.sizes.items()}
        return prefix

    def _resolve(self, name: str) -> tuple[Files, str]:
        if not name.startswith("/"):
            return self.members[0], name
        _, number, name = name.split("/", 2)
        return self.members[int(number)], name


def _in_file(tensors: Sequence[Tensor], file: str) -> list[Tensor]:
    return [Tensor(name, dtype, shape, offset, file) for name, dtype, shape, offset, _ in tensors]
