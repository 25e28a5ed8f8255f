"""The files beside the weights: which to copy, which loaders read, and which are damaged."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from fp8convert.storage.account import Fate, Part
from fp8convert.storage.documents import CARD, CONFIG, INDEX, MANIFEST, MAX_DOCUMENT_BYTES, Document
from fp8convert.storage.files import Files

TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
GENERATION_CONFIG = "generation_config.json"
JINJA, JSON_TEMPLATE = "chat_template.jinja", "chat_template.json"
_HOLD_TEMPLATES = TOKENIZER_CONFIG, "processor_config.json"  # which give way to a .jinja file
MAX_FOLDERS_DEEP = 8  # below the root
_MAX_ARCHIVE_BYTES = 256_000_000  # a larger archive is a dataset; tokenizers reach about 50 MB

_CLUTTER = re.compile(r"\..*|__pycache__|lost\+found|Thumbs\.db|runs|wandb|logs")
_WEIGHTS = re.compile(
    r".*\.(safetensors|bin|pt|pth|ckpt|distcp|gguf|ggml|h5|msgpack|onnx|onnx_data|ot|tflite|nemo)"
    r"(\.index\.json)?",
    re.IGNORECASE,
)
# Usual names of a whole model. In a subfolder, such a file may be only a part, such as a codec.
_WHOLE_MODEL = re.compile(
    r"((pytorch|tf|flax|rust|adapter|openvino)_)?model(\..*|-\d+-of-.*|.*\.(onnx.*|safetensors))"
    r"|consolidated.*|ggml-.*|(en|de)coder(_with_past)?_model.*"
    r"|((last|best|final|checkpoint)([-_]v?\d+)?|(epoch|step)[-_=]?\d.*)\.ckpt",
    re.IGNORECASE,
)
# A large file whose name tells only when or how it was saved, as `model_final.pt`, is a model.
_PERHAPS_WHOLE = re.compile(
    r"((pytorch|model|weights|checkpoint|ckpt|last|latest|best|final|old|merged|ema|fsdp|epoch|step"
    r"|iter|fp|bf|v|\d)[-_=]?)+\.\w+",
    re.IGNORECASE,
)
_EMBEDDER_MODULE = re.compile(r"\d+_\w+/")  # of sentence-transformers
_EXPORT = re.compile(r".*\.(gguf|ggml|nemo|tflite|distcp)", re.IGNORECASE)  # in any folder
_FOLDER_OF_COPIES = re.compile(
    r"original|onnx|openvino|coreml|metal|gguf|mlx|pytorch_model_fsdp.*|optimizer.*"
    r"|((tmp|last|best)[-_])?(checkpoint|ckpt|global_step|step|epoch|iter)s?[-_]?\d*"
)
# Where trainers put a model's adapter. Another, such as `vision-lora`, may be a part of it.
IN_ADAPTER_FOLDER = re.compile(r"((?:lora|(?:lora[-_])?adapters?)/)adapter_(config|model)\.\w+")
# These describe weights that the output lacks, and would mislead a loader.
QUANTIZATION_FILES = (
    "params.json",
    "hf_quant_config.json",
    "quantize_config.json",
    "quant_config.json",
)
_STALE_CONFIGS = ("adapter_config.json", *QUANTIZATION_FILES)
_TRAINING_FILES = re.compile(
    r"trainer_state\.json|latest|events\.out\..*|(?!tokenizer|vocab).*\.(log|jsonl|parquet)"
    r"|((.*[-_.])?optim(izers?)?|(lr_)?scheduler|rng|random_states?)([-_.].*)?"
    r"\.(pt|pth|bin|pkl|safetensors)"
    r"|((grad_|amp_)?scaler|train(er|ing)?_(args|state)|recipe_state|sampler|dl_state_dict)"
    r"(_(rank_?)?\d+)?\.(pt|pth|bin)"
    r"|(\w*mp_rank_\d+_model_states|(model|extra_state)_world_size_\d+_rank_\d+)\.pt"
)
# Loaders read these only if there is no tokenizer.json, or if asked for a slow tokenizer.
VOCABULARY = re.compile(
    r"vocab\.(json|txt)|merges\.txt|tekken\.json|[\w.-]+\.(model(\.v\w+)?|tiktoken|spm)"
)
_NEEDED = re.compile(
    r"(tokenizer(_config)?|special_tokens_map|added_tokens|generation_config|chat_template"
    r"|(video_)?(pre)?processor_config)\.json|(chat_template|additional_chat_templates/.*)\.jinja"
)
_POINTER = b"version https://git-lfs.github.com/spec/"
_POINTER_SIZES = range(120, 200)
TEMPLATE = re.compile(r"chat_template\.(jinja|json)|additional_chat_templates/.+\.jinja")
_OF_TOKENIZER = re.compile(
    r"tokenizer([.\d]*\.json|\.model.*|\.bin)|[\w.-]+\.(model|spm|tiktoken|tokenizer)"
    r"|(tokenizer_config|special_tokens_map|added_tokens|tekken|normalizer)\.json"
    r"|(\w+_)?vocab(-\w+)?\.(json|txt)|(merges|dict)\.txt|bpe\.codes"
)
# Files that transformers, an engine or sentence-transformers load whenever they are present.
_LOADED = re.compile(
    rf"{TEMPLATE.pattern}|{_OF_TOKENIZER.pattern}"
    r"|(generation|adapter|audio_tokenizer|(video_)?(pre)?processor)_config\.json"
    r"|(hf_)?quant(ize|ization)?_config\.json|params\.json|custom_generate/.+"
    r"|(modules|config_sentence_transformers|sentence_\w+_config|\d+_\w+/config)\.json"
)
_USUAL = re.compile(r"(LICEN[SC]E|NOTICE)[^/]*|\w+\.py", re.IGNORECASE)

ANOTHER_COPY = "another copy of the weights, or an export"


class BadFile(NamedTuple):
    name: str
    text: str
    needed: bool  # the model does not load without the file


def optional_document(files: Files, name: str) -> Document:
    return files.document(name) if name in files.sizes else {}


def is_clutter(name: str) -> bool:
    """Return whether to skip a file or folder silently. Hidden ones may hold secrets."""
    return bool(_CLUTTER.fullmatch(name))


def is_weights(name: str) -> bool:
    return bool(_WEIGHTS.fullmatch(name)) and not name.endswith("tokenizer.bin")


def account_of_side_files(files: Files, shards: Collection[str]) -> list[Part]:
    """Say what becomes of each file but the shards, their index, the config and the card."""
    names = sorted(files.sizes.keys() - {CARD, CONFIG, INDEX, MANIFEST, *shards})
    visible = {name: files.sizes[name] for name in names if not _is_hidden(name)}
    copies = _copies(visible, sum(files.sizes[name] for name in shards))

    def part(name: str, fate: Fate, why: str, noted: bool = True) -> Part:
        return Part(files.origin.name, "file", name, fate, why, noted=noted)

    def part_of(name: str) -> Part:
        if name not in visible:
            return part(name, "not needed", "hidden, a log, or too deep in folders", noted=False)
        if _group(name) in copies or _EXPORT.fullmatch(name):
            return part(name, "not needed", ANOTHER_COPY)
        if name in _STALE_CONFIGS:
            return part(name, "not needed", "describes other weights than the output's")
        if _is_training_file(name, visible[name]):
            return part(name, "not needed", "a trainer's state, log or data")
        if is_weights(name):
            return part(name, "carried over", "other weights, which the model may need")
        return part(name, "carried over", "a side file", noted=False)

    return list(map(part_of, names))


def _is_hidden(name: str) -> bool:
    """`..` counts as hidden, so no name in a repo's listing can lead out of the output."""
    parts = name.split("/")
    return len(parts) > MAX_FOLDERS_DEEP + 1 or not all(parts) or any(map(is_clutter, parts))


def _is_training_file(name: str, size: int) -> bool:
    dump = size > _MAX_ARCHIVE_BYTES and name.endswith((".tar", ".gz", ".tgz", ".zip", ".arrow"))
    return dump or bool(_TRAINING_FILES.fullmatch(name.rpartition("/")[2]))


def _group(name: str) -> str:
    """Return a file's group: its top folder, or the set of shards that it belongs to."""
    top, slash, _ = name.partition("/")
    return top + slash if slash else re.sub(r"-?\d+-of-\d+|\.index\.json$", "", name)


def _copies(sizes: Mapping[str, int], model_size: int) -> set[str]:
    """Return the groups that are another copy of the model, judging by name or by size."""
    found, exports, weights = set(), set(), Counter[str]()
    for name, size in sizes.items():
        if _EXPORT.fullmatch(name):
            exports.add(_group(name))
        elif is_weights(name) and not _is_training_file(name, size):
            weights[_group(name)] += size
        copy_at_root = "/" not in name and is_weights(name) and _WHOLE_MODEL.fullmatch(name)
        marks_folder = name.partition("/")[2] == MANIFEST or IN_ADAPTER_FOLDER.fullmatch(name)
        if copy_at_root or marks_folder or is_in_folder_of_copies(name):
            found.add(_group(name))
    found |= exports - weights.keys()
    for group, size in weights.items():
        large = "/" not in group and _PERHAPS_WHOLE.fullmatch(group) and 5 * size > model_size
        if large or (has_size_of(size, model_size) and not _EMBEDDER_MODULE.fullmatch(group)):
            found.add(group)
    return found


def is_in_folder_of_copies(name: str) -> bool:
    top, slash, _ = name.partition("/")
    return bool(slash and _FOLDER_OF_COPIES.fullmatch(top))


def has_size_of(size: int, model_size: int) -> bool:
    """Return whether weights are as large as the model, in its dtype or in fp32."""
    return any(abs(size / max(model_size, 1) / times - 1) < 0.02 for times in (1, 2))


def is_needed(name: str, names: Collection[str]) -> bool:
    return bool(_NEEDED.fullmatch(name) or (TOKENIZER not in names and VOCABULARY.fullmatch(name)))


def has_tokenizer(names: Collection[str]) -> bool:
    return TOKENIZER in names or any(map(VOCABULARY.fullmatch, names))


def is_of_tokenizer(name: str) -> bool:
    return bool(_OF_TOKENIZER.fullmatch(name))


def placeholders(files: Files, names: Collection[str]) -> Iterator[BadFile]:
    """Yield the LFS pointers and empty files of an unfinished download. This reads very little."""
    for name in names:
        size, needed = files.sizes[name], is_needed(name, names)
        if size in _POINTER_SIZES and files.head(name, len(_POINTER)) == _POINTER:
            yield BadFile(name, f"{name} is a Git LFS pointer, and not the file itself.", needed)
        elif not size and needed and not name.endswith((".txt", ".jinja")):
            yield BadFile(name, f"{name} is empty.", needed)


def load_tokenizer(data: bytes) -> Any:
    """Parse a tokenizer.json with the library that loaders use, or raise ValueError."""
    import tokenizers  # only checks need it

    try:
        return tokenizers.Tokenizer.from_buffer(data)
    except (KeyboardInterrupt, MemoryError):
        raise
    except BaseException as error:  # a panic in its Rust code is not an Exception
        raise ValueError(f"tokenizers {tokenizers.__version__} says '{error}'") from error


def check_template(stated: object) -> None:
    """Raise ValueError unless a chat template parses, or each of several that have names."""
    if isinstance(stated, str):
        from fp8convert.storage.templates import parse_template  # Jinja is slow to import

        parse_template(stated)
    elif isinstance(stated, list):
        for named in stated:
            check_template(named.get("template") if isinstance(named, dict) else None)
    elif isinstance(stated, dict):
        for template in stated.values():
            check_template(template)


def unreadable(
    files: Files, names: Collection[str], plain_index: bool = False
) -> Iterator[BadFile]:
    """Yield the files that loaders cannot parse. They need JSON in UTF-8, without a BOM."""
    documents = [CONFIG] if plain_index else [CONFIG, INDEX]
    for name in documents + [name for name in names if is_needed(name, names)]:
        if name.endswith((".json", ".jinja")) and 0 < files.sizes.get(name, 0) < MAX_DOCUMENT_BYTES:
            try:
                data = files.head(name, files.sizes[name])
                if name.endswith(".jinja"):
                    check_template(data.decode())
                elif name == TOKENIZER:
                    load_tokenizer(data)
                elif not isinstance(document := json.loads(data.decode()), dict):
                    raise ValueError("it is not a JSON object")
                elif name == JSON_TEMPLATE or (name in _HOLD_TEMPLATES and JINJA not in names):
                    check_template(document.get("chat_template"))
            except (ValueError, RecursionError) as error:
                yield BadFile(name, f"Loaders cannot read {name}: {error}.", needed=True)


def files_listed(manifest: Document | None) -> frozenset[str]:
    listed = manifest and manifest.get("files")
    return frozenset(map(str, listed if isinstance(listed, list) else ()))


def affects_loading(name: str) -> bool:
    return name == MANIFEST or bool(_LOADED.fullmatch(name))


def stray_files(names: Collection[str], manifest: Document) -> list[str]:
    """Return the files that the manifest omits or, without one, those that no loader reads."""
    others = sorted(set(names) - {CARD, CONFIG, INDEX, MANIFEST})
    if written := files_listed(manifest):
        return [name for name in others if name not in written]
    return [n for n in others if not (affects_loading(n) or is_weights(n) or _USUAL.fullmatch(n))]
