"""`recommend`: which format suits a GPU, and the best mix of formats for a size."""

import os
from collections.abc import Iterable

from fp8convert.arguments import PathLike, flag_of, one_of, parse_size
from fp8convert.commands.options import as_patterns, read_rules
from fp8convert.commands.ranking import RankingOptions
from fp8convert.commands.recommend_advice import MOST_GPUS, Adviser, counts_up_to
from fp8convert.commands.recommend_mix import Mixer, MixRequest, check_file
from fp8convert.commands.recommend_results import RecommendResult
from fp8convert.commands.recommend_trials import Trials
from fp8convert.engines.engines import ENGINES, engine_named
from fp8convert.engines.gpus import COMMON, gpu_named, local_gpus
from fp8convert.engines.served import Deployment
from fp8convert.errors import Fp8ConvertError
from fp8convert.formats.config import DYNAMIC, STATIC
from fp8convert.messages import Progress, listed
from fp8convert.model.rules import OF_THE_OUTPUT

__all__ = ["RecommendResult", "recommend"]


def recommend(
    src: PathLike,
    *,
    gpu: str | None = None,
    gpus: int | None = None,
    engine: str | None = None,
    size: int | str | None = None,
    write_rules: PathLike | None = None,
    activations: str | None = None,
    text: PathLike | None = None,
    max_tokens: int | None = None,
    device: str | None = None,
    download: bool = False,
    keep: str | Iterable[str] = (),
    quantize: str | Iterable[str] = (),
    rules: PathLike | None = None,
    round_to_bf16: bool = False,
    lora: PathLike | None = None,
    config_from: PathLike | None = None,
    leave_out: str | Iterable[str] = (),
    progress: bool = False,
) -> RecommendResult:
    """Say which format of `src` fits a GPU and loses least. Without `size`, only headers are read.

    Args:
        gpu: A name such as `H100` or `RTX 4090`. By default this machine's, or the common ones.
        gpus: How many serve the model together. By default 1, or as many of this machine's as it
            needs.
        engine: By default vLLM, with an output that no other engine misreads if there is one.
        size: Give each group NVFP4, FP8 or bf16, for the least KL in this many bytes of weights.
        write_rules: The file for that choice, which `convert --rules` takes.
        activations: `static` gives the mix's NVFP4 groups 4-bit activations.

    `text`, `max_tokens` and `device` are those of `sensitivity`, and the rest `convert`'s.
    """
    report, reader = Progress(progress), engine_named(engine or "vllm")
    one_of("--activations", activations, [DYNAMIC, STATIC])
    if gpus is not None and not 1 <= gpus <= MOST_GPUS:
        raise Fp8ConvertError(f"--gpus is {gpus}. Give 1 to {MOST_GPUS}.")
    if chosen := [key for key in OF_THE_OUTPUT if key in (read_rules(rules) or {})]:
        raise Fp8ConvertError(
            f'The rules have "{chosen[0]}", which `recommend` chooses. Remove that key, or ask '
            "`fp8convert plan` about them."
        )
    found, here = (gpu_named(gpu), 1) if gpu is not None else local_gpus() or (None, 1)
    on = Deployment(reader, found) if found else None
    request = None
    if size is None:
        for_size = {"write_rules": write_rules, "activations": activations, "text": text}
        _refuse_unused(**for_size, max_tokens=max_tokens, device=device, download=download or None)
    elif not write_rules:
        raise Fp8ConvertError("--size needs --write-rules FILE, for the choice. Add it.")
    else:
        ranking = RankingOptions.parse(
            text, 4096 if max_tokens is None else max_tokens, device or "cpu"
        )
        static = activations if activations == STATIC else None
        request = MixRequest(parse_size(size), write_rules, static, download, ranking)
        check_file(write_rules, (src, text, rules, lora, config_from))
    patterns = {"keep": keep, "quantize": quantize, "leave_out": leave_out}
    options: dict[str, object] = {key: as_patterns(said) for key, said in patterns.items()}
    options |= {"rules": rules, "lora": lora, "config_from": config_from}
    options["round_to_bf16"] = round_to_bf16
    trials = Trials(src, {k: v for k, v in options.items() if v}, reader, engine is not None)
    trials.check_source()

    mix = mixed = None
    if request:
        mix, mixed = Mixer(trials, request, gpus or 1, on).write(report)
    advice, trial = [], mixed
    if on:
        for count in [gpus] if gpus else counts_up_to(here):
            one, picked = Adviser(trials, on, count).advise(mixed)
            advice, trial = [one], picked or mixed
            if picked:
                break
    elif not request:
        advisers = (Adviser(trials, Deployment(reader, each), gpus or 1) for each in COMMON)
        advice = [adviser.advise()[0] for adviser in advisers]
    others = tuple(f"{name} " for name in ENGINES if name != reader.name)  # `convert` names those
    warnings = (note for note in (trial.notes if trial else ()) if note.warning)
    report.add(note for note in warnings if not note.text.startswith(others))
    return RecommendResult(
        source=os.fspath(src),
        family=trials.source.rules.architecture.model_type,
        engine=reader.name,
        advice=tuple(advice),
        mix=mix,
        seconds=report.seconds,
        notes=report.texts(warnings=False),
        warnings=report.texts(warnings=True),
    )


def _refuse_unused(**options: object) -> None:
    if given := [flag_of(key) for key, said in options.items() if said is not None]:
        verb = "are" if given[1:] else "is"
        raise Fp8ConvertError(f"{listed(given)} {verb} for the best mix for a size. Add --size.")
