"""Plans from names and shapes, with no file behind them."""

import json
from types import SimpleNamespace

from fp8convert.commands.request import parse_request
from fp8convert.formats.checkpoint import read_checkpoint
from fp8convert.planning.planner import Inputs, plan_conversion
from fp8convert.planning.verdicts import judged
from fp8convert.storage.files import Origin
from fp8convert.storage.listing import Listing
from fp8convert.storage.tensors import Tensor

LAYER = "model.layers.0"


def plan_for(shapes, config=(), dtypes=(), **options):
    dtypes = dict(dtypes)
    tensors = [Tensor(n, dtypes.get(n, "BF16"), tuple(s), 0, "shard") for n, s in shapes.items()]
    listing = Listing(
        Origin("model"), SimpleNamespace(sizes={}), {"shard": tensors}, dict(config), {}
    )
    request = parse_request(options)
    inputs = Inputs(read_checkpoint(listing, request.rules))
    return judged(plan_conversion(request, inputs), inputs)


def matrices(*modules):
    return {f"{module}.weight": (128, 128) for module in modules}


def quantized(plan):
    return {d.tensor.name.removesuffix(".weight") for d in plan.decisions if d.quantize}


def config_of(plan):
    assert plan.plan.files[-1].name == "config.json"
    return json.loads(next(plan.plan.files[-1].known)[1])


def skip_list(plan):
    return config_of(plan)["quantization_config"]["modules_to_not_convert"]


def warnings_of(plan):
    return " ".join(note.text for note in plan.plan.notes if note.warning)
