"""The command that follows each summary. Each function has the name of the command that ran.

It gets the result, and the arguments that the user typed. It returns what to do, and the command.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fp8convert.arguments import expand
from fp8convert.cli.output import print_command, print_text
from fp8convert.commands.command_lines import as_place, command_line, output_folder, serving
from fp8convert.commands.options import Options
from fp8convert.quant.schemes import SCHEMES

if TYPE_CHECKING:
    import fp8convert

Typed = Mapping[str, Any]
Step = tuple[str, str] | None
_OF_THE_SOURCE = "lora", "config_from"  # the manifest tells a later command the rest


def _only(typed: Typed, names: Iterable[str]) -> dict[str, Any]:
    return {name: value for name, value in typed.items() if name in names}


def _without(typed: Typed, *names: str) -> dict[str, Any]:
    return _only(typed, typed.keys() - names)


def _converting(src: str, schemes: Sequence[str], options: Typed) -> str:
    packed = sorted(name for name in schemes if name in SCHEMES and SCHEMES[name].element.packed)
    ending = "mix" if len(schemes) > 1 else "-".join(packed).upper() or "FP8"
    return command_line("convert", src, output_folder(src, ending), **options)


def plan(result: fp8convert.PlanResult, typed: Typed) -> Step:
    return "Convert it", _converting(result.source, result.schemes, _without(typed, "src", "tp"))


def sensitivity(result: fp8convert.SensitivityResult, typed: Typed) -> Step:
    options = _only(typed, Options.__annotations__)
    if result.rules_file:  # it includes the rules that were given
        options["rules"] = result.rules_file
    else:
        options["keep"] = [*options.get("keep", ()), *result.keep]
    return "Convert it with this choice", _converting(result.source, [result.scheme], options)


def convert(result: fp8convert.ConvertResult, typed: Typed) -> Step:
    if result.dry_run:
        options = _without(typed, "src", "dst", "dry_run")
        return "Convert it", command_line("convert", result.source, result.destination, **options)
    if not result.complete:
        return None
    for engine in result.engines:
        if engine.command:  # only the verdict yes has one
            return "Serve it", serving(engine.command, as_place(result.destination))
    options = {"source": result.source, **_only(typed, _OF_THE_SOURCE)}
    return "Check it", command_line("verify", result.destination, **options)


def verify(result: fp8convert.VerifyResult, typed: Typed) -> Step:
    if not (result.ok and result.source):
        return None
    options = _only(typed, ("source", "rules", *_OF_THE_SOURCE))
    return "Measure what it loses", command_line("eval", result.checkpoint, **options)


def eval(result: fp8convert.EvalResult, typed: Typed) -> Step:
    if not (result.ok and typed.get("update_card")):
        return None
    repo = "ORG/" + re.sub(r"[^\w.-]+", "-", expand(result.checkpoint).resolve().name)
    return "Publish it, with your name for ORG", command_line("upload", result.checkpoint, repo)


def upload(result: fp8convert.UploadResult, typed: Typed) -> Step:
    if not result.dry_run:
        return None
    options = _without(typed, "folder", "repo", "dry_run")
    return "Upload it", command_line("upload", typed["folder"], typed["repo"], **options)


_STEPS: Mapping[str, Any] = {
    step.__name__: step for step in (plan, sensitivity, convert, verify, eval, upload)
}


def print_next_step(name: str, result: Any, typed: Typed) -> None:
    if name not in _STEPS or not (step := _STEPS[name](result, typed)):
        return
    purpose, command = step
    if command.isprintable():  # with its control characters escaped, it would name other files
        print()
        print_text(f"{purpose}:")
        print_command(command)
