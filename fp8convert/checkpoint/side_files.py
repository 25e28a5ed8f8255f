"""Which of a source's other files go with the model: all but other weights and a trainer's."""

import re
from collections.abc import Collection, Mapping

from fp8convert.checkpoint.documents import CARD, CONFIG, INDEX, MANIFEST
from fp8convert.messages import Note, some

MAX_FOLDERS_DEEP = 3  # below the root
MAX_SIDE_FILE_BYTES = 256_000_000  # the largest tokenizers have some 50 MB

_CLUTTER = re.compile(r"\..*|__pycache__|lost\+found|Thumbs\.db|runs|wandb|logs")
_WEIGHTS = re.compile(
    r".*\.(safetensors|bin|pt|pth|ckpt|distcp|gguf|ggml|h5|msgpack|onnx|onnx_data|ot|tflite|nemo)"
    r"(\.index\.json)?",
    re.IGNORECASE,
)
# These describe weights that the output lacks, and would mislead a loader.
_OF_OTHER_WEIGHTS = (
    "adapter_config.json",
    "params.json",
    "hf_quant_config.json",
    "quantize_config.json",
    "quant_config.json",
)
_OF_TRAINING = re.compile(r"trainer_state\.json|latest|events\.out\..*|.*\.(log|jsonl|parquet)")


def is_clutter(name: str) -> bool:
    """Whether a file or folder is passed over without a word. Hidden ones may hold secrets."""
    return bool(_CLUTTER.fullmatch(name))


def is_weights(name: str) -> bool:
    return bool(_WEIGHTS.fullmatch(name)) and not name.endswith("tokenizer.bin")


def choose_side_files(
    sizes: Mapping[str, int], shards: Collection[str]
) -> tuple[dict[str, int], list[Note]]:
    """The files to copy, with their sizes."""
    ours = {CARD, CONFIG, INDEX, MANIFEST, *shards}
    # A folder with weights in it is another model or another format, side files and all.
    other_models = {name.split("/")[0] for name in sizes if "/" in name and is_weights(name)}
    copied, left = {}, set()
    for name in sorted(sizes.keys() - ours):
        parts = name.split("/")
        # `..` counts as hidden, so no name in a repo's listing can lead out of the output.
        if len(parts) > MAX_FOLDERS_DEEP + 1 or any(not part or is_clutter(part) for part in parts):
            continue
        if parts[0] in other_models:
            left.add(f"{parts[0]}/")
        elif (
            is_weights(name)
            or name in _OF_OTHER_WEIGHTS
            or _OF_TRAINING.fullmatch(parts[-1])
            or sizes[name] > MAX_SIDE_FILE_BYTES
        ):
            left.add(name)
        else:
            copied[name] = sizes[name]
    text = f"Not copied, as other weights or training files: {some(sorted(left), 8)}."
    return copied, [Note(text)] if left else []
