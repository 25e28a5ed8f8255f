"""`convert --calibrate` on real models: its cost, and its KL as a ratio to plain rounding's on
texts that neither calibration nor tuning saw. llm-compressor gets the same calibration text.
"""

import argparse
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics

import torch

import fp8convert
from benchmarks.inputs import real_model
from benchmarks.measure import FP8CONVERT, Command, Settings, usage
from fp8convert.evaluate.activations import Activations
from fp8convert.evaluate.deferred import multiply
from fp8convert.evaluate.models import Model
from fp8convert.evaluate.scoring import mean_of, token_terms
from fp8convert.evaluate.texts import FOR_EVAL, FOR_ROUNDING, Text
from fp8convert.evaluate.windows import tokenize
from fp8convert.formats.checkpoint import read_checkpoints
from fp8convert.messages import Progress
from fp8convert.storage.sources import JoinedFiles, locate
from tests.serving.engine import started, why_not
from tests.serving.test_static import in_vllm

TEXTS = Path(fp8convert.__file__).parent / "evaluate"
SCHEMES = {"fp8": "block", "nvfp4": "nvfp4"}
MODELS = {  # its name, the tokens of each text, and the schemes
    "135m": ("SmolLM2-135M", 3072, ("fp8", "nvfp4")),
    "1.7b": ("SmolLM2-1.7B", 1024, ("fp8", "nvfp4")),
    "granite": ("Granite 3.1 1B-A400M", 3072, ("fp8",)),
}
Terms = dict[str, torch.Tensor]  # each token's KL, by text


def run(settings: Settings) -> None:
    texts = texts_of(settings)
    rows = [row for key in MODELS for row in kl_rows(settings, key, texts)]
    settings.table("calibration", ["model", "KL of", "plain KL", *texts, "all"], rows)
    settings.table("calibration cost", ["model", "by", "CPU s", "peak MiB"], cost_rows(settings))
    if reason := why_not("vllm"):
        settings.skipped.append(f"vLLM's logits: {reason}")
    else:
        columns = ["in vLLM", "plain KL", "calibrated KL", "ratio"]
        settings.table("calibration in vllm", columns, vllm_rows(settings))


def texts_of(settings: Settings) -> dict[str, Path]:
    code, manual = settings.scratch / "code.txt", settings.scratch / "manual.txt"
    code.write_text(Path(argparse.__file__).read_text()[20_000:])
    manual.write_text(topics["compound"])
    own = {"`eval`'s": TEXTS / FOR_EVAL, "code": code, "a manual": manual}
    return own | {path.stem: path for path in settings.texts}


def made(folder: Path, command: Command) -> Path:
    """Run a conversion, and keep what it cost beside it."""
    if not (cost := Path(f"{folder}.json")).exists():
        cost.write_text(json.dumps(usage(command)))
    return folder


def conversions(settings: Settings, key: str, scheme: str) -> dict[str, Path]:
    source = real_model(key)
    plain, ours, peer = (
        settings.scratch / f"{by}-{key}-{scheme}" for by in ("plain", "ours", "peer")
    )
    convert = [*FP8CONVERT, "convert", "--scheme", SCHEMES[scheme], source]
    folders = {
        "plain": made(plain, [*convert, plain]),
        "ours": made(ours, [*convert, ours, "--calibrate"]),
    }
    if settings.peer_python and key == "135m":
        script, text = Path(__file__).with_name("peer_gptq.py"), TEXTS / FOR_ROUNDING
        folders["peer"] = made(peer, [settings.peer_python, script, source, peer, text, scheme])
    return folders


def kl_rows(settings: Settings, key: str, texts: dict[str, Path]) -> Iterator[list[str]]:
    name, tokens, schemes = MODELS[key]
    sides = {
        (scheme, by, False): folder
        for scheme in schemes
        for by, folder in conversions(settings, key, scheme).items()
    }
    if key == "135m":
        sides |= {("fp8", by, True): sides["fp8", by, False] for by in ("plain", "ours")}
    found = measured(real_model(key), [(f, a) for (*_, a), f in sides.items()], texts, tokens)
    terms = dict(zip(sides, found, strict=True))
    for (scheme, by, activations), above in terms.items():
        label = scheme.upper() + (", with FP8 activations" if activations else "")
        if by == "ours":
            plain = terms[scheme, "plain", activations]
            yield [name, label, f"{joined(plain).mean():.4f}", *ratios(above, plain)]
        elif by == "peer":
            ours = terms[scheme, "ours", False]
            yield [name, f"{label}, ours over llm-compressor's", "", *ratios(ours, above)]


def measured(
    source: Path, sides: Sequence[tuple[Path, bool]], texts: dict[str, Path], tokens: int
) -> list[Terms]:
    """As `eval` does, but with one run of the source. Each side says if it has FP8 activations."""
    files, cpu, models = JoinedFiles(), torch.device("cpu"), []
    listing = files.add(locate(source))
    for folder, activations in sides:
        base, model = read_checkpoints([listing, files.add(locate(folder))], None)
        product = Activations(model, {}).product if activations else multiply
        models.append((Model(files, model, cpu, base), product))
    reference, found = Model(files, base, cpu), {}
    for name, path in texts.items():
        windows = tokenize(Text(path), base.files, tokens).windows()
        found[name] = token_terms(reference, models, windows, tokens, Progress(False))
    return [{name: found[name][side][:, 0] for name in texts} for side in range(len(sides))]


def joined(terms: Terms) -> torch.Tensor:
    return torch.cat(list(terms.values()))


def ratios(above: Terms, below: Terms) -> Iterator[str]:
    """Both saw the same tokens, so a ratio's standard error is that of `a - ratio * b`, over b."""
    for a, b in *zip(above.values(), below.values(), strict=True), (joined(above), joined(below)):
        ratio = a.mean() / b.mean()
        yield f"{ratio:.2f} ± {mean_of(a - ratio * b)[1] / b.mean():.2f}"


def vllm_rows(settings: Settings) -> Iterator[list[str]]:
    source, logits = real_model(), settings.scratch / "logits.pt"
    windows = tokenize(Text(TEXTS / FOR_EVAL), locate(source), 1024).windows()
    with started("vllm", settings.scratch) as ask:
        for scheme in SCHEMES:
            folders = conversions(settings, "135m", scheme)
            plain, ours = (
                in_vllm(ask, folders[by], source, windows, logits)[0] for by in ("plain", "ours")
            )
            yield [scheme.upper(), f"{plain:.4f}", f"{ours:.4f}", f"{ours / plain:.2f}"]


def cost_rows(settings: Settings) -> Iterator[list[str]]:
    for key, (name, _, schemes) in MODELS.items():
        for scheme in schemes:
            for by, folder in list(conversions(settings, key, scheme).items())[1:]:
                seconds, peak = json.loads(Path(f"{folder}.json").read_text())
                tool = "fp8convert" if by == "ours" else "llm-compressor"
                yield [f"{name}, {scheme.upper()}", tool, f"{seconds:,.0f}", f"{peak:,.0f}"]
