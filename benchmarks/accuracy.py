"""`eval` of SmolLM2-135M on the built-in text, for the main recipes. With llm-compressor at hand,
also whether `diff` names it from a checkpoint that it wrote.
"""

from collections.abc import Iterator

import fp8convert
from benchmarks import rivals
from benchmarks.inputs import real_model
from benchmarks.measure import Settings, run_command

CASES = (
    ("ue8m0", "128x128", False),
    ("float", "128x128", False),
    ("qwen", "128x128", False),
    ("llm-compressor", "128x128", False),
    ("llm-compressor", "channel", False),
    ("ue8m0", "mx", False),
    ("ue8m0", "128x128", True),
    ("float", "128x128", True),
)


def run(settings: Settings) -> None:
    columns = ["recipe", "block", "FP8 activations", "KL, nats", "top-1"]
    columns += ["perplexity", "the source's"]
    settings.table("accuracy", columns, _rows(settings))
    if settings.peer_python:
        theirs = settings.scratch / "theirs"
        run_command(rivals.llm_compressor(real_model(), theirs, settings.peer_python))
        recipes = fp8convert.diff(real_model(), theirs).explanations[0].recipes
        sound = fp8convert.verify(theirs, source=real_model()).ok
        row = [", ".join(recipes) or "none", "passes" if sound else "fails"]
        settings.table("peer", ["`diff` names", "`verify --source`"], [row])


def _rows(settings: Settings) -> Iterator[list[str]]:
    model, out = real_model(), settings.scratch / "out"
    for recipe, block, activations in CASES:
        fp8convert.convert(model, out, recipe=recipe, block=block, overwrite=True)
        r = fp8convert.eval(out, source=model, activations=activations)
        figures = [f"{r.kl:.4f}", f"{r.top1:.1%}"]
        figures += [f"{r.perplexity:.2f}", f"{r.source_perplexity:.2f}"]
        yield [f"`{recipe}`", block, "yes" if activations else "no", *figures]
