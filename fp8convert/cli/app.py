"""The commands and their flags. Each calls the function of its name in `fp8convert`."""

from typing import Annotated

import typer
from typer import Argument, Option

import fp8convert
from fp8convert.cli import output

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

Json = Annotated[bool, Option("--json", help="Print the result as one JSON document.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Print nothing but errors, and --json.")]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"fp8convert {fp8convert.__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Convert a bf16 checkpoint to block-wise FP8 that serving engines load as it is."""


@app.command()
def convert(
    src: Annotated[
        str,
        Argument(
            metavar="SRC",
            help="A folder, a .safetensors file, or a Hub id with optional @revision.",
        ),
    ],
    dst: Annotated[str, Argument(metavar="DST", help="A new or empty folder for the FP8 model.")],
    recipe: Annotated[
        str, Option(metavar="NAME", help="ue8m0 for power-of-two scales, or float.")
    ] = "ue8m0",
    block: Annotated[
        str, Option(metavar="SIZE", help="Such as 128x128. auto takes the largest that fits.")
    ] = "auto",
    keep: Annotated[
        list[str] | None,
        Option(metavar="PATTERN", help="Leave these weights as they are. A glob; repeatable."),
    ] = None,
    quantize: Annotated[
        list[str] | None,
        Option(metavar="PATTERN", help="Quantize these weights too. A glob; repeatable."),
    ] = None,
    device: Annotated[
        str, Option(metavar="NAME", help="auto, cpu, cuda, cuda:N or reference. Same bytes on all.")
    ] = "auto",
    threads: Annotated[
        int | None, Option(metavar="N", help="At most this many.", show_default="all cores")
    ] = None,
    max_memory: Annotated[
        str | None, Option(metavar="SIZE", help="Memory for the buffers.", show_default="128MiB")
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace an earlier conversion in DST.")
    ] = False,
    as_json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Write the FP8 twin of the checkpoint SRC into the folder DST."""
    with output.failures_reported(as_json):
        result = fp8convert.convert(
            src,
            dst,
            recipe=recipe,
            block=block,
            keep=keep or (),
            quantize=quantize or (),
            device=device,
            threads=threads,
            max_memory=max_memory,
            overwrite=overwrite,
            progress=not quiet,
        )
    with output.printing():
        if as_json:
            output.print_json(result)
        elif not quiet:
            output.print_conversion(result)


@app.command()
def doctor(as_json: Json = False, quiet: Quiet = False) -> None:
    """List the back ends on this machine, check each one, and print versions."""
    with output.failures_reported(as_json):
        result = fp8convert.doctor()
    with output.printing():
        if as_json:
            output.print_json(result)
        elif not (quiet and result.ok):
            output.print_doctor(result)
    raise typer.Exit(0 if result.ok else output.CHECK_FAILED)
