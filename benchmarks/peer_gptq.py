"""llm-compressor's GPTQ, as `python peer_gptq.py SRC DST TEXT SCHEME` in a Python that has it."""

import shutil
import sys
from copy import deepcopy
from pathlib import Path

from compressed_tensors.quantization.quant_scheme import PRESET_SCHEMES
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOW = 512
src, dst, text, scheme = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(src)
ids = tokenizer(Path(text).read_text()).input_ids
windows = [ids[start : start + WINDOW] for start in range(0, len(ids), WINDOW)]
data = Dataset.from_dict({"input_ids": windows, "attention_mask": [[1] * len(w) for w in windows]})

group = deepcopy(PRESET_SCHEMES["NVFP4A16" if scheme == "nvfp4" else "FP8_BLOCK"])
if scheme == "nvfp4":  # the observer with the least error
    group["weights"].observer = "nvfp4_expanded_imatrix"
else:  # the block that we choose for SmolLM2-135M, whose widths are no multiples of 128
    group["weights"].block_structure = [64, 64]
recipe = GPTQModifier(config_groups={"all": {"targets": ["Linear"], **group}}, ignore=["lm_head"])

# In fp32, since a CPU without bf16 instructions would be several times slower in bf16.
model = AutoModelForCausalLM.from_pretrained(src, dtype="float32")
oneshot(
    model=model,
    processor=tokenizer,
    dataset=data,
    recipe=recipe,
    max_seq_length=WINDOW,
    num_calibration_samples=len(windows),
)
model.save_pretrained(dst, save_compressed=True)
for name in "tokenizer.json", "tokenizer_config.json":  # transformers would save another tokenizer
    shutil.copyfile(Path(src, name), Path(dst, name))
