"""The block size: 128x128, unless no engine could serve the model's shapes with it."""

from collections.abc import Sequence

from fp8convert.checkpoint.header import Tensor
from fp8convert.messages import Note
from fp8convert.planning.rules import rows_must_be_on_grid
from fp8convert.quant.recipes import Block

PORTABLE = Block(128, 128)
_AUTO = (PORTABLE, Block(64, 64), Block(32, 32))
_ENGINES = (
    "transformers, vLLM and SGLang take the block size from the config; "
    "LMDeploy and TensorRT-LLM load only 128x128."
)
_RAGGED = "Without a GPU, transformers refuses such a weight, or silently loads wrong values."


def choose_block(weights: Sequence[Tensor], asked: Block | None) -> tuple[Block, list[Note]]:
    block = asked or next((b for b in _AUTO if not _unservable(weights, b)), PORTABLE)
    notes = []
    if block != PORTABLE:
        why = "as asked" if asked else f"since {_unservable(weights, PORTABLE)}"
        notes.append(Note(f"Blocks are {block}, {why}. {_ENGINES}", warning=bool(asked)))
    if obstacle := _unservable(weights, block):
        fits = any(not _unservable(weights, other) for other in _AUTO)
        step = "--block auto picks a size that fits" if fits else "Name such weights with --keep"
        text = f"Serving engines will not load this output, since {obstacle}. {_RAGGED} {step}."
        notes.append(Note(text, warning=True))
    elif ragged := next((weight for weight in weights if weight.shape[0] % block.rows), None):
        text = f"{_off_grid(ragged, block)}. Serving engines accept that. {_RAGGED}"
        notes.append(Note(text, warning=True))
    return block, notes


def _unservable(weights: Sequence[Tensor], block: Block) -> str | None:
    """The first weight that engines refuse, in words. They split activations by whole blocks."""
    for weight in weights:
        rows, cols = weight.shape
        if cols % block.cols or (rows % block.rows and rows_must_be_on_grid(weight)):
            return _off_grid(weight, block)
    return None


def _off_grid(weight: Tensor, block: Block) -> str:
    return f"{weight.name} {list(weight.shape)} is off the {block} grid"
