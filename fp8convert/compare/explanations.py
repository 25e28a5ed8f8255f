"""Say which recipes made a checkpoint, and which command would make it again."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from fp8convert.compare.calibration_marks import BY_MANIFEST, who_says_calibrated
from fp8convert.compare.pairs import pair_up, was_rounded
from fp8convert.compare.passes import Comparison
from fp8convert.compare.recipe_search import Fit, Search
from fp8convert.compare.results import Explanation, RecipeGroup
from fp8convert.errors import Fp8ConvertError
from fp8convert.formats.checkpoint import KV_TENSOR, Checkpoint
from fp8convert.formats.config import STATIC
from fp8convert.messages import Progress, counted, some
from fp8convert.model.names import experts_module, module_of
from fp8convert.planning.like import fault_of_reference
from fp8convert.planning.record import INPUT_SCALES
from fp8convert.planning.templates import RECIPES_KEY
from fp8convert.quant.recipes import ALL_RECIPES, Recipe, recipe_named
from fp8convert.quant.schemes import SCALE_DTYPES
from fp8convert.storage.sources import JoinedFiles
from fp8convert.stream.buffers import parse_limits


class Input(NamedTuple):
    """One of the checkpoints that `diff` was given."""

    key: str  # a, b or source
    label: str  # as the user gave it
    model: Checkpoint
    flags: list[str]  # with which `convert` reads it the same way

    @property
    def letter(self) -> str:
        return self.key.upper()


def identify(files: JoinedFiles, base: Checkpoint, reference: Checkpoint) -> tuple[str, str]:
    """Return the reference's recipe, and a phrase that says how it was found."""
    said, recorded = who_says_calibrated(reference), reference.listing.recorded or {}
    if said == BY_MANIFEST and "recipe" in recorded:
        return recorded["recipe"], "as its manifest records; no recipe gives its calibrated codes"
    pairing = pair_up(base, reference, source=base)
    search = Search(Comparison(pairing, files, parse_limits(None, None), Progress(False)))
    fits = search.sample([] if base.quantized else pairing.pairs)
    if names := _recipe_options(fits):
        also = f", as do {some(names[1:])}" if names[1:] else ""
        return names[0], f"which reproduces a sample of it from {base.name}{also}"
    if fits and all(fit.recipes for fit in fits):
        raise Fp8ConvertError(
            f"{reference.name} was made with several recipes: {_listed(fits)}. Drop --like-base "
            "if fp8convert made it, or give each group its recipe with --rules."
        )
    if said:
        raise Fp8ConvertError(
            f"No recipe gives {reference.name}: it is calibrated, as {said} says. Drop "
            "--like-base: --like alone follows its format, and --calibrate calibrates the output."
        )
    nearest = f" The nearest is {name}." if (name := _nearest(search, fits)) else ""
    raise Fp8ConvertError(
        f"No recipe gives {reference.name} from {base.name}.{nearest} Give "
        "--like-base the bf16 model that the reference was made from, or choose --recipe."
    )


def _recipe_options(fits: Sequence[Fit]) -> list[str]:
    """Return each --recipe that gives all the weights: one for FP8, and one for each FP4 scheme."""
    sharing = defaultdict[str, list[Fit]](list)
    for fit in sorted(fits, key=lambda fit: (fit.scheme.element.packed, not fit.scheme.is_block)):
        sharing[fit.scheme.name if fit.scheme.element.packed else "fp8"].append(fit)
    lists = []
    for first, *others in sharing.values():
        recipes = first.recipes
        for scheme, fitting, _ in others:
            names = {recipe.name for recipe in fitting}
            recipes = [r for r in recipes if recipe_named(r.name, scheme.name).name in names]
        lists.append(_names_of(recipes))
    return ["+".join(names) for names in product(*lists)] if lists else []


def _names_of(recipes: Sequence[Recipe]) -> list[str]:
    """Return the named recipes or, if there are none, one combination for each formula."""
    named = [recipe.name for recipe in recipes if recipe.name in ALL_RECIPES]
    return named or list({r.arithmetic.formula: r.name for r in reversed(recipes)}.values())[::-1]


def _nearest(search: Search, fits: Sequence[Fit]) -> str | None:
    """Name the recipes that gave some weights, and for any other scheme the least wrong one."""
    found = [(fit.scheme, fit.recipes[0]) for fit in fits if fit.recipes]
    explained = {scheme for scheme, _ in found}
    found += (item for item in search.nearest.items() if item[0] not in explained)
    found.sort(key=lambda item: item[0].element.packed)
    return "+".join(dict.fromkeys(recipe.name for _, recipe in found)) or None


def _listed(fits: Sequence[Fit]) -> str:
    return "; ".join(
        f"{recipes[0].name} for {counted(len(weights), 'weight')} in {scheme}, such as {weights[0]}"
        for scheme, recipes, weights in fits
    )


def explanation_of(
    search: Search,
    fits: Sequence[Fit],
    source: Input,
    side: Input,
    partial: bool,
    calibrated: str | None,
) -> Explanation:
    """`partial` says that some of the side's weights were not compared.

    `calibrated` is a clause that says so of the side, and then no recipe is called the nearest.
    """
    if calibrated and not search.pinned and not all(fit.recipes for fit in fits):
        text = f"No recipe gives the bytes of {side.letter}: {calibrated}."
        return Explanation(side=side.key, text=text)
    groups = tuple(map(_group_of, fits)) if fits[1:] else ()
    if not (fits and all(fit.recipes for fit in fits)):
        nearest = None if calibrated else _nearest(search, fits)
        text = _why_unexplained(search, fits, source, side, nearest)
        return Explanation(side=side.key, nearest=nearest, text=text, groups=groups)

    names, recorded = (
        _recipe_options(fits),
        (side.model.listing.recorded or {}).get(RECIPES_KEY, ()),
    )
    everything = f"every code and scale of {side.letter}{' that was compared' if partial else ''}"
    words = _command(source, side)
    if names:
        text, words = (
            f"Recipe {names[0]} reproduces {everything}.",
            words and [*words, "--recipe", names[0]],
        )
        if others := names[1:]:
            text += f" So {'do' if others[1:] else 'does'} {', '.join(others)}."
    else:
        text = f"A mix of recipes reproduces {everything}: {_listed(fits)}."
        names = ["+".join(dict.fromkeys(fit.recipes[0].name for fit in fits))]
        # No --recipe says this, but --like takes the recipes of our own output from its manifest.
        if not all(any(recipe.name in recorded for recipe in fit.recipes) for fit in fits):
            words = []
    if any(fit.recipes[0].name in search.possible[fit.scheme].keeping for fit in fits):
        text += f" It keeps those of {source.letter} wherever they fit."
    command = shlex.join(words) or None
    return Explanation(
        side=side.key, recipes=tuple(names), command=command, text=text, groups=groups
    )


def _group_of(fit: Fit) -> RecipeGroup:
    modules = dict.fromkeys(experts_module(name) or module_of(name) for name in fit.weights)
    return RecipeGroup(str(fit.scheme), tuple(_names_of(fit.recipes)), tuple(modules))


def _why_unexplained(
    search: Search, fits: Sequence[Fit], source: Input, side: Input, nearest: str | None
) -> str:
    if not fits:
        return f"No quantized weight of {side.letter} was compared, so no recipe was tried."
    if search.pinned:
        return f"Recipe {search.pinned} does not reproduce {side.letter}."
    if unwritten := [scheme for scheme in search.possible if scheme not in search.nearest]:
        kinds = sorted({f"{scheme.scale_dtype} scales of {scheme} blocks" for scheme in unwritten})
        return f"No recipe reproduces {side.letter}: none writes {' or '.join(kinds)}."
    text = f"No recipe reproduces {side.letter}. The nearest is {nearest}."
    tensors = (source.model.tensors.get(name) for name in side.model.schemes)
    if any(tensor and tensor.dtype == "F32" for tensor in tensors) and not was_rounded(side.model):
        text += " If it was made from a bf16 copy of this fp32 model, give that copy."
    return text


def _command(source: Input, side: Input) -> list[str]:
    """Return the command that makes the side again, but for its recipe; or nothing if none does."""
    words = ["fp8convert", "convert", source.label, "DST", *source.flags]
    for glob in source.model.listing.leave_out:
        words += "--leave-out", glob
    if was_rounded(side.model):
        words.append("--round-to-bf16")
    if source.model.unmerged.quantized:
        words.append("--requantize")
    model = side.model
    if not fault_of_reference(model):
        return [*words, "--like", side.label, *_static_flags(side, source.model)]
    # --like would refuse it. These flags reproduce the weights, unless they are a wider mix.
    if any(len(schemes) > 1 for schemes in model.linear_schemes):
        return []
    experts = ["--experts", model.experts_scheme.name] if model.experts_scheme else []
    dtype = SCALE_DTYPES[model.scheme.scale_dtype]
    return [*words, "--block", str(model.scheme), "--scale-dtype", str(dtype), *experts]


def _static_flags(side: Input, source: Checkpoint) -> list[str]:
    """Return the flags for the side's static activations and KV cache."""
    model, recorded, flags = side.model, side.model.listing.recorded or {}, []
    if INPUT_SCALES in recorded:
        flags += ["--activations", STATIC]
        if "calibration_text" in recorded:
            flags += ["--calibration-text", "FILE"]
    scales = {name for name in model.tensors if name.endswith("k_scale") and KV_TENSOR.search(name)}
    carried = source.unmerged.quantized and scales <= source.tensors.keys()
    if scales and (recorded.get("kv_cache") or not carried):
        flags += ["--kv-cache", "static", "--kv-scales", side.label]
    elif model.quant_config and model.quant_config.kv_cache == "dynamic":
        flags += ["--kv-cache", "dynamic"]
    return flags
