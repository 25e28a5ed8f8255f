"""`recommend --size`: NVFP4, FP8 or bf16 for each group, with the least KL that the size allows."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import NamedTuple, cast

from fp8convert.arguments import PathLike
from fp8convert.commands.options import Options, read_rules
from fp8convert.commands.prepare import prepare
from fp8convert.commands.ranking import RankingOptions, rank
from fp8convert.commands.recommend_results import BestMix, MixPart
from fp8convert.commands.recommend_trials import Said, Trial, Trials, is_usable
from fp8convert.compare.report_files import check_whole, write_whole
from fp8convert.engines.served import Deployment, precision_of
from fp8convert.errors import Fp8ConvertError
from fp8convert.evaluate.groups import Groups, groups_of, rules_keeping
from fp8convert.evaluate.knapsack import Offer, least_kl
from fp8convert.formats.compressed_tensors import COMPRESSED_TENSORS
from fp8convert.messages import Progress, format_size
from fp8convert.model.names import layer_of
from fp8convert.planning.planner import Conversion
from fp8convert.planning.record import with_patterns
from fp8convert.planning.request import BF16
from fp8convert.storage.documents import Document, render_document
from fp8convert.storage.sources import JoinedFiles

_WHY = "bf16 in the best mix for a size"  # in a rules file, and so in `plan`
# Float scales for each row lose less than powers of two, and take any shape on any number of GPUs.
_FP8 = {"scheme": "channel", "recipe": "float"}, {"scheme": "block"}
_IN_FP4, _IN_FP8, _IN_BF16 = range(3)
Levels = Mapping[str, int]  # one of those three, by `precision_group`


class MixRequest(NamedTuple):
    size: int
    file: PathLike
    activations: str | None  # of the NVFP4 groups
    download: bool
    ranking: RankingOptions


class Palette(NamedTuple):
    """What a rules file says, but for which group gets what."""

    fp4: Document
    fp8: Document
    engine: str | None


def check_file(file: PathLike, inputs: tuple[object, ...]) -> None:
    check_whole({"write-rules": file}, inputs, _is_earlier)


def _is_earlier(_: str, path: Path) -> bool:
    """Whether `recommend` wrote the file, and nobody has edited it."""
    with suppress(Fp8ConvertError):
        rules = (path.is_file() and read_rules(path)) or {}
        keep = rules.get("keep")
        for why in filter(lambda why: why.startswith(_WHY), keep if isinstance(keep, dict) else ()):
            unsigned = {_WHY if key == why else key: value for key, value in rules["keep"].items()}
            return _signed(rules | {"keep": unsigned}) == rules
    return False


def _signed(rules: Document) -> Document:
    digest = hashlib.sha256(render_document(rules)).hexdigest()[:8]
    keep = {f"{_WHY} ({digest})" if why == _WHY else why: v for why, v in rules["keep"].items()}
    return rules | {"keep": keep}


class Mixer:
    def __init__(self, trials: Trials, asked: MixRequest, gpus: int, on: Deployment | None) -> None:
        self._trials, self._asked, self._gpus, self._on = trials, asked, gpus, on
        # The file takes these three over, so that it alone gives the mix.
        self._given = dict(trials.given)
        rules, *patterns = (self._given.pop(key, ()) for key in ("rules", "keep", "quantize"))
        self._own = with_patterns(read_rules(rules or None) or {}, *patterns)

    def write(self, report: Progress) -> tuple[BestMix, Trial]:
        asked = self._asked
        self._check_source(report)
        palette = self._palette()  # all that can be refused is, before the slow part
        uniform = [self._uniform(palette, level) for level in (_IN_FP4, _IN_FP8)]
        groups = [groups_of(conversion) for conversion, _ in uniform]
        least = self._least_bytes(uniform[0][0], groups)
        if asked.activations:
            uniform[0] = self._uniform(palette, _IN_FP4, report)
        ranking = rank(
            [pair[0] for pair in uniform], uniform[0][1], asked.ranking, report, on=self._on
        )
        offers = _offers(groups, ranking.kl)
        room = asked.size - least
        while True:  # the headers' size depends on the choice
            levels = _choose(offers, max(room, 0))
            rules = self._rules(palette, groups[0] | groups[1], levels)
            if isinstance(trial := self._plan(rules), Fp8ConvertError):
                raise trial
            if (excess := trial.weight_bytes - asked.size) <= 0:
                break
            if room <= 0:
                raise _too_small(asked.size, trial.weight_bytes)
            room = sum(offers[key][level].size for key, level in levels.items()) - excess
        check_file(asked.file, ())  # again, as hours may have passed
        write_whole(asked.file, render_document(rules))
        trial = replace(trial, options=self._given | {"rules": asked.file})
        fit = trial.footprint.fit(self._on, self._gpus) if self._on else None
        convert, serve = self._trials.commands(trial, self._gpus, fit, "mix")
        assert convert
        return BestMix(
            rules_file=os.fspath(asked.file),
            size=asked.size,
            weight_bytes=trial.weight_bytes,
            precision=precision_of(trial.model),
            parts=tuple(_parts(palette, groups[0] | groups[1], levels)),
            kl=sum(offers[key][level].kl for key, level in levels.items()),
            kl_of_nvfp4=sum(own[min(own)].kl for own in offers.values()),
            text=asked.ranking.words.name,
            tokens=ranking.tokens,
            verdict=trial.loads(self._trials.engine, self._gpus, self._on).verdict,
            convert=convert,
            serve=serve,
        ), trial

    def _check_source(self, report: Progress) -> None:
        source, size = self._trials.as_it_is, self._asked.size
        if source.name == "fp32" and not self._given.get("round_to_bf16"):
            raise Fp8ConvertError(
                "The weights are fp32, so those that a mix keeps would take twice the size. Add "
                "--round-to-bf16, here and to `convert`."
            )
        if not source.model.quantized:
            return
        if size >= source.weight_bytes:
            raise Fp8ConvertError(
                f"The model is quantized already and has {format_size(source.weight_bytes)}, so a "
                "mix could only lose more. Give a smaller --size, or the model it was made from."
            )
        report.note("The source is quantized too, so the KL leaves out what that cost.")

    def _palette(self) -> Palette:
        """Find schemes that the engine loads side by side, by planning a mix of whole layers."""
        trials, static = self._trials, self._asked.activations
        fp4 = {"scheme": "nvfp4"} | ({"activations": static} if static else {})
        engines = [options.get("engine") for options in trials.for_engine([{}])]
        palettes = [Palette(fp4, fp8, engine) for fp8, engine in product(_FP8, engines)]
        groups = groups_of(self._uniform(palettes[0], _IN_FP4)[0])
        by_layer = {key: (layer_of(key) or 0) % 3 for key in groups}
        tried = {
            self._plan(self._rules(palette, groups, by_layer)): palette for palette in palettes
        }
        if isinstance(best := trials.best(tried, self._gpus, self._on), Fp8ConvertError):
            raise best
        if not is_usable(loads := best.loads(trials.engine, self._gpus, self._on)):
            raise Fp8ConvertError(
                f"{self._on or trials.engine.name} may not load a mix of this model: "
                f"{loads.reason}. Drop --size to see the other choices."
            )
        return tried[best]

    def _uniform(
        self, palette: Palette, level: int, report: Progress | None = None
    ) -> tuple[Conversion, JoinedFiles]:
        """Plan all groups in one scheme. With a `report`, static scales are calibrated."""
        options = self._given | (palette.fp8 if level == _IN_FP8 else palette.fp4)
        options["rules"] = self._own or None
        options |= {"engine": palette.engine} if palette.engine else {"format": COMPRESSED_TENSORS}
        return prepare(
            self._trials.src,
            cast(Options, options),
            download=self._asked.download,
            scales_on=self._asked.ranking.device if report else None,
            report=report,
        )

    def _least_bytes(self, in_fp4: Conversion, groups: list[Groups]) -> int:
        """Refuse a size that leaves nothing to choose."""
        size, least = self._asked.size, in_fp4.plan.weight_bytes
        most = least + sum(group.saved_bytes for group in groups[_IN_FP4].values())
        least -= sum(g.saved_bytes for key, g in groups[_IN_FP8].items() if key not in groups[0])
        if size < least:
            raise _too_small(size, least)
        if size >= most:
            raise Fp8ConvertError(
                f"The model has {format_size(most)} in bf16, so it fits in {format_size(size)} as "
                "it is. Give a smaller --size."
            )
        return least

    def _rules(self, palette: Palette, groups: Groups, levels: Levels) -> Document:
        fp4, fp8, kept = (
            [pattern for key in levels if levels[key] == level for pattern in groups[key].patterns]
            for level in (_IN_FP4, _IN_FP8, _IN_BF16)
        )
        said = [{"match": fp8} | palette.fp8, palette.fp4]
        if not (fp4 and fp8):
            said = [palette.fp4 if fp4 else palette.fp8]
        rules = (
            self._own | {"groups": said} | ({"engine": palette.engine} if palette.engine else {})
        )
        return _signed(rules_keeping(kept, rules, _WHY))

    def _plan(self, rules: Document) -> Trial | Fp8ConvertError:
        options: Said = self._given | {"rules": rules}
        try:
            return Trial.of(prepare(self._trials.src, cast(Options, options))[0], options)
        except Fp8ConvertError as error:
            return error


def _too_small(size: int, least: int) -> Fp8ConvertError:
    return Fp8ConvertError(
        f"--size is {size:,} bytes, and the weights take {least:,} ({format_size(least)}) with "
        "every group in NVFP4. Give at least that."
    )


def _offers(groups: list[Groups], kl: list[dict[str, float]]) -> dict[str, dict[int, Offer]]:
    """Return each group's levels. One that was not ranked counts as an average one."""
    density = [
        sum(of_level.values()) / sum(planned[key].weights for key in of_level)
        for planned, of_level in zip(groups, kl, strict=True)
    ]
    offers = {}
    for key in {**groups[_IN_FP4], **groups[_IN_FP8]}:
        own = {level: planned[key] for level, planned in enumerate(groups) if key in planned}
        most_saved = max(group.saved_bytes for group in own.values())
        offers[key] = {
            level: Offer(
                most_saved - group.saved_bytes, kl[level].get(key, density[level] * group.weights)
            )
            for level, group in own.items()
        } | {_IN_BF16: Offer(most_saved, 0)}
    return offers


def _choose(offers: Mapping[str, Mapping[int, Offer]], room: int) -> Levels:
    chosen = least_kl({key: list(own.values()) for key, own in offers.items()}, room)
    return {key: list(offers[key])[index] for key, index in chosen.items()}


def _parts(palette: Palette, groups: Groups, levels: Levels) -> Iterator[MixPart]:
    total = sum(group.weights for group in groups.values())
    for level, scheme in enumerate((palette.fp4["scheme"], palette.fp8["scheme"], BF16)):
        if weights := [groups[key].weights for key in levels if levels[key] == level]:
            yield MixPart(scheme=scheme, groups=len(weights), share=sum(weights) / total)
