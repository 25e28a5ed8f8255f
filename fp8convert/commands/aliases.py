"""Turn other tools' spellings of the options into ours, before anything else reads them."""

from collections.abc import Iterable, Mapping
from typing import Any

from fp8convert.errors import Fp8ConvertError
from fp8convert.quant.aliases import Alias, alias_of
from fp8convert.quant.recipes import DEFAULT_RECIPE, names_in_recipe
from fp8convert.quant.schemes import NVFP4, parse_scheme

_FORMATS = {"compressed_tensors": "compressed-tensors"}
_PRESET = "preset"
_OUR_RECIPES = {DEFAULT_RECIPE, "float", "float-bf16", "search", "search-nvfp4"}


def as_patterns(patterns: str | Iterable[str]) -> tuple[str, ...]:
    return (patterns,) if isinstance(patterns, str) else tuple(patterns)


def without_aliases(given: dict[str, Any], can_calibrate: bool) -> dict[str, Any]:
    """Return the options with `ignore` added to `keep`, and each alias replaced by its meaning."""
    options = dict(given)
    if ignored := options.pop("ignore", None):
        options["keep"] = as_patterns(options.get("keep") or ()) + as_patterns(ignored)
    if format := _FORMATS.get(str(options.get("format"))):
        options["format"] = format
    for key in "scheme", "experts":
        if not (alias := alias_of(name := options.get(key))):
            continue
        flag, options[key] = f"--{key} {name}", alias.scheme
        if alias.activations:  # one of llm-compressor's presets
            options[_PRESET] = name
        if key == "experts":
            _refuse_for_experts(flag, alias)
        elif alias.activations == "static" and not can_calibrate:
            raise Fp8ConvertError(
                f"The scheme {name} has static activations, which need a calibration. Give `like` "
                "a checkpoint that has them."
            )
        if alias.block:
            size = options.get("block", "auto")
            if size != "auto" and str(parse_scheme(size)) != alias.block:
                raise Fp8ConvertError(
                    f"{flag} has {alias.block} blocks. For another --block, give --{key} block."
                )
            options["block"] = alias.block
        if alias.activations and can_calibrate and key == "scheme":
            if options.get("activations") not in (None, alias.activations):
                raise Fp8ConvertError(
                    f"{flag} stands for {alias}. For other --activations, give --scheme "
                    f"{alias.scheme}."
                )
            options["activations"] = alias.activations
    return options


def is_for_peer(options: Mapping[str, Any]) -> bool:
    """Return whether the scheme or the recipe is another tool's, which names an output."""
    return _PRESET in options or bool(peers_recipes(options.get("recipe")))


def peers_recipes(recipe: str | None) -> list[str]:
    return [name for name in names_in_recipe(recipe or DEFAULT_RECIPE) if name not in _OUR_RECIPES]


def _refuse_for_experts(flag: str, alias: Alias) -> None:
    """--activations is for the whole model, and NVFP4 experts of their own always get FP4 ones."""
    if alias.activations == "static" or alias.scheme == NVFP4.name:
        raise Fp8ConvertError(
            f"{flag} would choose the activations of the experts alone, which cannot be done. "
            f"Give --experts {alias.scheme}."
        )
