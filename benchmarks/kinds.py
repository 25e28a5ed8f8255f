"""What `eval` says of a real model of each kind, as converted and with a part of it zeroed.

Run `python -m benchmarks.kinds AUDIO IMAGES [NAME ...]`, with a folder of speech and one of
pictures. A NAME is a part of a model's name, and chooses it.
"""

import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

import fp8convert
from benchmarks.measure import Settings

MODELS = {  # each with what it takes, the part to damage, and a threshold
    "sentence-transformers/all-MiniLM-L6-v2": ("text", "layer.3.", {"min_cosine": 0.99}),
    "cross-encoder/ms-marco-MiniLM-L6-v2": ("text", "layer.3.", {"min_agreement": 0.93}),
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": (
        "text",
        "layer.3.",
        {"max_kl": 0.005},
    ),
    "google/flan-t5-small": ("text", "encoder.block.3.", {"max_kl": 0.02}),
    "openai/whisper-tiny": ("audio", "encoder.layers.2.", {"max_kl": 0.02}),
    "facebook/wav2vec2-base-960h": ("audio", "encoder.layers.3.", {"max_kl": 0.02}),
    "HuggingFaceTB/SmolVLM-256M-Instruct": ("image", "vision_model.encoder.", {"max_kl": 0.02}),
}
COLUMNS = "model", "zeroed", "figures", "threshold", "result"
_SMALL_RUNS = {"google/flan-t5-small": 1024}  # tokens


def _source(name: str, folder: Path) -> Path:
    patterns = ["*.json", "*.txt", "*.model", "model.safetensors"]
    shutil.copytree(snapshot_download(name, allow_patterns=patterns), folder)
    if "SmolVLM" in name:  # it would cut each picture into 17, at a minute a pass on one core
        config = folder / "preprocessor_config.json"
        config.write_text(
            json.dumps(json.loads(config.read_text()) | {"do_image_splitting": False})
        )
    return folder


def _zero(folder: Path, part: str) -> None:
    for shard in folder.glob("*.safetensors"):
        tensors = load_file(shard)
        for name, tensor in tensors.items():
            if part in name and name.endswith("weight") and tensor.ndim == 2:
                tensors[name] = torch.zeros_like(tensor)
        save_file(tensors, shard, {"format": "pt"})


def _rows(name: str, media: dict[str, str]) -> Iterator[list[str]]:
    medium, part, threshold = MODELS[name]
    options = {"media": media.get(medium), "max_tokens": _SMALL_RUNS.get(name, 8192)} | threshold
    with tempfile.TemporaryDirectory() as scratch:
        source, out = _source(name, Path(scratch, "source")), Path(scratch, "out")
        fp8convert.convert(source, out)
        for zeroed in "nothing", f"`*{part}*`":
            if zeroed != "nothing":
                _zero(out, part)
            result = fp8convert.eval(out, source=source, activations=False, **options)
            figures = "; ".join(f"{key} {text}" for key, text in result.figures().items())
            (limit,) = result.thresholds
            yield [
                f"{name.split('/')[1]}, {result.kind}, {result.extent(result.text)}",
                zeroed,
                figures.replace("+/-", "±").replace(" agreement", "").replace(" nats", ""),
                f"{limit.text}: {'not met' if limit.failure else 'met'}",
                result.outcome,
            ]


if __name__ == "__main__":
    audio, images, *chosen = sys.argv[1:]
    names = [name for name in MODELS if not chosen or any(part in name for part in chosen)]
    rows = (row for name in names for row in _rows(name, {"audio": audio, "image": images}))
    Settings(Path(), None, 1, None).table("kinds", COLUMNS, rows)
