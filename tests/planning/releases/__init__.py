"""Official FP8 releases as names and shapes: the bf16 twin's tensors, and which have scales in FP8.

Each file's `evidence` says where its rows come from. `headers` is a public dump of the release's
shard headers; `claimed` is others' notes on the release. A brace holds choices and ranges.
"""

import json
import re
from itertools import product
from pathlib import Path

from fp8convert.storage.header import Layout
from fp8convert.storage.tensors import Tensor

RELEASES = {
    path.stem: json.loads(path.read_text()) for path in sorted(Path(__file__).parent.glob("*.json"))
}
# The keys of DeepSeek-V3's config that a plan does not need, and an engine does.
_AS_RELEASED = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "dtype": "bfloat16",
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "moe_layer_freq": 1,
    "quantization_config": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "weight_block_size": [128, 128],
    },
}


def _choices(braced):
    for item in braced.split(","):
        first, is_range, last = item.partition("..")
        yield from map(str, range(int(first), int(last) + 1)) if is_range else [item]


def tensors_of(release):
    """Each tensor's name, shape, dtype, and whether the release quantizes it."""
    for pattern, *facts in RELEASES[release]["tensors"]:
        parts = re.split(r"\{(.*?)\}", pattern)
        for name in product(*(_choices(part) if i % 2 else [part] for i, part in enumerate(parts))):
            yield "".join(name), *facts


def write_deepseek_v3(folder):
    """The release as one sparse file: it has its full size, and takes no room."""
    release, tensors = "DeepSeek-V3", []
    for name, shape, dtype, quantized in tensors_of(release):
        tensors.append(Tensor(name, "F8_E4M3" if quantized else dtype, tuple(shape)))
        if quantized:
            tensors.append(Tensor(f"{name}_scale_inv", "F32", tuple(-(-n // 128) for n in shape)))
    layout = Layout(tensors)
    head, size = layout.header(), layout.size
    folder.mkdir()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(head)
        file.truncate(size)
    (folder / "config.json").write_text(json.dumps(RELEASES[release]["config"] | _AS_RELEASED))
    return folder
