"""Turn a text into the inputs of a model that takes each passage, or pair of them, by itself."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from fp8convert.errors import Fp8ConvertError
from fp8convert.evaluate.embedders import prompts_of
from fp8convert.evaluate.memory import tokens_at_once
from fp8convert.evaluate.models import Model, failures_of
from fp8convert.evaluate.records import Chat, Query
from fp8convert.evaluate.texts import Text, whole_characters
from fp8convert.evaluate.windows import LONGEST_TOKEN, WINDOW, batches, notes_on, tokenizer_of
from fp8convert.formats.checkpoint import Checkpoint
from fp8convert.messages import Note, Progress, counted
from fp8convert.storage.side_files import optional_document

_QUERY_CHARACTERS, _CANDIDATES = 50, 4
_QUERY_ROLE = re.compile(r"""["']query["']""")


class Item(NamedTuple):
    encoding: dict[str, list[int]]  # the tokenizer's
    query: str | None  # of a pair
    prompt_tokens: int


class Passages:
    def __init__(self, text: Text, model: Checkpoint, kind: str, most: int, note_cut: bool) -> None:
        """Take as many passages as fit into `most` tokens."""
        self._tokenizer = tokenizer_of(model.files)
        self._kind, self._unused, self._prompts = kind, dict[str, None](), prompts_of(model.files)
        self._settings = optional_document(model.files, "sentence_bert_config.json")
        limits = (
            self._settings.get("max_seq_length") or self._tokenizer.model_max_length,
            model.config.get("max_position_embeddings"),
        )
        self.window = min(n for n in (WINDOW, *limits) if isinstance(n, int) and n > 0)
        self.items, self.tokens, is_cut = list[Item](), 0, False
        with failures_of(f"tokenize {text.name}"):
            for query, words in dict.fromkeys(self._texts(text, LONGEST_TOKEN * most)):
                item = self._item(query, words)
                if is_cut := self.tokens + len(item.encoding["input_ids"]) > most:
                    break
                self.items.append(item)
                self.tokens += len(item.encoding["input_ids"])
        self.notes = notes_on(text, self._unused, most if is_cut and note_cut else None)
        long = sum(len(item.encoding["input_ids"]) == self.window for item in self.items)
        if long and note_cut:
            cut = f"The model sees only the first {self.window} tokens of {counted(long, 'input')}."
            self.notes.append(Note(cut))

    def _texts(self, text: Text, characters: int) -> Iterator[tuple[str | None, str | None]]:
        """Yield a query and a document. Only a reranker's always have both."""
        passages = list[str]()
        for part in text.parts(characters):
            if isinstance(part, Chat):
                raise Fp8ConvertError(
                    f"{part.place} is a chat, and this model does not chat. Write lines of "
                    '{"text": "..."}, or of {"query": "...", "documents": ["...", "..."]}.'
                )
            self._unused |= dict.fromkeys(part.unused)
            if not isinstance(part, Query):
                found = [part.text] if text.has_records else _paragraphs(part.text)
                passages += filter(str.strip, found)
                characters -= len(part.text)
            else:
                if self._kind == "embedding":
                    yield part.query, None
                query = None if self._kind == "embedding" else part.query
                yield from ((query, document) for document in part.documents)
                characters -= sum(map(len, part.documents))
            if characters < 0:
                break
        if self._kind == "reranker":
            yield from _made_pairs(passages)
        else:
            yield from ((None, passage) for passage in passages)

    def _item(self, query: str | None, document: str | None) -> Item:
        tokenizer, prompt = self._tokenizer, self._prompts[query is None]
        texts = [self._clean(words) for words in (query, document) if words is not None]
        cut = {"truncation": True, "max_length": self.window}
        if len(texts) == 2 and _QUERY_ROLE.search(str(tokenizer.chat_template)):
            return Item(self._as_chat(system=prompt, query=texts[0], document=texts[1]), query, 0)
        if len(texts) == 1 and "message" in self._settings.get("modality_config", ()):
            return Item(self._as_chat(system=prompt, user=texts[0]), query, 0)
        start = tokenizer(prompt)["input_ids"] if prompt else []
        ends_specially = bool(start) and start[-1] in tokenizer.all_special_ids
        encoding = tokenizer(prompt + texts[0], *texts[1:], **cut)
        return Item(dict(encoding), query, len(start) - ends_specially)

    def _clean(self, words: str) -> str:
        words = whole_characters(words[: LONGEST_TOKEN * self.window])
        return words.lower() if self._settings.get("do_lower_case") else words

    def _as_chat(self, **turns: str) -> dict[str, list[int]]:
        """A decoder may get its task from the template, whose end must not be cut."""
        messages = [{"role": role, "content": words} for role, words in turns.items() if words]
        asked = self._settings.get("processing_kwargs", {}).get("chat_template", {})
        ids = self._tokenizer.apply_chat_template(
            messages, add_generation_prompt=bool(asked.get("add_generation_prompt"))
        )["input_ids"]
        if len(ids) > self.window:
            del ids[self.window - self.window // 8 : -(self.window // 8)]
        return {"input_ids": ids, "attention_mask": [1] * len(ids)}

    def by_query(self) -> list[list[int]]:
        """Return the places of the documents of each query that has several."""
        places = defaultdict[str | None, list[int]](list)
        for at, item in enumerate(self.items):
            places[item.query].append(at)
        return [group for group in places.values() if len(group) > 1]

    def batches(
        self, model: Model, report: Progress, most: int | None = None
    ) -> Iterator[tuple[list[int], Any]]:
        """Yield the places of the items that run together, and their padded tensors."""
        padding = self._tokenizer.pad_token_id
        # A decoder's classifier finds the last token by the padding that its config names.
        is_known = padding == getattr(model.network.config, "pad_token_id", None)
        pads = padding is not None and (is_known or self._kind == "embedding")
        tokens = tokens_at_once(model.checkpoint, self.window, model.device) if pads else 1
        windows = [torch.tensor(item.encoding["input_ids"]) for item in self.items]
        for places, _, _ in batches(windows, min(tokens, most or tokens), report, "scoring"):
            encodings = [self.items[at].encoding for at in places]
            options = {"padding": pads, "padding_side": "right", "return_tensors": "pt"}
            yield places, self._tokenizer.pad(encodings, return_attention_mask=True, **options)


def _paragraphs(text: str) -> Iterable[str]:
    """A text without a blank line has a passage on each line."""
    paragraphs = re.split(r"\n\s*\n", text)
    return paragraphs if len(paragraphs) > 1 else text.split("\n")


def _made_pairs(passages: list[str]) -> Iterator[tuple[str, str]]:
    """Each passage's start is a query, for which it competes with the passages that follow it."""
    for at, passage in enumerate(passages):
        for step in range(_CANDIDATES):
            yield passage[:_QUERY_CHARACTERS], passages[(at + step) % len(passages)]
