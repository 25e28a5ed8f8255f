"""Which of a source's other files go with the model: all but copies of it, and a trainer's."""

import re
from collections import Counter
from collections.abc import Collection, Mapping

from fp8convert.checkpoint.documents import CARD, CONFIG, INDEX, MANIFEST
from fp8convert.messages import Note, some

MAX_FOLDERS_DEEP = 8  # below the root
_MOST_ARCHIVE_BYTES = 256_000_000  # a larger one is data; the largest tokenizers have some 50 MB

_CLUTTER = re.compile(r"\..*|__pycache__|lost\+found|Thumbs\.db|runs|wandb|logs")
_WEIGHTS = re.compile(
    r".*\.(safetensors|bin|pt|pth|ckpt|distcp|gguf|ggml|h5|msgpack|onnx|onnx_data|ot|tflite|nemo)"
    r"(\.index\.json)?",
    re.IGNORECASE,
)
# What savers and exporters call the whole model. Inside a folder it may be a part, such as a codec.
_COPY = re.compile(
    r"((pytorch|tf|flax|rust|adapter|openvino)_)?model([-._].*)?|consolidated.*|ggml-.*"
    r"|(en|de)coder(_with_past)?_model.*|.*\.ckpt",
    re.IGNORECASE,
)
_EXPORT = re.compile(r".*\.(gguf|ggml|nemo|tflite|distcp)", re.IGNORECASE)  # wherever it lies
_FOLDER_OF_COPIES = re.compile(
    r"original|onnx|openvino|coreml|metal|gguf|mlx|pytorch_model_fsdp.*|optimizer.*|lora|adapters?"
    r"|((tmp|last|best)[-_])?(checkpoint|ckpt|global_step|step|epoch|iter)s?[-_]?\d*"
)
# These describe weights that the output lacks, and would mislead a loader.
_OF_OTHER_WEIGHTS = (
    "adapter_config.json",
    "params.json",
    "hf_quant_config.json",
    "quantize_config.json",
    "quant_config.json",
)
_OF_TRAINING = re.compile(
    r"trainer_state\.json|latest|events\.out\..*|.*\.(log|jsonl|parquet)"
    r"|.*(optim|scheduler|scaler|rng|_states?|training_args|rank_?\d).*\.(pt|pth|bin|pkl)"
    r"|optim.*\.safetensors"
)


def is_clutter(name: str) -> bool:
    """Whether a file or folder is passed over without a word. Hidden ones may hold secrets."""
    return bool(_CLUTTER.fullmatch(name))


def is_weights(name: str) -> bool:
    return bool(_WEIGHTS.fullmatch(name)) and not name.endswith("tokenizer.bin")


def choose_side_files(
    sizes: Mapping[str, int], shards: Collection[str]
) -> tuple[dict[str, int], list[Note]]:
    """The files to copy, with their sizes."""
    others = {
        name: sizes[name]
        for name in sorted(sizes.keys() - {CARD, CONFIG, INDEX, MANIFEST, *shards})
        # `..` counts as hidden, so no name in a repo's listing can lead out of the output.
        if name.count("/") <= MAX_FOLDERS_DEEP
        and all(part and not is_clutter(part) for part in name.split("/"))
    }
    copies = _copies(others, sum(sizes[name] for name in shards))
    copied, left = {}, set()
    for name, size in others.items():
        top, slash, _ = name.partition("/")
        if _place(name) in copies:
            left.add(top + slash)
        elif name in _OF_OTHER_WEIGHTS or _is_of_training(name, size):
            left.add(name)
        else:
            copied[name] = size
    reports = (
        ("Not copied, as other copies of the weights or training files", sorted(left)),
        ("Copied as they are, since the model may need them", list(filter(is_weights, copied))),
    )
    return copied, [Note(f"{text}: {some(names, 8)}.") for text, names in reports if names]


def _is_of_training(name: str, size: int) -> bool:
    dump = size > _MOST_ARCHIVE_BYTES and name.endswith((".tar", ".gz", ".tgz", ".zip", ".arrow"))
    return dump or bool(_OF_TRAINING.fullmatch(name.rpartition("/")[2]))


def _place(name: str) -> str:
    """A file's top folder, or the set of shards that it is one of."""
    top, slash, _ = name.partition("/")
    return top + slash if slash else re.sub(r"\d+-of-\d+|\.index\.json$", "", name)


def _copies(sizes: Mapping[str, int], model_size: int) -> set[str]:
    """The places that hold the model once more: by their names, or by having just its size."""
    found, weights = set(), Counter[str]()
    for name, size in sizes.items():
        top, inside, rest = name.partition("/")
        weights[_place(name)] += size * (is_weights(name) and not _is_of_training(name, size))
        folder = inside and (rest == MANIFEST or _FOLDER_OF_COPIES.fullmatch(top))
        if (
            folder
            or _EXPORT.fullmatch(name)
            or (not inside and is_weights(name) and _COPY.fullmatch(name))
        ):
            found.add(_place(name))
    shares = ((place, size / max(model_size, 1)) for place, size in weights.items())
    # In the same dtype, or in fp32.
    return found | {
        place for place, share in shares if any(abs(share / k - 1) < 0.02 for k in (1, 2))
    }
