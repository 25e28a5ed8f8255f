"""The user's own audio and image files, which `eval --media` names."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fp8convert.arguments import PathLike, expand
from fp8convert.errors import Fp8ConvertError, explained, shortage
from fp8convert.messages import Note, counted, listed, some

_SUFFIXES = {
    **dict.fromkeys([".wav", ".flac", ".mp3", ".ogg", ".opus"], "audio"),
    **dict.fromkeys([".png", ".jpg", ".jpeg", ".webp", ".bmp"], "image"),
}
_CLIP_SECONDS = 30  # Whisper's feature extractor drops the rest


class Media:
    def __init__(self, places: PathLike | Iterable[PathLike]) -> None:
        self.paths, others = list[Path](), list[str]()
        for place in [places] if isinstance(places, str | os.PathLike) else places:
            with explained(f"read {place}"):
                found = _files_in(expand(place))
            usable = [path for path in found if path.suffix.lower() in _SUFFIXES]
            if not usable:
                raise Fp8ConvertError(
                    f"{place} has no audio or image. Give files that end in "
                    f"{listed(list(_SUFFIXES), 'or')}, or a folder of them."
                )
            self.paths += usable
            others += (path.name for path in found if path.suffix.lower() not in _SUFFIXES)
        self.paths = list(dict.fromkeys(self.paths))
        self.kinds = frozenset(map(medium_of, self.paths))
        self.name = counted(len(self.paths), f"{' or '.join(sorted(self.kinds))} file")
        digest = hashlib.sha256()
        for path in self.paths:
            with explained(f"read {path}"):
                digest.update(path.read_bytes())
        self.digest = digest.hexdigest()[:16]
        self.notes = [Note(f"Left out, as no audio or image: {some(others)}.")] if others else []


def _files_in(place: Path) -> list[Path]:
    place.stat()
    if not place.is_dir():
        return [place]
    below = (path.relative_to(place) for path in sorted(place.rglob("*")) if path.is_file())
    return [place / path for path in below if not any(part[0] == "." for part in path.parts)]


def medium_of(path: Path) -> str:
    return _SUFFIXES[path.suffix.lower()]


def decoded(path: Path, rate: int | None) -> Iterator[Any]:
    """Yield an image, or a sound's clips in mono at this sampling rate."""
    try:
        import soundfile
        import soxr
        from PIL import Image, ImageOps

        if medium_of(path) == "image":
            with Image.open(path) as image:
                upright = ImageOps.exif_transpose(image)
            if upright.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip
                upright = upright.convert("I").point(lambda value: value / 256)
            white = Image.new("RGBA", upright.size, "white")  # as vLLM shows what is transparent
            yield Image.alpha_composite(white, upright.convert("RGBA")).convert("RGB")
            return
        channels, own_rate = soundfile.read(path, dtype="float32", always_2d=True)
        clips = -(-len(channels) // (_CLIP_SECONDS * own_rate))
        if not clips:
            raise ValueError("it is empty")
        for clip in np.array_split(channels.mean(1), clips):
            yield soxr.resample(clip, own_rate, rate)
    except ImportError as error:
        raise Fp8ConvertError(f"--media needs {error.name}: install the `eval` extra.") from error
    except Exception as error:  # each format's decoder has errors of its own
        if shortage(error):
            raise
        raise Fp8ConvertError(f"Cannot decode {path} ({error}). Mend or remove it.") from error
