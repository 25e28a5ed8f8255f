"""Check an archive's members against their CRC-32 while they are read, in any order.

No byte is read for this, so a member of which only a part is needed is not checked.
"""

import zlib
from dataclasses import dataclass, field
from functools import lru_cache
from threading import Lock

from fp8convert.errors import BadSource
from fp8convert.storage.files import Reader
from fp8convert.storage.trainers.pieces import Member

_POLYNOMIAL, _ONE = 0xEDB88320, 1 << 31  # zlib's, with x^0 in the top bit
_DESCRIPTOR = b"PK\x07\x08"  # torch writes it after each member, and then the checksum
_MOST_WAITING = 1 << 16
_LOCK = Lock()  # not an attribute, since Ray pickles the files


def _product(a: int, b: int) -> int:
    """Multiply two polynomials modulo the CRC's."""
    product = 0
    for bit in reversed(range(32)):
        if a >> bit & 1:
            product ^= b
        b = b >> 1 ^ _POLYNOMIAL if b & 1 else b >> 1
    return product


@lru_cache(maxsize=4096)
def _shift(size: int) -> int:
    """Return x^(8 size). The CRC of A and then B is crc(A) times that for B's size, plus crc(B)."""
    if size < 2:
        return _ONE >> 8 * size
    return _product(_shift(size // 2), _shift(size - size // 2))


@dataclass
class _Coverage:
    end: int  # of the bytes that `crc` covers, from the member's start
    crc: int = 0
    waiting: dict[int, tuple[int, int]] = field(default_factory=dict)  # (end, CRC) by start


class Checksums:
    """What all the readers of one save have seen of its members."""

    def __init__(self) -> None:
        self._seen: dict[tuple[str, int], _Coverage] = {}

    def check(self, reader: Reader, label: str, member: Member, data: memoryview, at: int) -> None:
        """Take in what `reader` has read of a member, and fail if that shows it to be damaged."""
        if (crc := self._add(label, member, data, at)) is None:
            return
        if (saved := member.crc) is None:
            after = reader.read(len(_DESCRIPTOR) + 4, member.end)
            saved = int.from_bytes(after[-4:], "little") if after.startswith(_DESCRIPTOR) else 0
        if saved not in (0, crc):  # torch can be told to write 0
            raise BadSource(
                f"{label} is damaged: its bytes {member.start:,} to {member.end:,} do not have "
                "the checksum that torch saved with them. Copy or download it again."
            )

    def _add(self, file: str, member: Member, data: memoryview, offset: int) -> int | None:
        """If a read completes the member, return its CRC."""
        with _LOCK:
            seen = self._seen.setdefault((file, member.start), _Coverage(member.start))
        start, end = max(offset, seen.end), offset + len(data)
        if start >= end or len(seen.waiting) > _MOST_WAITING:
            return None
        stretch = end, zlib.crc32(data[start - offset :])
        with _LOCK:
            if start < seen.end:  # another thread read the same bytes meanwhile
                return None
            seen.waiting[start] = max(stretch, seen.waiting.get(start, stretch))
            while seen.end in seen.waiting:
                end, crc = seen.waiting.pop(seen.end)
                seen.crc = crc ^ (seen.crc and _product(seen.crc, _shift(end - seen.end)))
                seen.end = end
            if seen.end < member.end:
                return None
            del self._seen[file, member.start]
        return seen.crc
