"""transformers' `from_pretrained` on the meta device, on the path that it takes with a GPU."""

import os
from typing import Any

os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # its threads would only wait for each other

import torch
import transformers
from transformers import modeling_utils
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from fp8convert.engines.load import CHECKPOINT, Answer, Unable, describe, patch
from fp8convert.engines.load.meta import Headers, meta_tensors

# A config can name kernels on the Hub, which are code.
_OWN_CODE = {"attn_implementation": "eager", "experts_implementation": "eager"}


def load(headers: Headers, answer: Answer) -> None:
    reports: list[Any] = []
    patch(modeling_utils, "log_state_dict_report", lambda **it: reports.append(it["loading_info"]))
    # Without a GPU it would dequantize, and ignore the skip list.
    patch(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    config, builder = _model_class()
    options = {"device_map": "meta", "use_kernels": False, **_OWN_CODE}
    try:
        builder.from_pretrained(
            None, config=config, state_dict=dict(meta_tensors(headers)), **options
        )
    except ImportError as error:
        raise Unable(f"it lacks a package ({describe(error)})") from error
    except Exception as error:
        if not reports:
            answer.raised = describe(error)
            return
    [report] = reports
    answer.misshapen = {
        name: f"it is {list(found)}, not {list(wanted)}"
        for name, found, wanted in sorted(report.mismatched_keys)
    } | dict.fromkeys(sorted(report.conversion_errors), "its parts do not fit together")
    answer.missing = sorted(report.missing_keys - answer.misshapen.keys())
    answer.unexpected = sorted(report.unexpected_keys)


def _model_class() -> tuple[Any, Any]:
    """Return the config and model class. Raise `Unable` if even the bf16 model fails."""
    try:
        config: Any = transformers.AutoConfig.from_pretrained(
            CHECKPOINT, trust_remote_code=False, **_OWN_CODE
        )
        named = (getattr(transformers, name, None) for name in config.architectures or ())
        fitting = (cls for cls in named if getattr(cls, "config_class", None) is type(config))
        builder: Any = next(fitting, None) or (
            transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
            or transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        )
        with torch.device("meta"):
            builder(config)
    except Exception as error:
        cause = f"it does not build this model, in bf16 and with its own code ({describe(error)})"
        raise Unable(cause) from error
    return config, builder
