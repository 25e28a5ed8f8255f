"""What vLLM is asked: to load checkpoints, to give logits, and to answer a prompt."""

from tests.serving.inside import vllm_on_cpu  # isort: skip

import json
import multiprocessing
import sys
import time
from urllib.error import URLError
from urllib.request import Request, urlopen

import torch
import transformers.models.llama.modeling_llama  # noqa: F401 (slow imports, before the forks)
import vllm
import vllm.model_executor.models.deepseek_v2
import vllm.model_executor.models.llama
import vllm.model_executor.models.llava
import vllm.model_executor.models.qwen2_5_vl
import vllm.model_executor.models.transformers
import vllm.v1.engine.llm_engine
import vllm.v1.worker.cpu_worker
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import (
    ref_nvfp4_quant_dequant,
)
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.reload import finish_reload, start_reload
from vllm.model_executor.model_loader.utils import process_weights_after_loading

from fp8convert.engines.load import in_vllm
from tests.serving.inside.values import digests, poison
from tests.serving.inside.vllm_cache import cache_needs  # noqa: F401 (a job)
from tests.serving.inside.worker import caught

get_quantization_config("fp8")
_SMALL_CACHE = {
    "max_num_seqs": 2,
    "kv_cache_memory_bytes": 64 << 20,
    "kernel_config": {"enable_jit_warmup": False},
}


def _values(folder, block, static=None):
    with in_vllm.built(folder, "cpu") as (model, config):
        poison(model)
        get_model_loader(config.load_config).load_weights(model, config.model_config)
        found = digests(model, block, static)
        cpu = torch.device("cpu")
        after = caught(process_weights_after_loading, model, config.model_config, cpu)
    return found | ({"after": after["error"]} if after else {})


def load(source, outputs):
    in_vllm.allow_any_layer()
    return {
        "source": _values(source, None),
        "outputs": [{"gpu": caught(_values, *output)} for output in outputs],
    }


def _started(folder, size=1, **more):
    return vllm.LLM(
        folder,
        skip_tokenizer_init=True,
        tensor_parallel_size=size,
        max_logprobs=-1,
        **in_vllm.SMALLEST | _SMALL_CACHE | more,
    )


def logits(folder, tokens, size=1):
    return _logits(_started(folder, size), tokens)


def _logits(llm, tokens):
    """Log-probabilities for three new tokens, so that decoding runs too; and the tokens read."""
    wanted = vllm.SamplingParams(
        temperature=0, max_tokens=3, logprobs=-1, ignore_eos=True, detokenize=False
    )
    [output] = llm.generate({"prompt_token_ids": tokens}, wanted, use_tqdm=False)[0].outputs
    count = llm.model_config.get_vocab_size()
    rows = [
        [row[t].logprob if t in row else torch.nan for t in range(count)] for row in output.logprobs
    ]
    return {"logits": rows, "tokens": [*tokens, *output.token_ids[:-1]]}


def prompt_logits(folder, windows, file, kv_cache_dtype="auto"):
    """Saves each window's logits but the last token's, and returns the scales that the model uses.

    With "fp8" the cache holds e4m3 keys and values. Queries stay in bf16, unlike on a GPU.
    The logits are from the model's head: `prompt_logprobs` takes minutes in Triton's interpreter.
    """
    vllm_on_cpu.multiply_in_torch()
    longest, hidden = max(map(len, windows)) + 1, []
    llm = _started(folder, max_model_len=longest, kv_cache_dtype=kv_cache_dtype)
    [model] = llm.collective_rpc(lambda worker: worker.get_model())
    model.register_forward_hook(lambda _, __, states: hidden.append(states.clone()))
    wanted, found = vllm.SamplingParams(max_tokens=1, temperature=0, detokenize=False), []
    for tokens in windows:
        llm.generate({"prompt_token_ids": tokens}, wanted, use_tqdm=False)
        with torch.inference_mode():
            found.append(model.compute_logits(hidden.pop()[: len(tokens) - 1]))
    torch.save(found, file)
    named = model.named_parameters()
    layers = {n: m for n, m in model.named_modules() if hasattr(m, "_k_scale_float")}
    return {
        "input_scales": {n: p.item() for n, p in named if n.endswith(".input_scale")},
        "kv_scales": {n: [m._k_scale_float, m._v_scale_float] for n, m in layers.items()},
        "cache_bytes": sorted({layer.kv_cache.element_size() for layer in layers.values()}),
    }


def nvfp4_inputs(file, global_scale, out):
    """Saves a matrix as vLLM's emulation of W4A4 rounds it. `global_scale` is 448 * 6 / amax."""
    torch.save(
        ref_nvfp4_quant_dequant(torch.load(file), torch.tensor(float(global_scale)), 16), out
    )
    return {}


def synced(folder, tokens, buckets):
    """The logits before and after the running model takes these files of named tensors.

    It takes them as its weight transfer engines do, with one `load_weights` for each bucket.
    """
    llm = _started(folder)
    before = _logits(llm, tokens)

    def update(worker):
        model, config = worker.get_model(), worker.vllm_config
        with vllm.config.set_current_vllm_config(config):
            start_reload(model)
            for bucket in buckets:
                model.load_weights(torch.load(bucket))
            finish_reload(model, config.model_config, worker.device)

    llm.collective_rpc(update)
    llm.reset_prefix_cache()
    return {"before": before, "after": _logits(llm, tokens)}


def answer(command, folder, question):
    """Starts the server by this command, and asks it over HTTP."""
    from vllm.entrypoints.cli.main import main

    vllm_on_cpu.multiply_in_torch()
    flags = (f"--{key}={json.dumps(value)}" for key, value in _SMALL_CACHE.items())
    sys.argv = [*command, *flags, "--enforce-eager", "--max-model-len=128", "--host=127.0.0.1"]
    sys.argv += ['--compilation-config={"custom_ops": ["none"]}']
    (server := multiprocessing.get_context("fork").Process(target=main)).start()
    body = {"messages": [{"role": "user", "content": question}], "temperature": 0, "max_tokens": 12}
    request = Request(
        "http://127.0.0.1:8000/v1/chat/completions",
        json.dumps(body | {"model": folder}).encode(),
        {"Content-Type": "application/json"},
    )
    while server.is_alive():
        try:
            with urlopen(request) as reply:
                return {"text": json.load(reply)["choices"][0]["message"]["content"]}
        except URLError as error:
            if not isinstance(error.reason, ConnectionRefusedError):
                raise
            time.sleep(0.5)
    raise RuntimeError("the server has stopped")
