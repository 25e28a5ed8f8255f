"""Follow the `quantization_config` of a served model, where its tensors are not at hand."""

import re
from collections.abc import Callable
from functools import cache

from fp8convert.engines.targets import HEAD
from fp8convert.formats import FORMATS
from fp8convert.formats.config import ROUTED_EXPERTS, STATIC, Group, QuantConfig
from fp8convert.formats.fp8 import FP8
from fp8convert.formats.vendors import GPT_OSS
from fp8convert.model.names import experts_module, fused_module, module_of, usual_name
from fp8convert.model.patterns import Patterns, Regexes
from fp8convert.planning.request import BF16, Choice
from fp8convert.planning.templates import ServedConfig, experts_in


def config_template(config: QuantConfig) -> ServedConfig | None:
    """Return what `convert` would have been told to write this config, if that can be said."""
    allows = _allowed_by(config)
    if config.format == GPT_OSS:
        return ServedConfig(experts=experts_in("mxfp4"), rest=Choice(scheme=BF16), allows=allows)
    dense = [group for group in config.groups if not _has_only_experts(group)]
    main = (dense or config.groups)[0]
    others = [group for group in config.groups if group not in dense[:1]]
    if not FORMATS[config.format].writable or _needs_checkpoint(config, dense):
        return None
    # Only this format has a word for scales that are powers of two, so only here does none mean no.
    is_float = config.format == FP8 and not (config.powers_of_two or main.scheme.fixed_scales)
    rest = Choice(scheme=main.scheme.name, block=main.scheme, recipe="float" if is_float else None)
    experts = None
    if others and others[-1].targets == (ROUTED_EXPERTS,):
        experts = _choice_for(others.pop(), config)
    elif main.scheme.has_global_scale and main.activations == STATIC:
        experts = experts_in(main.scheme.name)  # only they get input scales without a calibration
    return ServedConfig(
        groups=tuple(_choice_for(group, config) for group in others),
        experts=experts,
        rest=rest if dense else Choice(scheme=BF16),
        format=config.format,
        allows=allows,
    )


def _has_only_experts(group: Group) -> bool:
    is_named = bool(group.targets) and not group.every_linear
    return is_named and all(re.search(r"(?<!\w)experts\b", target) for target in group.targets)


def _needs_checkpoint(config: QuantConfig, dense: list[Group]) -> bool:
    """Whether it is a mix with a quantized head, or with static scales outside the experts."""
    has_head = any(HEAD in target for group in config.groups for target in group.targets)
    is_mix = len({(group.scheme, group.activations) for group in dense}) > 1
    return has_head or (is_mix and any(group.activations == STATIC for group in dense))


def _choice_for(group: Group, config: QuantConfig) -> Choice:
    def matches(name: str) -> bool:
        is_stack = not usual_name(name).endswith(".weight")
        module = f"{experts_module(name)}.0.down_proj" if is_stack else module_of(name)
        return config.group_of(module) is group and bool(experts_module(name) or not routed)

    routed = _has_only_experts(group)
    return Choice(
        matches=matches,
        routed=routed,
        scheme=group.scheme.name,
        block=group.scheme,
        unit_scales=routed and group.activations == STATIC,
    )


def _allowed_by(config: QuantConfig) -> Callable[[str], bool]:
    """Return a test of whether the config has a weight quantized."""
    is_skipped, is_target = _matcher(config.skipped or ()), _matcher(config.targets or ())

    def allows(name: str) -> bool:
        modules = [module_of(name), *filter(None, [fused_module(name)])]
        if (experts := experts_module(name)) and not name.endswith(".weight"):
            modules.append(f"{experts}.0.down_proj")  # lists name fused experts in either way
        targeted = config.targets is None or any(map(is_target, modules))
        return targeted and not any(map(is_skipped, modules))

    return allows


def _matcher(entries: tuple[str, ...]) -> Callable[[str], bool]:
    expressions = Regexes({entry: entry[3:] for entry in entries if entry.startswith("re:")})
    names = Patterns([entry for entry in entries if not entry.startswith("re:")])
    return cache(lambda module: expressions(module) or names(module))
