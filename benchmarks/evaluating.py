"""The memory of `eval` on a model that does not fit, and the time of `sensitivity`."""

import json
import shutil
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

import fp8convert
from benchmarks import rivals
from benchmarks.inputs import real_model
from benchmarks.lora import LLAMA, write_base
from benchmarks.measure import FP8CONVERT, Settings, in_turns, peak_mib, ratio, seconds
from fp8convert.evaluate.texts import FOR_CALIBRATION, built_in

TOKENS, CAP = 500, 2_000_000_000


def run(settings: Settings) -> None:
    columns = ["`sensitivity` / a forward pass", "`eval --activations` / a forward pass"]
    settings.table("ranking time", columns, [_times(settings)])
    columns = ["4.2 GB model", "peak MiB", "KL, nats", "perplexity", "the source's"]
    settings.table("eval memory", columns, _large(settings))


def _times(settings: Settings) -> list[str]:
    model, out, text = real_model(), settings.scratch / "out", settings.scratch / "text.txt"
    fp8convert.convert(model, out, overwrite=True)
    text.write_text(words := "".join(built_in(FOR_CALIBRATION).pieces()))
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(model)(words, return_tensors="pt").input_ids

    @torch.no_grad()
    def forward() -> None:
        for window in ids.split(512, 1):
            network(window, use_cache=False)

    timers = {
        "forward": lambda: seconds(forward),
        "sensitivity": lambda: fp8convert.sensitivity(model).seconds,
        "eval": lambda: fp8convert.eval(out, source=model, text=text, activations=True).seconds,
    }
    times = in_turns(timers, min(settings.rounds, 3), 0)
    return [ratio(times[name], times["forward"]) for name in ("sensitivity", "eval")]


def _large(settings: Settings) -> list[list[str]]:
    base, out, back, text, saved = (
        settings.scratch / name for name in ("base", "out", "back", "text.txt", "figures.json")
    )
    _write_runnable(base, text)
    fp8convert.convert(base, out, overwrite=True)
    fp8convert.dequantize(out, back, overwrite=True)
    ours = [
        *FP8CONVERT,
        "eval",
        out,
        "--source",
        base,
        "--text",
        text,
        "--no-activations",
        "--json",
    ]
    whole = [sys.executable, rivals.HERE / "scripts.py", "whole", base, back, text]
    rows = []
    # Linux counts all private writable memory against this limit, touched or not.
    for title, cap, command in (
        ("`eval`, under a 2 GB cap", CAP // 1024, ours),
        ("transformers, whole in fp32", "unlimited", whole),
    ):
        shell = ["sh", "-c", f'ulimit -d {cap} && exec "$@" > "$0"', saved]
        peak = peak_mib([*shell, *command], settings.scratch / "none")
        figures = json.loads(saved.read_bytes())
        keys = "kl", "perplexity", "source_perplexity"
        rows.append([title, f"{peak:,.0f}", *(f"{figures[key]:,.6g}" for key in keys)])
    for folder in base, out, back:
        shutil.rmtree(folder)
    return rows


def _write_runnable(base: Path, text: Path) -> None:
    """With norms of 1: with small ones, every prediction would be uniform."""
    write_base(base, 9)
    for path in base.glob("*.safetensors"):
        tensors = load_file(path)
        save_file({n: torch.ones_like(t) if t.ndim == 1 else t for n, t in tensors.items()}, path)
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copy(real_model() / name, base)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    words = "".join(built_in(FOR_CALIBRATION).pieces()).split()
    known = (w for w in words if max(tokenizer(f" {w}").input_ids) < LLAMA["vocab_size"])
    ids = tokenizer(" " + " ".join(known)).input_ids[:TOKENS]
    text.write_text(tokenizer.decode(ids).strip())  # as `eval` reads it
