"""Find from a checkpoint's files what kind of model it is, and so how `eval` runs it."""

from typing import Any, NamedTuple

import transformers
from transformers.models.auto import modeling_auto as auto

from fp8convert.errors import Fp8ConvertError
from fp8convert.evaluate.embedders import modules_of
from fp8convert.evaluate.models import config_class, failures_of, other_task
from fp8convert.formats.checkpoint import Checkpoint

_MEDIUM = {  # by a class's `main_input_name`
    "input_ids": "text",
    **dict.fromkeys(["input_features", "input_values"], "audio"),
    **dict.fromkeys(["pixel_values", "flattened_patches"], "image"),
}
_WRITERS = {"text": "encoder-decoder", "audio": "speech", "image": "image-text"}
_GENERATING = (
    *auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES.values(),
    *auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES.values(),
    *auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values(),
)
_CLASSIFYING = tuple(f"For{what}Classification" for what in ("Sequence", "Token", "Image", "Audio"))


class Kind(NamedTuple):
    name: str  # as in `EvalResult.kind`
    media: frozenset[str]  # what it is run on: text, audio or image
    builder: Any = None  # transformers' class, unless it is the one that predicts the next token


def kind_of(model: Checkpoint, given: frozenset[str]) -> Kind:
    """`given` is what the user's inputs are. It decides only for a decoder with a tower."""
    config = config_class(model)
    with failures_of(f"build {model.name}"):
        kind = _by_modules(model, config) or _by_class(model, config) or _decoder(model, given)
    if given == kind.media:
        return kind
    if "text" in given:
        raise Fp8ConvertError(
            f"{model.name} takes {min(kind.media)} files, and none are built in. Give some of "
            "your own with --media."
        )
    raise Fp8ConvertError(
        f"{model.name} takes {min(kind.media)}, and --media has {min(given - kind.media)} files. "
        "Leave those out."
    )


def _on(medium: str, name: str, builder: Any = None) -> Kind:
    return Kind(name, frozenset([medium]), builder)


def _by_modules(model: Checkpoint, config: Any) -> Kind | None:
    """Follow sentence-transformers, under which a decoder may embed or rerank."""
    modules = dict(modules_of(model.files))
    if "LogitScore" in modules:
        return _on("text", "reranker")
    if "Pooling" not in modules:
        return None
    encoder = getattr(transformers, config.__name__.replace("Config", "EncoderModel"), None)
    return _on("text", "embedding", encoder or transformers.MODEL_MAPPING[config])


def _by_class(model: Checkpoint, config: Any) -> Kind | None:
    name = str(next(iter(model.config.get("architectures") or ()), ""))
    builder = getattr(transformers, name, None)
    if not (medium := _MEDIUM.get(getattr(builder, "main_input_name", ""))):
        return None
    settings = config.from_dict(config._decode_special_floats(dict(model.config)))
    if name.endswith(_CLASSIFYING):
        if settings.num_labels == 1 and medium == "text" and "ForSequence" in name:
            return _on(medium, "reranker", builder)
        if settings.num_labels > 1 and settings.problem_type != "regression":
            return _on(medium, "classifier", builder)
    elif name.endswith("ForCTC"):
        return _on(medium, "speech", builder)
    elif settings.is_encoder_decoder and name in _GENERATING:
        return _on(medium, _WRITERS[medium], builder)
    elif medium == "text" and not settings.sub_configs:
        is_bare = name in auto.MODEL_MAPPING_NAMES.values() and not settings.is_encoder_decoder
        if is_bare or name.endswith("EncoderModel"):
            return _on(medium, "embedding", builder)
    return None


def _decoder(model: Checkpoint, given: frozenset[str]) -> Kind:
    if (task := other_task(model)) and not task.endswith("ForMaskedLM"):
        raise Fp8ConvertError(
            f"{model.name} is {task}, which `eval` has no measure for. Check it with `fp8convert "
            "verify --source`."
        )
    if "text" in given or not any(map(model.rules.in_tower, model.tensors)):
        return _on("text", "decoder")
    return Kind("image-text" if "image" in given else "speech", given)
