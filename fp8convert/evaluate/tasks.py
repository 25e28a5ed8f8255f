"""Run a quantized model and its source on the same inputs, as each kind of model is used."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import transformers
from torch.nn import functional

from fp8convert.errors import Fp8ConvertError
from fp8convert.evaluate import agreement, scoring, windows
from fp8convert.evaluate.agreement import Figures
from fp8convert.evaluate.embedders import MODULES, Pooler, modules_of
from fp8convert.evaluate.kinds import Kind
from fp8convert.evaluate.media import Media, decoded, medium_of
from fp8convert.evaluate.models import Model, Product, failures_of
from fp8convert.evaluate.passages import Passages
from fp8convert.evaluate.texts import Text
from fp8convert.formats.checkpoint import Checkpoint
from fp8convert.messages import Progress
from fp8convert.storage.side_files import GENERATION_CONFIG, optional_document

Side = tuple[Model, Product]
Sides = tuple[Side, Side]  # the source first
_REQUESTS = {"image": "Describe this image.", "audio": "Transcribe this audio."}
_NEW_TOKENS, _NEW_TOKENS_OF_SPEECH = 64, 224  # Whisper's own limit for a clip
_TOKENS_TO_ANSWER_AT_ONCE = 1024  # the logits of all their answers are held


class Job(NamedTuple):
    kind: Kind
    source: Checkpoint
    given: Any  # a `Text`, or `Media`
    most: int  # tokens
    is_users: bool  # so what is left out of it gets a note
    report: Progress


class Task(ABC):
    """It prepares its inputs when it is made, so that they are refused before a weight is read."""

    tokens = window = inputs = 0  # as in `EvalResult`
    most_kl = 1.0  # nats, above which a model is destroyed; FP8 costs about a hundredth of that

    def __init__(self, job: Job) -> None:
        self.job = job

    def score(self, sides: Sides) -> dict[str, float]:
        """Return the figures of `EvalResult`, each with its error, by their fields' names."""
        with failures_of("run the model"), torch.no_grad():
            return scoring.with_errors(self._figures(sides))

    @abstractmethod
    def _figures(self, sides: Sides) -> Figures: ...

    def _of_labels(self, logits: list[list[torch.Tensor]], source: Model) -> Figures:
        """Each input has both sides' logits."""
        is_multiple = source.network.config.problem_type == "multi_label_classification"
        as_rows = agreement.yes_or_no if is_multiple else torch.atleast_2d
        rows = [[as_rows(side) for side in pair] for pair in logits]
        # Among few labels even a guess stays under 1 nat, so the limit is half of a guess's.
        blind = agreement.blind_kl(torch.cat([expected for expected, _ in rows]))
        self.most_kl = round(min(max(blind / 2, 0.1), self.most_kl), 2)
        return agreement.of_predictions([scoring.divergence(*pair) for pair in rows])


def task_of(job: Job) -> Task:
    if isinstance(job.given, Media):
        return _OnMedia(job)
    return _NextTokens(job) if job.kind.name == "decoder" else _OnPassages(job)


class _NextTokens(Task):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        text = windows.tokenize(job.given, job.source.files, job.most, job.is_users)
        job.report.add(text.notes)
        self._windows, self.window = text.windows(), windows.WINDOW
        self.inputs = len(self._windows)
        self.tokens = sum(len(window) - 1 for window in self._windows)

    def _figures(self, sides: Sides) -> Figures:
        (source, _), (model, product) = sides
        return scoring.score(source, model, self._windows, self.job.report, product)


class _OnPassages(Task):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        text: Text = job.given
        self._passages = passages = Passages(
            text, job.source, job.kind.name, job.most, job.is_users
        )
        job.report.add(passages.notes)
        self.tokens, self.window = passages.tokens, passages.window
        self.inputs, lacking = len(passages.items), ""
        if job.kind.name == "reranker" and not passages.by_query():
            lacking = "no query with two documents, so they have no order"
        elif self.inputs < (3 if job.kind.name == "embedding" else 1):
            lacking = "too few passages. Each is a paragraph, or a line of JSON"
        if lacking:
            raise Fp8ConvertError(f"{text.name} has {lacking}. Give more, or raise --max-tokens.")
        alone = self.inputs - sum(map(len, passages.by_query()))
        if alone and job.kind.name == "reranker" and job.is_users:
            job.report.note(f"The figures leave out each query with one document: {alone:,}.")

    def _figures(self, sides: Sides) -> Figures:
        kind, source = self.job.kind.name, sides[0][0]
        if kind == "encoder-decoder":
            batches = self._passages.batches(source, self.job.report, _TOKENS_TO_ANSWER_AT_ONCE)
            answers = [_answer(sides, batch, _NEW_TOKENS) for _, batch in batches]
            return agreement.of_predictions(answers)
        outputs = self._outputs(sides)
        if kind == "classifier":
            return self._of_labels(outputs, source)
        expected, actual = map(torch.stack, zip(*outputs, strict=True))
        if kind == "embedding":
            return agreement.of_embeddings(expected, actual)
        return agreement.of_rankings(expected[:, 0], actual[:, 0], self._passages.by_query())

    def _outputs(self, sides: Sides) -> list[list[torch.Tensor]]:
        """Return each side's embedding or logits, for each item."""
        outputs = [list[torch.Tensor]() for _ in self._passages.items]
        poolers = [self._pooler(model) for model, _ in sides]
        for places, batch in self._passages.batches(sides[0][0], self.job.report):
            lengths = batch["attention_mask"].sum(1)
            for (model, product), pooler in zip(sides, poolers, strict=True):
                if self.job.kind.builder:
                    rows = model.forward(batch, product)[0].cpu()
                else:
                    rows = self._yes_over_no(model, product, batch["input_ids"], lengths)
                for at, row, length in zip(places, rows, lengths, strict=True):
                    row = row[:length] if row.ndim > 1 else row  # it has a row for each token
                    prompt_tokens = self._passages.items[at].prompt_tokens
                    outputs[at].append(pooler(row, prompt_tokens) if pooler else row)
        return outputs

    def _pooler(self, model: Model) -> Pooler | None:
        """A side runs its own modules, so that damage to them shows."""
        if self.job.kind.name != "embedding":
            return None
        if hasattr(model.network, "pooler"):
            model.network.pooler = None  # no embedding depends on it, so it does not count as run
        is_causal = any(getattr(part, "is_causal", False) for part in model.network.modules())
        files = model.checkpoint.files
        pooler = Pooler(
            files if MODULES in files.sizes else self.job.source.files,
            "lasttoken" if is_causal else "mean",
        )
        if model.checkpoint is self.job.source and MODULES not in files.sizes:
            self.job.report.note(f"No {MODULES} names a pooling, so it is {pooler.modes[0]}.")
        return pooler

    def _yes_over_no(
        self, model: Model, product: Product, ids: torch.Tensor, lengths: torch.Tensor
    ) -> torch.Tensor:
        """A decoder's score for a pair is its logit for one answer, less that for another."""
        files = self.job.source.files
        answers = optional_document(files, f"{dict(modules_of(files))['LogitScore']}/config.json")
        last = model.hidden(ids, product)[torch.arange(len(ids)), lengths - 1]
        logits, no = model.logits(last, product).cpu(), answers.get("false_token_id")
        return logits[:, [answers["true_token_id"]]] - (0 if no is None else logits[:, [no]])


class _OnMedia(Task):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        files = job.source.files
        if not (files.only_shard or any(n.endswith("processor_config.json") for n in files.sizes)):
            raise Fp8ConvertError(
                f"{files.label()} has no preprocessor_config.json, and --media needs it. Give "
                "--config-from a model that has it."
            )
        loader: Any = transformers.AutoProcessor
        if job.kind.builder:
            is_audio = "audio" in job.kind.media
            loader = (
                transformers.AutoFeatureExtractor if is_audio else transformers.AutoImageProcessor
            )
        self._processor = processor = windows.loaded(loader, files, "processor")
        if not job.kind.builder:
            self._check_chat()
        of_sound = getattr(processor, "feature_extractor", processor)
        self._rate = getattr(of_sound, "sampling_rate", None)

    def _check_chat(self) -> None:
        processor = self._processor
        parts = {"image": "image_processor", "audio": "feature_extractor"}
        lacking = [
            f"processor for {m}" for m in self.job.kind.media if not hasattr(processor, parts[m])
        ]
        if lacking or not processor.chat_template:
            raise Fp8ConvertError(
                f"{self.job.source.name} has no {min(lacking, default='chat template')}, so it "
                "cannot be asked about these files. Drop --media to measure it on text."
            )

    def _batches(self) -> Iterator[Any]:
        """Yield each image or clip by itself, until the tokens are used up."""
        paths, report = self.job.given.paths, self.job.report
        with report.counting("scoring", len(paths), "files") as advance:
            for path in paths:
                for content in decoded(path, self._rate):
                    if self.tokens >= self.job.most:
                        report.note(f"The figures end at {path.name}; see --max-tokens.")
                        return
                    with failures_of(f"prepare {path}"):
                        batch = self._prepared(medium_of(path), content)
                    self.inputs += 1
                    yield batch
                advance(1)

    def _prepared(self, medium: str, content: Any) -> Any:
        if self.job.kind.builder:
            options = {"sampling_rate": self._rate} if medium == "audio" else {}
            return self._processor(content, return_tensors="pt", **options)
        parts = [{"type": medium, medium: content}, {"type": "text", "text": _REQUESTS[medium]}]
        return self._processor.apply_chat_template(
            [{"role": "user", "content": parts}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )

    def _figures(self, sides: Sides) -> Figures:
        source, found = sides[0][0], list[Any]()
        most = _NEW_TOKENS_OF_SPEECH if self.job.kind.name == "speech" else _NEW_TOKENS
        writes = not self.job.kind.builder or source.network.config.is_encoder_decoder
        for batch in self._batches():
            if writes:
                found.append(_answer(sides, batch, most))
                self.tokens += len(found[-1])
            else:
                found.append([model.forward(batch, by).logits[0].cpu() for model, by in sides])
                self.tokens += len(torch.atleast_2d(found[-1][0]))
        return agreement.of_predictions(found) if writes else self._of_labels(found, source)


def _answer(sides: Sides, batch: Any, most: int) -> torch.Tensor:
    """Have the source answer, and return the `divergence` of the sides at each of its tokens."""
    source = sides[0][0]
    ids = source.generate(
        batch, optional_document(source.checkpoint.files, GENERATION_CONFIG), most
    )
    if source.network.config.is_encoder_decoder:
        ends = source.network.generation_config.eos_token_id
        is_end = torch.isin(ids[:, 1:], torch.tensor(-1 if ends is None else ends)).int()
        counts = is_end.cumsum(1) == is_end  # what follows the first end is padding
        inputs = {**batch, "decoder_input_ids": ids[:, :-1], "use_cache": False}
        logits = [model.forward(inputs, product).logits.cpu()[counts] for model, product in sides]
        return scoring.divergence(*logits)
    prompt, more = batch["input_ids"], dict(batch)
    added = ids.shape[1] - prompt.shape[1]
    for name, tensor in batch.items():  # the masks and the token types grow with the answer
        if getattr(tensor, "shape", None) == prompt.shape:
            more[name] = functional.pad(tensor, (0, added), value=name == "attention_mask")
    del more["input_ids"]
    more = source.on_device(more)
    states = ((model, by, model.hidden(ids, by, **more)[0, -added - 1 : -1]) for model, by in sides)
    return scoring.divergence(*(model.logits(hidden, by) for model, by, hidden in states))
