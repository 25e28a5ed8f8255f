"""Help with typing a command: the nearest word for a mistyped one, and shell completion."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from typer.core import TyperCommand, TyperGroup

from fp8convert.cli.output import failures_reported
from fp8convert.errors import Fp8ConvertError
from fp8convert.messages import did_you_mean, listed

_SYNONYMS = {
    **dict.fromkeys(("quantize", "quantise", "requantize", "compress"), "convert"),
    **dict.fromkeys(("check", "validate"), "verify"),
    **dict.fromkeys(("push", "publish"), "upload"),
    "compare": "diff",
    "evaluate": "eval",
    "help": "--help",
    "version": "--version",
}
_WORDS = {
    "activation_scales": ("float", "ue8m0"),
    "activations": ("dynamic", "static"),
    "block": ("auto", "128x128", "64x64", "32x32"),
    "device": ("auto", "cpu", "cuda"),
    "format": ("fp8", "compressed-tensors", "modelopt"),
    "kv_cache": ("dynamic", "static"),
    "level": ("bytes", "values", "calibrated", "close", "structure"),
    "load": ("transformers", "vllm"),
    "scale_dtype": ("fp32", "bf16", "e8m0"),
}


# The contexts are click's in an older typer, and typer's own in a newer one.
class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with _in_one_line(ctx, args):
            return super().parse_args(ctx, args)


class Commands(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if not args:  # that shows the help
            return super().parse_args(ctx, args)
        with _in_one_line(ctx, args):
            return super().parse_args(ctx, args)

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if (typed := args[0]) not in self.commands and not ctx.resilient_parsing:
            meant = _SYNONYMS.get(typed)
            hint = f"Did you mean {meant}? " if meant else did_you_mean(typed, self.commands)
            choices = listed(list(self.commands), "or")
            with failures_reported("--json" in args):
                raise Fp8ConvertError(f"There is no command '{typed}'. {hint}Choose {choices}.")
        return super().resolve_command(ctx, args)


@contextmanager
def _in_one_line(ctx: Any, args: Sequence[str]) -> Iterator[None]:
    """Report the parser's errors like all others."""
    as_json = "--json" in args
    try:
        yield
    except Exception as error:
        if ctx.resilient_parsing or not hasattr(error, "format_message"):
            raise
        text = f"{error.format_message().rstrip('.')}. "
        if type(error).__name__ == "NoSuchOption":
            typed = getattr(error, "option_name", "")
            flags = (flag for parameter in ctx.command.get_params(ctx) for flag in parameter.opts)
            hint = did_you_mean(typed, (flag for flag in flags if flag.startswith("--")))
            text = f"{ctx.info_name} has no flag {typed}. {hint}"
        with failures_reported(as_json):
            raise Fp8ConvertError(f"{text}See `{ctx.command_path} --help`.") from error


def completer(option: str) -> Callable[[], list[str]] | None:
    """Return what offers a flag's values. Without one, the shell offers files."""
    known = option in (*_WORDS, "recipe", "engine", "gpu", "scheme", "experts")
    return (lambda: list(values_of(option))) if known else None


def values_of(option: str) -> Sequence[str]:
    """The tables are imported only here, since they need numpy."""
    if option == "recipe":
        from fp8convert.quant.recipes import ALL_RECIPES

        return list(ALL_RECIPES)
    if option == "engine":
        from fp8convert.engines.engines import ENGINES

        return list(ENGINES)
    if option == "gpu":
        from fp8convert.engines.gpus import GPUS

        return [name.replace(" ", "-") for name in GPUS]
    if option in ("scheme", "experts"):
        from fp8convert.quant.aliases import ALIASES
        from fp8convert.quant.schemes import SCHEMES

        return [*SCHEMES, *(["bf16", *ALIASES] if option == "scheme" else ["mxfp8"])]
    return _WORDS[option]
