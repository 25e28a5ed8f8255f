"""The plan: the output's files in the order of their commit, and its manifest."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass

from fp8convert.messages import Note
from fp8convert.storage.documents import (
    CARD,
    CONFIG,
    MANIFEST,
    Document,
    parse_document,
    render_document,
)
from fp8convert.storage.files import Origin
from fp8convert.storage.listing import SHARD
from fp8convert.storage.migrations import format_version
from fp8convert.stream.jobs import OutputFile, sources_of
from fp8convert.stream.stats import AddedError

_MOST_DIGESTED_BYTES = 100_000_000  # the largest tokenizers have some 50 MB


def gets_digest(name: str, size: int) -> bool:
    """Return whether an output is one of the small files that people edit."""
    return size <= _MOST_DIGESTED_BYTES and name != MANIFEST and not SHARD.fullmatch(name)


def render_manifest(manifest: Document, digests: Mapping[str, str]) -> bytes:
    return render_document(manifest | {"digests": dict(sorted(digests.items()))})


@dataclass(frozen=True)
class Plan:
    files: tuple[OutputFile, ...]  # in the order of the commit, with the config last
    manifest: Document  # without its digests, which only the commit knows
    notes: tuple[Note, ...]
    card_with: Callable[[AddedError | None], bytes] | None = None  # adds the error to the card

    @classmethod
    def of(
        cls,
        files: Sequence[OutputFile],
        card: bytes,
        config: Document,
        origin: Origin,
        choices: Document,
        notes: Sequence[Note],
    ) -> "Plan":
        files = [*files, OutputFile.of(CARD, card)] if card else files
        # No time, host, path or program version, so that two runs give identical folders.
        manifest = {
            "format_version": format_version(choices),
            "source": asdict(origin),
            "choices": choices,
            "files": sorted([*(file.name for file in files), MANIFEST, CONFIG]),
        }
        last = OutputFile.of(CONFIG, render_document(config))
        blanks = {f.name: "0" * 64 for f in (*files, last) if gets_digest(f.name, f.size)}
        size = len(render_manifest(manifest, blanks))
        return cls((*files, OutputFile(MANIFEST, size), last), manifest, tuple(notes))

    @property
    def config(self) -> Document:
        return parse_document(b"".join(data for _, data in self.files[-1].known), CONFIG)

    @property
    def is_calibrated(self) -> bool:
        return bool(self.manifest["choices"].get("calibrate"))

    @property
    def source_files(self) -> list[str]:
        return sources_of(self.files)

    @property
    def weight_bytes(self) -> int:
        return sum(file.size for file in self.files if file.is_shard)

    @property
    def output_bytes(self) -> int:
        return sum(file.size for file in self.files)
