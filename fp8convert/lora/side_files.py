"""Combine the side files of a base and an adapter. The adapter's win, as training used them."""

from collections.abc import Callable

from fp8convert.formats.checkpoint import Checkpoint
from fp8convert.lora.adapter import Adapter
from fp8convert.lora.folder import is_same_folder
from fp8convert.lora.merged import MergedFiles
from fp8convert.messages import Note, some
from fp8convert.storage.documents import CONFIG, Document, parse_document, render_document
from fp8convert.storage.files import Files
from fp8convert.storage.side_files import (
    JINJA,
    JSON_TEMPLATE,
    TEMPLATE,
    TOKENIZER,
    TOKENIZER_CONFIG,
    has_tokenizer,
    is_of_tokenizer,
    optional_document,
)

SPECIAL_TOKENS = "special_tokens_map.json"
_SETTINGS = TOKENIZER_CONFIG, SPECIAL_TOKENS
_PROCESSOR = "processor_config.json"
# processor_config.json may have these inside it, and then loaders ignore their own files.
_PROCESSOR_PARTS = {
    "preprocessor_config.json": ("image_processor", "feature_extractor"),
    "video_preprocessor_config.json": ("video_processor",),
}


def adapters_template(files: Files) -> str | None:
    """Return a merged model's chat template, which need not lie beside its tokenizer."""
    if not isinstance(files, MergedFiles):
        return None
    if JINJA in files.sizes:
        return files.head(JINJA, files.sizes[JINJA]).decode(errors="replace")
    template = optional_document(files, TOKENIZER_CONFIG).get("chat_template")
    return template if isinstance(template, str) else None


def _added_tokens(files: Files) -> set[str]:
    entries: list[object] = []
    for name, key in (TOKENIZER, "added_tokens"), (TOKENIZER_CONFIG, "added_tokens_decoder"):
        match optional_document(files, name).get(key):
            case list(listed):
                entries += listed
            case dict(by_id):
                entries += by_id.values()
    return {str(entry.get("content")) for entry in entries if isinstance(entry, dict)}


class SideFiles:
    """The merged model's side files. Each is the base's, the adapter's, or rewritten."""

    def __init__(self, base: Checkpoint, adapter: Adapter) -> None:
        self._base, self._trained = base.files, adapter.folder
        files = {part.name: part.fate for part in adapter.account.values() if part.kind == "file"}
        self.taken = sorted(name for name, fate in files.items() if fate == "carried over")
        self.trained_config = adapter.folder.document(CONFIG) if files.get(CONFIG) == "used" else {}
        self.has_tokenizer = has_tokenizer(self.taken)
        self.notes = [Note("The tokenizer is the adapter's.")] if self.has_tokenizer else []
        is_beside = is_same_folder(base.files, adapter.folder)
        self.may_retokenize = is_beside or any(map(is_of_tokenizer, self.taken))
        self.written: dict[str, bytes] = {}
        self.owners = dict.fromkeys(base.listing.side_files, base.files)
        self._replace_tokenizer()
        self._replace_templates()
        self._replace_processors()
        self.owners |= dict.fromkeys(self.taken, adapter.folder)
        if others := [n for n in self.taken if not (is_of_tokenizer(n) or TEMPLATE.fullmatch(n))]:
            self.notes.append(Note(f"Taken from the adapter's folder: {some(others, 8)}."))

    @property
    def names(self) -> list[str]:
        return sorted({*self.owners, *self.written})

    def document(self, name: str) -> Document:
        """Return a JSON file as the output will have it, or nothing if it has none."""
        if name in self.written:
            return parse_document(self.written[name], name)
        return self.owners[name].document(name) if name in self.owners else {}

    def rewrite(self, name: str, document: Document) -> None:
        if document != self.document(name):
            self.written[name] = render_document(document)

    def _drop(self, is_replaced: Callable[[str], object]) -> None:
        self.owners = {name: files for name, files in self.owners.items() if not is_replaced(name)}

    def _replace_tokenizer(self) -> None:
        """The files of two tokenizers must not mix, but a vocabulary and its settings may."""
        if self.has_tokenizer and TOKENIZER_CONFIG in self.taken:
            self._drop(is_of_tokenizer)
        elif self.has_tokenizer:
            self._drop(lambda name: is_of_tokenizer(name) and name not in _SETTINGS)
        elif TOKENIZER_CONFIG in self.taken:
            trained = self._trained.document(TOKENIZER_CONFIG)
            both = self.document(TOKENIZER_CONFIG) | trained
            self.written[TOKENIZER_CONFIG] = render_document(both)
            if SPECIAL_TOKENS not in self.taken:
                tokens = self.document(SPECIAL_TOKENS)
                self.rewrite(SPECIAL_TOKENS, {key: trained.get(key, tokens[key]) for key in tokens})

    def _replace_templates(self) -> None:
        """A tokenizer prefers a .jinja file to its config, and a processor reads no such config."""
        configs = (name for name in (TOKENIZER_CONFIG, JSON_TEMPLATE) if name in self.taken)
        stated = (self._trained.document(name).get("chat_template") for name in configs)
        inside = next(filter(None, stated), None)
        if inside or any(map(TEMPLATE.fullmatch, self.taken)):
            self.notes = self.notes or [Note("The chat template is the adapter's.")]
            had_file = any(map(TEMPLATE.fullmatch, self.owners))
            if had_file and isinstance(inside, str) and JINJA not in self.taken:
                self.written[JINJA] = inside.encode(errors="replace")
            self._drop(TEMPLATE.fullmatch)
        elif self.has_tokenizer and TOKENIZER_CONFIG in self.taken:
            self._keep_template()

    def _keep_template(self) -> None:
        """The adapter's tokenizer has no template, so it gets the base's if it has the tokens."""
        inside = optional_document(self._base, TOKENIZER_CONFIG).get("chat_template")
        names = filter(TEMPLATE.fullmatch, self.owners)
        texts = [self._base.head(name, self._base.sizes[name]) for name in names]
        if not (inside or texts):
            return
        text = b"".join(texts).decode(errors="replace") + str(inside or "")
        used = {token for token in _added_tokens(self._base) if token in text}
        known = _added_tokens(self._trained)  # none, if only a binary vocabulary lists them
        if known and (lost := sorted(used - known)):
            self._drop(TEMPLATE.fullmatch)
            why = f"the adapter has none, and its tokenizer lacks {some(lost)} of the base's"
            step = f"Save one into the adapter's folder as {JINJA}."
            self.notes.append(Note(f"The output has no chat template: {why}. {step}", warning=True))
            return
        if inside:
            trained = self._trained.document(TOKENIZER_CONFIG)
            self.written[TOKENIZER_CONFIG] = render_document(trained | {"chat_template": inside})
        self.notes.append(Note("The chat template is the base's, since the adapter has none."))

    def _replace_processors(self) -> None:
        replaced = {key for name in self.taken for key in _PROCESSOR_PARTS.get(name, ())}
        if replaced and _PROCESSOR not in self.taken:
            settings = self.document(_PROCESSOR)
            self.rewrite(_PROCESSOR, {k: v for k, v in settings.items() if k not in replaced})
