"""The whole command on SmolLM2-135M from a local folder, against llm-compressor."""

from functools import partial
from statistics import median

from huggingface_hub import snapshot_download

from benchmarks.measure import (
    FP8CONVERT,
    Settings,
    in_turns,
    peak_mib,
    print_table,
    ratio,
    seconds_to_disk,
)

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PEER = """
import sys
from llmcompressor import model_free_ptq
ignore = ["lm_head", "re:.*embed_tokens"]
model_free_ptq(sys.argv[1], sys.argv[2], scheme="FP8_BLOCK", ignore=ignore, device="cpu")
"""


def run(settings: Settings) -> None:
    model = snapshot_download(
        MODEL, allow_patterns=["*.json", "*.txt", "*.md", "model.safetensors"]
    )
    out = settings.scratch / "out"
    commands = {
        "fp8convert": [*FP8CONVERT, "convert", model, out, "--block", "128x128"],
        "llm-compressor": [settings.peer_python, "-c", PEER, model, out],
    }
    times = in_turns({n: partial(seconds_to_disk, c, out) for n, c in commands.items()}, rounds=7)
    rows = (
        [
            name,
            f"{median(times[name]):.2f}",
            ratio(times[name], times["fp8convert"]),
            f"{peak_mib(command, out):.0f}",
        ]
        for name, command in commands.items()
    )
    print_table("Whole command on SmolLM2-135M", ["tool", "s", "ratio", "peak MiB"], rows)
