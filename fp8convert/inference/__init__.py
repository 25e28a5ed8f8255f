"""Runs a model in transformers, for `eval` and to calibrate a KV cache."""

from importlib.util import find_spec

from fp8convert.errors import Fp8ConvertError

if not find_spec("transformers"):
    raise Fp8ConvertError("Running a model needs transformers. Install fp8convert's `eval` extra.")
