"""A classifier's adapter on a causal base: its new head, and the config that loads it."""

import re
from typing import NamedTuple

from fp8convert.formats.checkpoint import Checkpoint
from fp8convert.lora.adapter import Adapter
from fp8convert.messages import some
from fp8convert.model.decoder import layout_of
from fp8convert.model.names import INPUT_EMBEDDING
from fp8convert.storage.documents import Document
from fp8convert.storage.tensors import Tensor

NEW_HEAD = re.compile(r"(score|classifier)\.(weight|bias)")
_ANY_HEAD = re.compile(r"(score|(pre_)?classifier|classification_head)\.")
_CLASSES = {"SEQ_CLS": "ForSequenceClassification", "TOKEN_CLS": "ForTokenClassification"}
_CAUSAL = re.compile(r"(\w+?)(?:ForCausalLM|LMHeadModel|ForConditionalGeneration)")
_MERGE_CLASSIFIER = (
    "Load the classifier in PEFT, save the result of merge_and_unload(), and convert that."
)


class Classifier(NamedTuple):
    architecture: str
    head: dict[str, Tensor]  # in the adapter, by the name in the output
    labels: int

    def config_keys(self, trained: Document) -> Document:
        """`trained` is the config.json in the adapter's folder, or empty."""
        names = trained.get("id2label")
        if not (isinstance(names, dict) and names.keys() == set(map(str, range(self.labels)))):
            names = {str(label): f"LABEL_{label}" for label in range(self.labels)}
        keys: Document = {
            "architectures": [self.architecture],
            "id2label": names,
            "label2id": {str(name): int(label) for label, name in names.items()},
        }
        if self.architecture.endswith(_CLASSES["TOKEN_CLS"]) and len(self.head) == 1:
            keys["token_classification_bias"] = False
        return keys | {key: trained[key] for key in trained.keys() & {"problem_type"}}


def classifier_of(adapter: Adapter, base: Checkpoint) -> Classifier | None:
    """Return the classifier that the adapter makes of a base, if it makes one."""
    trained_class = str(adapter.config.auto_mapping.get("base_model_class"))
    ending = next(filter(trained_class.endswith, _CLASSES.values()), None)
    ending = ending or _CLASSES.get(str(adapter.config.values.get("task_type")))
    if not ending:
        return None
    # The classifiers of BERT's kin need a pooler, which their language models lack.
    tables = filter(INPUT_EMBEDDING.search, base.tensors)
    is_decoder = any(tables) and not any(".embeddings.word_embeddings." in n for n in base.tensors)
    architecture = classifier_class(base.config, ending) if is_decoder else None
    heads = list(filter(_ANY_HEAD.match, adapter.whole))
    can_add = architecture and all(map(NEW_HEAD.fullmatch, heads))
    if heads and not can_add and not any(map(_ANY_HEAD.match, base.tensors)):
        fault = f"adds a classifier's head ({some(heads)}) to {base.name}"
        limit = "--lora adds only a single linear head, to a decoder such as Llama"
        raise adapter.broken(f"{fault}, and {limit}", _MERGE_CLASSIFIER)
    if not architecture:
        return None
    head = {name: tensor for name, tensor in adapter.whole.items() if NEW_HEAD.fullmatch(name)}
    weights = [tensor for name, tensor in head.items() if name.endswith(".weight")]
    if not weights:
        why = "it is a classifier's adapter, but has no head as score.weight or classifier.weight"
        step = "Save it again, with the head in its modules_to_save."
        adapter.stop_at_key("task_type", why, step)
        return None
    shape = weights[0].shape
    if len(shape) != 2 or any(t.shape != shape[:1] for t in head.values() if t is not weights[0]):
        raise adapter.broken(f"has {some([*head])}, which are no linear head", _MERGE_CLASSIFIER)
    return Classifier(architecture, head, shape[0])


def classifier_class(config: Document, ending: str) -> str | None:
    """Return the name of a causal model's classifier, or None for any other model."""
    causal = _CAUSAL.fullmatch(class_of(config))
    if not causal or config.get("is_encoder_decoder"):
        return None
    if str(config.get("model_type")).endswith("_text"):
        return f"{causal[1].removesuffix('Text')}Text{ending}"
    return causal[1] + ending


def class_of(config: Document) -> str:
    match config.get("architectures"):
        case [str(name), *_]:
            return name
    return str((layout_of(config) or {}).get("class", ""))
