"""Turn a text into windows of tokens, with the model's own tokenizer and chat template."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import transformers

from fp8convert.errors import Fp8ConvertError
from fp8convert.evaluate.chats import ChatTemplate
from fp8convert.evaluate.models import failures_of
from fp8convert.evaluate.records import Chat, Query
from fp8convert.evaluate.texts import Text, whole_characters
from fp8convert.lora.side_files import adapters_template
from fp8convert.messages import Note, Progress, some
from fp8convert.storage.files import Files
from fp8convert.storage.side_files import is_of_tokenizer

WINDOW = 512  # tokens that the model sees at once
LONGEST_TOKEN = 100  # characters
_MARGIN = 1024  # tokens before a cut, which it may change


class TokenizedText(NamedTuple):
    parts: list[list[int]]  # of each chat or document
    first: int | None  # what the tokenizer begins a text with, if anything
    notes: list[Note]

    def windows(self, size: int = WINDOW) -> list[torch.Tensor]:
        """Begin a window at each chat. Some models need their first token in each."""
        start, windows = [] if self.first is None else [self.first], []
        for part in self.parts:
            prefix = start if part[:1] == start else []
            places = range(len(prefix), len(part), step := size - len(prefix))
            windows += [torch.tensor(prefix + part[at : at + step]) for at in places]
        return [window for window in windows if len(window) > 1]

    def stream(self) -> list[torch.Tensor]:
        """Cut all parts as one text, so that no window needs padding."""
        windows = torch.tensor([token for part in self.parts for token in part]).split(WINDOW)
        return [window for window in windows if len(window) > 1]


def loaded(loader: Any, files: Files, what: str) -> Any:
    """Load a tokenizer or a processor, with one of transformers' Auto classes."""
    files, folder = files.tokenizer_place()
    place = files.path.parent if files.path and files.only_shard else files.path
    with failures_of(f"load the {what} of {files.label()}"):
        return loader.from_pretrained(
            place or files.origin.name,
            revision=None if place else files.origin.revision,
            subfolder=folder.rstrip("/"),
            trust_remote_code=False,
        )


def tokenizer_of(files: Files) -> Any:
    if not (files.only_shard or any(map(is_of_tokenizer, files.sizes))):
        raise Fp8ConvertError(
            f"{files.label()} has no tokenizer, and a text needs one. Give --config-from a model "
            "that has it."
        )
    trained = adapters_template(files)
    tokenizer = loaded(transformers.AutoTokenizer, files, "tokenizer")
    tokenizer.chat_template = trained or tokenizer.chat_template
    return tokenizer


def tokenize(text: Text, files: Files, most: int, note_cut: bool = False) -> TokenizedText:
    """Return the text's first `most` tokens. `note_cut` adds a note if it has more."""
    tokenizer, (files, _) = tokenizer_of(files), files.tokenizer_place()
    parts, unused, left = [], dict[str, None](), most
    template = ChatTemplate(tokenizer, files.label())
    with failures_of(f"tokenize {text.name}"):
        for part in text.parts(LONGEST_TOKEN * most):
            unused |= dict.fromkeys(part.unused)
            if isinstance(part, Chat):
                words = template.render(part)
                unused |= dict.fromkeys(template.unread(part))
            elif isinstance(part, Query):
                raise Fp8ConvertError(
                    f"{part.place} is a query with documents, and {files.label()} is run as a "
                    'decoder. Give chats, or lines of {"text": "..."}.'
                )
            else:
                words = part.text
            words = words[: LONGEST_TOKEN * most]
            tokens = _first_tokens(tokenizer, words, left, special=not isinstance(part, Chat))
            parts.append(tokens[:left])
            if (left := left - len(tokens)) < 0:
                break
    if max(map(len, parts)) < 2:
        raise Fp8ConvertError(
            f"The tokenizer of {files.label()} finds under two tokens in the text. Check both."
        )
    notes = notes_on(text, unused, most if left < 0 and note_cut else None)
    return TokenizedText(parts, tokenizer.bos_token_id, notes)


def notes_on(text: Text, unused: Collection[str], cut: int | None) -> list[Note]:
    """Name the keys that the model does not see, and the token at which the text is `cut`."""
    notes = []
    if unused:
        notes.append(f"The model does not see these parts of {text.name}: {some([*unused], 20)}.")
    if cut:
        notes.append(f"Only the text's first {cut:,} tokens are used; see --max-tokens.")
    return list(map(Note, notes))


def _first_tokens(tokenizer: Any, words: str, wanted: int, special: bool) -> list[int]:
    """Return over `wanted` tokens, or all. A tokenizer takes a hundred bytes for each character."""
    size = 4 * (wanted + _MARGIN)
    while True:
        start = whole_characters(words[:size])
        tokens: list[int] = tokenizer(start, add_special_tokens=special)["input_ids"]
        if size >= len(words) or len(tokens) > wanted + _MARGIN:
            return tokens
        size *= 2


def batches(
    windows: Sequence[torch.Tensor], tokens: int, report: Progress, verb: str, pad: bool = True
) -> Iterator[tuple[list[int], torch.Tensor, torch.Tensor]]:
    """Yield the windows that run together, the longest first, and count them as they are done.

    A batch is their indices, their tokens, and a mask of the places that have a next token. It is
    padded on the right, where no real token looks, so that the model needs no mask.
    """
    lengths = torch.tensor(list(map(len, windows)))
    waiting = lengths.argsort(descending=True, stable=True).tolist()
    with report.counting(verb, int(lengths.sum()), "tokens") as advance:
        while waiting:
            longest = len(windows[waiting[0]])
            fitting = waiting[: tokens // longest or 1]
            batch = [at for at in fitting if pad or len(windows[at]) == longest]
            del waiting[: len(batch)]
            ids = torch.nn.utils.rnn.pad_sequence([windows[at] for at in batch], batch_first=True)
            yield batch, ids, torch.arange(longest) < lengths[batch, None] - 1
            advance(int(lengths[batch].sum()))
