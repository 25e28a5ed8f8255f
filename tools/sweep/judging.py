"""Whether an engine got the source's values from an output, and if not, what went wrong."""

import re
import struct
import zlib

from fp8convert.engines.evidence import Fault
from fp8convert.model.names import kind_of
from tests.serving.inside.values import UNLOADED

MOST_LOGIT_ERROR = 0.35
_KV_SCALE = re.compile(rf"\[1?\] {zlib.crc32(struct.pack('f', 0.5)):x}")
_NEEDS_A_GPU = re.compile(
    "platform does not support (w8a8 mxfp8|NVFP4)|requires? SM100|absent without a"
    "|not compiled with CUDA"
)


def why_unusable(source):
    """An engine that does not load the bf16 model can say nothing of its conversions."""
    if "error" in source:
        return shortened(source["error"])
    unloaded = (name for name, digest in source["values"].items() if digest == UNLOADED)
    lost = [name for name in unloaded if not re.search("norm|lm_head|bias|scale", name)]
    return f"it does not load {kind_of(lost[0])}" if lost else None


def can_be_judged(name, found, source):
    """Not if it needs a GPU's library or Blackwell, or if FP8 activations drown a tiny model."""
    if _NEEDS_A_GPU.search(found.get("error") or found.get("after", "")):
        return False
    noisy = name.startswith("compressed-tensors") and found.get("logit_error", 0) > MOST_LOGIT_ERROR
    return not noisy or bool(fault_of(found | {"logit_error": 0}, source))


def fault_of(found, source):
    """None if it is right."""
    if "error" in found:
        return _fault(f"it raises {shortened(found['error'])}")
    ours, theirs = found["values"], source["values"]
    wrong = [name for name in theirs if ours.get(name) != theirs[name]]
    added = [name for name in ours if name not in theirs]
    # In FP8 an engine may build apart what it otherwise fuses.
    if any(name.endswith("weight") for name in added):
        rows = (sum(one["rows"].get(name, 0) for name in wrong + added) for one in (found, source))
        wrong = [] if len({*rows}) == 1 else wrong
    # SGLang gives MXFP4 experts a bias of zeros if the model has none.
    wrong += [name for name in added if ours[name] == UNLOADED and "weight_bias" not in name]
    if wrong:
        return _fault(f"it loads wrong values into {kind_of(wrong[0])}, and raises nothing", True)
    if "after" in found and "after" not in source:
        return _fault(f"after loading, it raises {shortened(found['after'])}")
    if found.get("logit_error", 0) > MOST_LOGIT_ERROR:
        return _fault("it loads the right values, but computes wrong logits from them", True)
    return None


def _fault(text, silent=False):
    """Only the engine's own words say where it failed."""
    return Fault(text, silent, "experts" if "experts" in text else None)


def cache_fault_of(found):
    """None if a serving engine has the scales of kv.json in its attention layers."""
    scales = [
        digest for name, digest in found["values"].items() if re.search(r"\.[kv]_scale$", name)
    ]
    if scales and all(map(_KV_SCALE.fullmatch, scales)):
        return None
    return Fault("it drops the scales of the KV cache, and raises nothing", True, "cache")


def shortened(error):
    """One sentence, with no path of this machine."""
    text = re.sub(r"(?<![\w.])/[\w./+-]+", "PATH", error).removesuffix(": ")
    return re.split(r"\.(?: |$)", text)[0][:160]
