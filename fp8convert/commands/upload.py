"""`upload`: verify an FP8 checkpoint and publish it in a Hub repo, in one commit."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from fp8convert.arguments import PathLike, expand
from fp8convert.errors import Fp8ConvertError, explained
from fp8convert.formats import read_quant_config
from fp8convert.formats.config import quantization_config
from fp8convert.messages import Progress, some
from fp8convert.planning.card import has_gating_form
from fp8convert.planning.layout import Plan
from fp8convert.storage.documents import CARD, CONFIG, INDEX, MANIFEST, Document
from fp8convert.storage.listing import read_listing
from fp8convert.storage.local import LocalFiles
from fp8convert.storage.migrations import read_manifest
from fp8convert.storage.side_files import affects_loading, files_listed, is_weights, stray_files

if TYPE_CHECKING:  # the Hub's client is slow to import, and `convert` imports this module
    from fp8convert.storage.hub.publishing import Branch, Repo

_MOST_NAMED = 100


@dataclass(frozen=True, kw_only=True)
class UploadResult:
    repo: str
    url: str  # of the commit or the pull request, or else of the repo
    commit: str | None  # None in a dry run, and if the repo held these files already
    private: bool
    created: bool  # the repo is new, or in a dry run would be
    dry_run: bool
    uploaded: tuple[str, ...]
    unchanged: tuple[str, ...]
    deleted: tuple[str, ...]  # old shards, and an earlier conversion's files that affect loading
    uploaded_bytes: int
    seconds: float
    notes: tuple[str, ...]
    warnings: tuple[str, ...]


def open_repo(
    name: str, revision: str | None = None, create_pr: bool = False, replace: bool = False
) -> tuple["Repo", "Branch"]:
    """Open the repo without creating it, and fail unless an upload may go there."""
    from fp8convert.storage.hub.publishing import Repo

    repo = Repo(name, revision, create_pr)
    head = repo.head()
    has_weights = any(is_weights(name) for name in head.files)
    if has_weights and not replace and not read_quant_config(quantization_config(head.config)):
        raise Fp8ConvertError(
            f"{repo.name} holds a model that is not FP8, perhaps the source. Choose another repo, "
            "or run `fp8convert upload` with --replace."
        )
    return repo, head


def check_planned_upload(plan: Plan, repo: str, public: bool) -> None:
    """Raise now what `upload` would once the plan is written. It gives the warnings then."""
    (target, head), quiet = open_repo(repo), Progress(False)
    names = [file.name for file in plan.files]
    card = b"".join(data for file in plan.files if file.name == CARD for _, data in file.known)
    _check_exposures(target, public, names, card, plan.manifest, quiet)
    _stale_files(target.name, head, names, False, quiet)


def upload(
    folder: PathLike,
    repo: str,
    *,
    public: bool = False,
    revision: str | None = None,
    create_pr: bool = False,
    replace: bool = False,
    dry_run: bool = False,
    progress: bool = False,
) -> UploadResult:
    """Verify an FP8 checkpoint, and publish it in one commit. A rerun sends only what is missing.

    Args:
        folder: The checkpoint.
        repo: A Hub id. A missing repo is created.
        public: Make a new repo public. An existing one keeps its visibility. A public one takes a
            gated model, or files that the conversion did not write, only with this.
        revision: The branch, which is created if it is missing.
        create_pr: Open a pull request in place of a commit on the branch.
        replace: Allow this to replace a model that is not FP8, or one whose side files would stay.
        dry_run: Say what would be sent and deleted, and change nothing.
        progress: Show notes and progress on stderr.
    """
    from fp8convert.storage.hub.publishing import LocalFile, differing

    report, path = Progress(progress), expand(folder)
    if not path.is_dir():
        raise Fp8ConvertError(f"{folder} is not a folder. Give the output of `fp8convert convert`.")
    target, head = open_repo(repo, revision, create_pr, replace)
    local, created = LocalFiles(path), not target.exists
    card = _checked_card(path, local, target, head)
    names = _verified_files(folder, local, report)
    manifest = read_manifest(local)
    names = sorted({*names, *(files_listed(manifest) & local.sizes.keys())})
    _check_exposures(target, public, names, card, manifest, report)
    if public and not created and target.private:
        report.warn(f"{target.name} exists and stays private; change that in its settings.")

    with explained(f"read {folder}"):
        files = {name: LocalFile(name, path / name) for name in names}
        changed = {name: files[name] for name in differing(files, head)}
    size = sum(file.size for file in changed.values())
    stale = _stale_files(target.name, head, names, replace, report)
    commit, url = None, target.url
    if not dry_run:
        target.create(public)
        head = target.head() if created else head
        if changed or stale:
            with report.counting("uploading", size) as advance:
                unchanged = partial(local.check_unchanged, names)
                commit, url = target.commit(
                    head, changed, stale, advance, unchanged, report.on_terminal
                )
            target.check(commit, files, stale)
    return UploadResult(
        repo=target.name,
        url=url,
        commit=commit,
        private=target.private if target.exists else not public,
        created=created,
        dry_run=dry_run,
        uploaded=tuple(changed),
        unchanged=tuple(name for name in names if name not in changed),
        deleted=tuple(stale),
        uploaded_bytes=size,
        seconds=report.seconds,
        notes=report.texts(warnings=False),
        warnings=report.texts(warnings=True),
    )


def _checked_card(path: Path, local: LocalFiles, target: "Repo", head: "Branch") -> bytes:
    """Read the card and check that the Hub accepts it. This is quick, so it precedes `verify`."""
    from fp8convert.storage.hub.publishing import LocalFile

    if not {CARD, CONFIG} <= local.sizes.keys():
        return b""
    with explained(f"read {local.label(CARD)}"):
        card = (path / CARD).read_bytes()
        is_new = not LocalFile(CARD, path / CARD).equals(head.files.get(CARD))
    if is_new:
        target.check_card(card, local.label(CARD))
    return card


def _check_exposures(
    target: "Repo",
    public: bool,
    names: Collection[str],
    card: bytes,
    manifest: Document,
    report: Progress,
) -> None:
    private = target.private if target.exists else not public
    for text in _exposures(target, private, names, card, manifest):
        if not (private or public):
            raise Fp8ConvertError(
                f"{text} Or, since {target.name} is public, confirm that with --public."
            )
        report.warn(text)


def _exposures(
    target: "Repo", private: bool, names: Collection[str], card: bytes, manifest: Document
) -> Iterator[str]:
    """Say what would be published that the user may not mean to."""
    if stray := stray_files(names, manifest):
        yield (
            "The upload includes files that the conversion did not write: "
            f"{some(stray, _MOST_NAMED)}. Take out any that are not meant to be published."
        )
    if not private and not target.gated and (sign := _sign_of_gating(card, manifest)):
        yield (
            f"{sign}, but {target.name} is public and not gated, so anyone can download the "
            "weights. Gating is a setting of the repo, not of the card: turn it on at "
            f"{target.url}/settings."
        )


def _stale_files(
    repo: str, head: "Branch", names: Collection[str], replace: bool, report: Progress
) -> list[str]:
    """Return the repo's files to delete. The user's own are never among them."""
    left = head.files.keys() - names
    loading = {name for name in left if is_weights(name) or affects_loading(name)}
    stale = (left & head.shards) | (loading & head.converted)
    if others := sorted(filter(affects_loading, loading - stale)):
        text = (
            f"{repo} also holds files that stay, and that change how this model loads: "
            f"{some(others, _MOST_NAMED)}. Delete them there if they are not this model's."
        )
        if not replace:
            raise Fp8ConvertError(f"{text} If they are, run `fp8convert upload` with --replace.")
        report.warn(text)
    if others := sorted(filter(is_weights, loading - stale)):
        text = f"{repo} also holds other weights, which stay: {some(others)}."
        report.warn(f"{text} Delete them there if they are not this model's.")
    return sorted(stale)


def _sign_of_gating(card: bytes, manifest: Document) -> str | None:
    from fp8convert.storage.hub.publishing import is_gated

    match manifest:
        case {"source": {"name": str(source), "revision": str()}} if is_gated(source):
            return f"The source, {source}, is gated"
        case {"choices": {"base_model": str(base)}} if is_gated(base):
            return f"The base model, {base}, is gated"
    return "The card has a gated model's form (extra_gated_*)" if has_gating_form(card) else None


def _verified_files(folder: PathLike, local: LocalFiles, report: Progress) -> list[str]:
    """Verify the model, and return the names of its files."""
    from fp8convert.commands.verify import verify

    for finding in verify(expand(folder), progress=report.shown).findings:
        if finding.severity == "error":
            raise Fp8ConvertError(
                f"{folder} is not uploaded. {finding.text} {finding.fix} `fp8convert verify` says "
                "more."
            )
        report.warn(finding.text)
    source = read_listing(local)
    report.add(source.notes)
    documents = {CARD, CONFIG, INDEX, MANIFEST} & local.sizes.keys()
    return sorted({*source.shards, *source.side_files, *documents})
