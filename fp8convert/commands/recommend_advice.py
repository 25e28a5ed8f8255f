"""The choices for one kind of GPU, the one to take, and why."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from fp8convert.commands.recommend_results import GpuAdvice, ServingChoice
from fp8convert.commands.recommend_trials import Said, Trial, Trials, is_usable
from fp8convert.engines.cache_size import cache_size
from fp8convert.engines.fitting import ENOUGH_TOKENS, LEAST_TOKENS, Fit, usable_bytes
from fp8convert.engines.served import Deployment, ServedModel
from fp8convert.errors import Fp8ConvertError
from fp8convert.messages import format_size, listed, roughly
from fp8convert.model.names import experts_module

MOST_GPUS = 64
MIX = "mix"
_SAME = 0.99  # of a size: headers and input scales differ


class Kind(NamedTuple):
    """Conversions that lose about as much as each other. The first that loads is shown."""

    name: str
    variants: Sequence[Said]


_CHANNEL = {"scheme": "channel"}  # it splits over any number of GPUs
_FP8 = Kind("FP8", [{}, _CHANNEL])
_FP8_AGAIN = Kind("FP8", [{"scheme": "block"}, _CHANNEL])  # with no flag, a source keeps its scheme
_FP4_EXPERTS = Kind(
    "FP8+NVFP4 experts",
    [{"experts": "nvfp4"}, _CHANNEL | {"experts": "nvfp4"}, {"experts": "mxfp4"}],
)
_FP4 = Kind("NVFP4", [{"scheme": "nvfp4"}, {"scheme": "mxfp4"}])
_W4A4 = Kind("NVFP4 W4A4", [{"scheme": "nvfp4", "activations": "static"}])


class Weighed(NamedTuple):
    choice: ServingChoice
    trial: Trial | None = None
    fit: Fit | None = None
    fits: bool = False  # it may load, and leaves room for a short context


def counts_up_to(most: int) -> list[int]:
    return [1 << power for power in range(most.bit_length())]


class Adviser:
    def __init__(self, trials: Trials, on: Deployment, gpus: int) -> None:
        self._trials, self._on, self._gpus = trials, on, gpus
        self._where = f"{gpus} x {on.gpu.name}" if gpus > 1 else f"one {on.gpu.name}"

    def advise(self, mix: Trial | None = None) -> tuple[GpuAdvice, Trial | None]:
        """Return the advice, and the conversion that it recommends."""
        rows = list(self._rows())
        if mix:
            rows.append(self._weighed(MIX, lambda _: mix))
        best = (rows[-1] if rows[-1].fits else None) if mix else self._pick(rows)
        grounds = list(self._grounds(rows))
        advice = GpuAdvice(
            gpu=self._on.gpu.name,
            gpus=self._gpus,
            memory_bytes=self._on.gpu.memory,
            choices=tuple(row.choice for row in rows),
            recommended=best.choice if best else None,
            why=self._why(best, rows) if best else self._why_none(rows[-1:] if mix else rows),
            read=tuple(text for text, is_read in grounds if is_read),
            estimated=tuple(text for text, is_read in grounds if not is_read),
        )
        return advice, best.trial if best else None

    def _rows(self) -> Iterator[Weighed]:
        trials, source = self._trials, self._trials.source
        yield (first := self._weighed(None, lambda _: trials.as_it_is))
        limit = first.choice.weight_bytes
        has_experts = any(map(experts_module, source.tensors))
        # FP8 is shown for an FP8 source too if the engine does not take that as it is.
        is_ready = source.quantized and trials.is_servable and first.choice.verdict != "no"
        fp8 = _FP8_AGAIN if source.unmerged.quantized else _FP8
        is_blackwell = self._on.gpu.capability >= 100  # other GPUs run W4A4 as W4A16, if at all
        kinds = (
            (fp8, not is_ready),
            (_FP4_EXPERTS, has_experts),
            (_FP4, True),
            (_W4A4, is_blackwell),
        )
        for kind in (kind for kind, applies in kinds if applies):
            row = self._of_kind(kind)
            if kind is fp8 and row.trial:
                limit = row.choice.weight_bytes
            if kind is fp8 or row.choice.weight_bytes < _SAME * limit:  # else it gains nothing
                yield row

    def _of_kind(self, kind: Kind) -> Weighed:
        trials = self._trials

        def best(gpus: int) -> Trial | Fp8ConvertError:
            return trials.best(map(trials.plan, trials.for_engine(kind.variants)), gpus, self._on)

        if isinstance(found := best(self._gpus), Fp8ConvertError):
            if kind.name == _FP8.name:  # the cause is the source or the user's options
                raise found
            return Weighed(ServingChoice(name=kind.name, flags=(), verdict="no", reason=str(found)))
        return self._weighed(kind.name if kind is _W4A4 else None, best)

    def _weighed(self, name: str | None, at: Callable[[int], Trial | Fp8ConvertError]) -> Weighed:
        """`at` gives the conversion for a number of GPUs."""
        trial, on, gpus = at(self._gpus), self._on, self._gpus
        assert isinstance(trial, Trial)
        loads, fit = trial.loads(on.engine, gpus, on), trial.footprint.fit(on, gpus)
        served, name = ServedModel(trial.model, on), name or trial.name
        counts = [gpus, *counts_up_to(MOST_GPUS)]
        # Planning is the slow part, so only for counts at which the weights have room.
        roomy = (count for count in counts if trial.footprint.fit(on, count).room > 0)
        needed = next((count for count in roomy if self._fits(at(count), count)), None)
        runs, ending = loads.verdict != "no", "-".join(re.findall(r"\w+", name))
        convert, serve = self._trials.commands(trial, gpus, fit, ending)
        choice = ServingChoice(
            name=name,
            flags=self._trials.flags(trial),
            verdict=loads.verdict,
            evidence=loads.evidence,
            reason=loads.reason,
            precision=served.precision if runs else "",
            computes=served.computes if runs else "",
            kernels=tuple(dict.fromkeys(kernel.name for kernel in served.kernels if runs)),
            kernels_are_read=served.is_read,
            weight_bytes=trial.weight_bytes,
            cache_bytes=fit.room,
            tokens=fit.tokens,
            gpus_needed=needed,
            convert=convert,
            serve=serve if needed == gpus else None,
        )
        can_run = trial.options is not None or self._trials.is_servable
        return Weighed(choice, trial, fit, needed == gpus and can_run)

    def _fits(self, trial: Trial | Fp8ConvertError, gpus: int) -> bool:
        on = self._on
        if not (isinstance(trial, Trial) and is_usable(trial.loads(on.engine, gpus, on))):
            return False
        return trial.footprint.fit(on, gpus).holds(LEAST_TOKENS)

    def _pick(self, rows: Sequence[Weighed]) -> Weighed | None:
        """Take the least loss that leaves enough room, or else the most room."""
        # People come for a conversion, so bf16 is taken only where FP8 does not run.
        has_fp8 = any(
            row.fits and row.choice.verdict == rows[0].choice.verdict for row in rows[1:2]
        )
        skips_source = has_fp8 and not self._trials.source.unmerged.quantized
        able = [row for row in rows[1 if skips_source else 0 :] if row.fits]
        able = [row for row in able if row.choice.verdict == "yes"] or able
        if not able:
            return None
        roomy = (row for row in able if row.fit and row.fit.holds(ENOUGH_TOKENS))
        best = next(roomy, None) or max(able, key=lambda row: row.choice.cache_bytes)
        # FP4 activations lose more, but only with them does the GPU compute in FP4.
        w4a4 = next((row for row in able if row.choice.name == _W4A4.name), None)
        if w4a4 and w4a4.choice.verdict == w4a4.choice.computes == "yes":
            return w4a4 if best.choice.name == _FP4.name else best
        return best

    def _why(self, best: Weighed, rows: Sequence[Weighed]) -> str:
        choice, gpu = best.choice, self._on.gpu.name
        tokens = f" for about {roughly(choice.tokens)} tokens" if choice.tokens else ""
        here = f", here{tokens}" if tokens else ""
        if choice.name == MIX:
            merit = f"The mix leaves room{tokens} on {self._where}"
        elif choice.flags is None:
            merit = f"The model needs no conversion: it leaves room{tokens} on {self._where}"
        elif not (best.fit and best.fit.holds(ENOUGH_TOKENS)):
            merit = f"{choice.name} leaves the most room on {self._where}, if only{tokens}"
        elif choice.name == _W4A4.name:
            merit = f"Only FP4 leaves enough room{here}"
        else:
            merit = f"{choice.name} loses least of the conversions that leave enough room{here}"
        arithmetic = {
            "yes": f"and the {gpu} computes in it",
            "partly": f"and the {gpu} computes in a part of it",
            "no": f"though the {gpu} only stores it",
        }[choice.computes]
        text = f"{merit}, {arithmetic} ({choice.precision})."
        if choice.name == _W4A4.name:
            text += " W4A16 loses less, at the same size."
        first = rows[0]
        is_roomy = first.fits and first.fit and first.fit.holds(ENOUGH_TOKENS)
        if choice.computes == "no" and is_roomy and best is not first:
            text += " The source fits too."
        return (
            text if choice.verdict == "yes" else f"{text} It is untested in {self._on.engine.name}."
        )

    def _why_none(self, rows: Sequence[Weighed]) -> str:
        needs = {row.choice.name: row.choice.gpus_needed or 0 for row in rows}
        if not (needs := {name: count for name, count in needs.items() if count}):
            return (
                f"Nothing both loads in {self._on.engine.name} and fits on up to {MOST_GPUS} GPUs."
            )
        each = listed([f"{name} needs {count}" for name, count in needs.items()])
        return (
            f"Nothing runs on {self._where}: {each}. Ask again with --gpus {min(needs.values())}."
        )

    def _grounds(self, rows: Sequence[Weighed]) -> Iterator[tuple[str, bool]]:
        """Yield what the figures rest on, and whether it was read."""
        on, planned = self._on, [row.choice for row in rows if row.trial]
        yield "the sizes, from the headers", True
        yield f"the GPU's {format_size(on.gpu.memory)}", on.gpu.memory_is_read
        yield f"that {format_size(usable_bytes(on))} of each GPU are for weights and cache", False
        if cache := cache_size(self._trials.source, self._gpus):
            is_read = cache.is_checked and on.engine.name == "vllm"
            yield (
                f"a cache of {format_size(cache.token_bytes)} a token on each GPU, as in vLLM",
                is_read,
            )
        if any(choice.kernels and choice.kernels_are_read for choice in planned):
            yield f"the kernels, from {on.engine.name}'s source", True
        if guessed := [choice.name for choice in planned if not choice.kernels_are_read]:
            yield f"the arithmetic of {listed(guessed)}", False
