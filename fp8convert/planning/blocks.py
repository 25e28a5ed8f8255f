"""The block size: 128x128, unless no engine could serve the model's shapes with it."""

from collections.abc import Collection

from fp8convert.engines.engines import Engine
from fp8convert.engines.parallel import Linear
from fp8convert.messages import Note
from fp8convert.model.fusions import rows_must_be_on_grid
from fp8convert.quant.blocks import PORTABLE, WHOLE, Block

_AUTO = (PORTABLE, Block(64, 64), Block(32, 32))
_ENGINES = (
    "transformers takes any size, SGLang those of 16 rows or more, and vLLM square ones with its "
    "Triton kernel; LMDeploy, FastDeploy and TensorRT-LLM load only 128x128."
)
_RAGGED = "Without a GPU, transformers refuses such a weight, or silently loads wrong values."


def choose_block(
    weights: Collection[Linear], asked: Block | None, engine: Engine | None
) -> tuple[Block, list[Note]]:
    if asked and asked.cols == WHOLE:
        return asked, []
    sizes = [block for block in _AUTO if not engine or engine.takes(block)]
    fitting = next((block for block in sizes if not _unservable(weights, block)), None)
    block = asked or fitting or PORTABLE
    notes = []
    if block != PORTABLE and block.scheme == "block":
        why = "as asked" if asked else f"since {_unservable(weights, PORTABLE)}"
        notes.append(Note(f"Blocks are {block}, {why}. {_ENGINES}", warning=bool(asked)))
    if obstacle := _unservable(weights, block):
        step = "--block auto picks a size that fits" if fitting else "Name such weights with --keep"
        text = (
            f"Serving engines will not load this output, or load wrong scales, since {obstacle}. "
            f"{_RAGGED} {step}."
        )
        notes.append(Note(text, warning=True))
    elif ragged := next((weight for weight in weights if weight.rows % block.rows), None):
        text = f"{_off_grid(ragged, block)}. Serving engines accept that. {_RAGGED}"
        notes.append(Note(text, warning=True))
    return block, notes


def _unservable(weights: Collection[Linear], block: Block) -> str | None:
    """The first weight that engines refuse, in words. They split activations by whole blocks."""
    for weight in weights:
        if weight.cols % block.cols or (
            weight.rows % block.rows and rows_must_be_on_grid(weight.name)
        ):
            return _off_grid(weight, block)
    return None


def _off_grid(weight: Linear, block: Block) -> str:
    return f"{weight.name} [{weight.rows}, {weight.cols}] is off the {block} grid"
