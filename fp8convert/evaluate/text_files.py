"""Read a text file in pieces, in the encoding that it was saved in."""

import io
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import filterfalse, islice
from typing import IO

from fp8convert.arguments import PathLike, expand
from fp8convert.errors import Fp8ConvertError, explained
from fp8convert.messages import format_size
from fp8convert.storage.documents import MAX_DOCUMENT_BYTES

UTF8 = "utf-8-sig"  # with or without a byte-order mark
_PIECE = 1 << 18  # characters
_BLOCK, _SAMPLED_BLOCKS = 4096, 48
# The middle of a long run of ASCII, which would outweigh the characters that tell encodings apart.
_FAR_ASCII = re.compile(rb"(?<=[\x01-\x7f]{40})[\x01-\x7f]+(?=[\x01-\x7f]{40})")
# chardet's confidence grows with the text, and is 0.1 for many a short one that it reads right.
# It reads wrong ones mostly where another reading scores as well. Among equals it picks
# Windows-1252 if that is one, and a few accents in English always give such a tie.
_LEAST_CONFIDENCE, _LEAST_LEAD = 0.05, 1.005


class TextFile:
    def __init__(self, path: PathLike, label: str = "") -> None:
        self.label, place = label or str(path), expand(path)  # the label is for messages
        self._open: Callable[[], IO[bytes]] = lambda: place.open("rb")
        with explained(f"read {path}"):
            if not place.is_file():  # a pipe can be read only once
                with self._open() as pipe:
                    self._open = partial(io.BytesIO, pipe.read(MAX_DOCUMENT_BYTES + 1))
            with self._open() as file:
                if file.seek(0, io.SEEK_END) > MAX_DOCUMENT_BYTES:
                    raise Fp8ConvertError(
                        f"{path} is over the limit of {format_size(MAX_DOCUMENT_BYTES)}. Only the "
                        "start of a text is used, so give that, as from `head -n 10000`."
                    )
                self.encoding = _encoding_of(_sample(file), self.label)

    def pieces(self) -> Iterator[str]:
        """Yield the text with `\\n` for each line ending, and no white space around it."""
        space, begun = list[str](), False
        for piece in self._decoded():
            if "\0" in piece:
                raise Fp8ConvertError(f"{self.label} is not text. Give a UTF-8 text file.")
            if not begun:
                piece = piece.lstrip()
            if words := piece.rstrip():
                yield from space
                yield words
                space, begun = [], True
            if piece != words:
                space.append(piece[len(words) :])
        if not begun:
            raise Fp8ConvertError(f"{self.label} is empty. Give a file with some text.")

    def _decoded(self) -> Iterator[str]:
        with explained(f"read {self.label}"), io.TextIOWrapper(self._open(), self.encoding) as text:
            try:
                yield from iter(partial(text.read, _PIECE), "")
            except UnicodeDecodeError as error:
                at = text.buffer.tell() - len(error.object) + error.start
                name = self.encoding.removesuffix("-sig").upper()
                raise Fp8ConvertError(
                    f"{self.label} is {name} but for byte {at:,}. It may have been cut in the "
                    "middle of a character, as `head -c` does, or hold some text in another "
                    f"encoding. Mend it there, or drop such bytes: `iconv -c -f {name} -t UTF-8`."
                ) from error


def _sample(file: IO[bytes]) -> bytes:
    """Return the first blocks that are not all ASCII, since those tell encodings apart."""
    file.seek(0)
    blocks = filterfalse(bytes.isascii, iter(partial(file.read, _BLOCK), b""))
    sample = b"".join(islice(blocks, _SAMPLED_BLOCKS))
    file.seek(0)
    return sample or file.read(_BLOCK)


def _encoding_of(sample: bytes, label: str) -> str:
    # UTF-8 is not left to a guess: chardet takes it for another encoding after one stray byte, and
    # ASCII for UTF-7 or HZ if it has their escapes.
    if _is_mostly_utf8(sample):
        return UTF8
    import chardet  # slow to import, and few texts need it

    best, *others = chardet.detect_all(
        _FAR_ASCII.sub(b"", sample), ignore_threshold=True, prefer_superset=True
    )
    if not (encoding := best["encoding"]):
        raise Fp8ConvertError(f"{label} is not text. Give a UTF-8 text file, uncompressed.")
    reading = sample.decode(encoding, "ignore")
    rivals = (
        other["confidence"]
        for other in others
        if sample.decode(other["encoding"] or encoding, "ignore") != reading
    )
    rival = 0 if encoding == "Windows-1252" else next(rivals, 0)
    if best["confidence"] <= max(_LEAST_CONFIDENCE, _LEAST_LEAD * rival):
        raise Fp8ConvertError(
            f"{label} is not UTF-8, and its encoding is uncertain: it may be {encoding}. Save it "
            "as UTF-8, as `iconv -f ENCODING -t UTF-8` does."
        )
    return encoding


def _is_mostly_utf8(sample: bytes) -> bool:
    """A byte-order mark counts as a character. Zeros are valid, but a sign of UTF-16."""
    valid = sample.decode("utf-8", "ignore")
    stray_bytes = len(sample) - len(valid.encode())
    beyond_ascii = len(valid) - len(valid.encode("ascii", "ignore"))
    return stray_bytes <= beyond_ascii and "\0" not in valid
