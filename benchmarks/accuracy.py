"""`eval` of SmolLM2-135M on the built-in text, for the main recipes. With llm-compressor at hand,
also whether `diff` names it from a checkpoint that it wrote.
"""

from collections.abc import Iterator

from safetensors.torch import load_file

import fp8convert
from benchmarks import rivals
from benchmarks.inputs import real_model
from benchmarks.measure import Settings, run_command

CASES = (("llm-compressor", "128x128"), ("llm-compressor", "channel"), ("ue8m0", "mx"))
FP4_CASES = (
    *("search-nvfp4", "llm-compressor-nvfp4", "modelopt-nvfp4"),
    *("llm-compressor-mxfp4", "torchao-mxfp4", "deepgemm-mxfp4"),
)
FIGURES = ("KL, nats", "top-1", "perplexity / the source's")


def figures(r: fp8convert.EvalResult) -> list[str]:
    ratio = f"{r.perplexity_ratio:.3f} ± {r.perplexity_ratio_error:.3f}"
    return [f"{r.kl:.4f} ± {r.kl_error:.4f}", f"{r.top1:.1%}", ratio]


def run(settings: Settings) -> None:
    columns = ["weights' scales", "activations", *FIGURES]
    settings.table("scales", columns, _scales_rows(settings))
    settings.table("accuracy", ["recipe", "block", *FIGURES], _rows(settings))
    settings.table("fp4 accuracy", ["recipe", "squared error", *FIGURES], _fp4_rows(settings))
    if settings.peer_python:
        theirs = settings.scratch / "theirs"
        run_command(rivals.llm_compressor(real_model(), theirs, settings.peer_python))
        recipes = fp8convert.diff(real_model(), theirs).explanations[0].recipes
        sound = fp8convert.verify(theirs, source=real_model()).ok
        row = [", ".join(recipes) or "none", "passes" if sound else "fails"]
        settings.table("peer", ["`diff` names", "`verify --source`"], [row])


def _scales_rows(settings: Settings) -> Iterator[list[str]]:
    model, out, again = real_model(), settings.scratch / "out", settings.scratch / "again"
    for recipe in "ue8m0", "float":
        fp8convert.convert(model, out, recipe=recipe, overwrite=True)
        for scales in None, "float", "ue8m0":
            result = fp8convert.eval(
                out, source=model, activations=bool(scales), activation_scales=scales
            )
            yield [f"`{recipe}`", f"FP8, `{scales}`" if scales else "left out", *figures(result)]
    fp8convert.convert(out, again, requantize=True, overwrite=True)
    result = fp8convert.eval(again, source=model, activation_scales="ue8m0")
    yield ["`float`, requantized to `ue8m0`", "FP8, `ue8m0`", *figures(result)]


def _rows(settings: Settings) -> Iterator[list[str]]:
    model, out = real_model(), settings.scratch / "out"
    for recipe, block in CASES:
        fp8convert.convert(model, out, recipe=recipe, block=block, overwrite=True)
        yield [
            f"`{recipe}`",
            block,
            *figures(fp8convert.eval(out, source=model, activations=False)),
        ]


def _fp4_rows(settings: Settings) -> Iterator[list[str]]:
    model, out, back = real_model(), settings.scratch / "out", settings.scratch / "back"
    source = load_file(model / "model.safetensors")
    names = [name for name in source if name.endswith("_proj.weight")]
    norm = sum(source[name].double().square().sum() for name in names)
    for recipe in FP4_CASES:
        fp8convert.convert(model, out, recipe=recipe, overwrite=True)
        fp8convert.dequantize(out, back, overwrite=True)
        ours = load_file(back / "model.safetensors")
        error = sum((ours[name].double() - source[name]).square().sum() for name in names)
        yield [
            f"`{recipe}`",
            f"{error / norm:.5f}",
            *figures(fp8convert.eval(out, source=model, activations=False)),
        ]
    fp8convert.convert(model, out, scheme="nvfp4", activations="static", overwrite=True)
    yield ["`search-nvfp4`, W4A4", "", *figures(fp8convert.eval(out, source=model))]
