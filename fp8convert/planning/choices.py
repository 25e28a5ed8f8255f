"""The options that decide the output's bytes. Devices, threads and memory are not among them."""

from dataclasses import dataclass

from fp8convert.quant.recipes import Block, Recipe


@dataclass(frozen=True)
class Choices:
    recipe: Recipe
    block: Block | None = None  # None lets the shapes decide
    keep: tuple[str, ...] = ()
    quantize: tuple[str, ...] = ()
