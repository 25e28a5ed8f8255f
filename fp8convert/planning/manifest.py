"""`fp8convert.json`: the source, and every choice that decides the bytes."""

from collections.abc import Iterable
from dataclasses import asdict

from fp8convert.checkpoint.documents import Document
from fp8convert.checkpoint.files import Origin
from fp8convert.planning.choices import Choices
from fp8convert.quant.recipes import Block

FORMAT_VERSION = 1


def build_manifest(
    origin: Origin, choices: Choices, block: Block, files: Iterable[str]
) -> Document:
    """It has no time, host, path or program version, so two runs give identical folders."""
    return {
        "format_version": FORMAT_VERSION,
        "source": asdict(origin),
        "choices": {
            "recipe": choices.recipe.name,
            "block": list(block),
            "keep": sorted(set(choices.keep)),
            "quantize": sorted(set(choices.quantize)),
        },
        "files": sorted(files),
    }
