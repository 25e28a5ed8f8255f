"""Whether a checkpoint's config says what its tensors are."""

from collections.abc import Iterator
from functools import cache
from itertools import islice

from fp8convert.formats import FORMATS
from fp8convert.formats.checkpoint import Checkpoint
from fp8convert.formats.config import EXPERT_DTYPE, STATIC, Format, QuantConfig
from fp8convert.formats.modelopt import MODELOPT, SECOND_FILE
from fp8convert.model.names import is_table, module_of
from fp8convert.storage.documents import Document


def config_faults(model: Checkpoint) -> Iterator[str]:
    """Yield the config values that stop these quantized weights from loading."""
    if not model.quantized:
        return
    if model.quant_config and model.quantization:
        format = FORMATS[model.quant_config.format]
        yield from format.faults(model.quantization)
        yield from islice(_misdescribed(model, model.quant_config, format), 1)
        if format.name == MODELOPT and SECOND_FILE in model.files.sizes:
            yield from _against_second_file(model, model.quant_config, format)
    for key, value in keys_beside(model).items():
        if (found := model.config.get(key, "fp4" if value == "fp4" else None)) != value:
            yield f"{key} {found or 'unset'}, where these weights need {value}"


def keys_beside(model: Checkpoint) -> Document:
    """Return the keys that the family's loaders need outside `quantization_config`."""
    keys = model.rules.config
    is_fp4 = EXPERT_DTYPE in keys and any(s.element.packed for s in model.linear_schemes[1])
    return keys | ({EXPERT_DTYPE: "fp4"} if is_fp4 else {})


def _misdescribed(model: Checkpoint, config: QuantConfig, format: Format) -> Iterator[str]:
    if not (config.mixed or model.has_fp4 or config.scheme.element.packed):
        return
    encoding_of = cache(lambda scheme: format.encoding(scheme.plain))
    for name, (_, scales, scheme, _, number, stored) in model.parameters.items():
        if not (scheme and scales) or is_table(name) or name in model.faults:
            continue
        if (declared := config.group_of(module_of(name)).scheme).name != scheme.name:
            yield f"the {declared.name} scheme for {name}, which is {scheme.name}"
        elif stored and format.fixed_names:
            found = stored.name, scales.name, number.name if number else ""
            if found != (usual := encoding_of(scheme).names(name)):
                has, wanted = next((a, b) for a, b in zip(found, usual, strict=True) if a != b)
                yield f"the {format.name} format, in which {has} would be {wanted}"


def _against_second_file(model: Checkpoint, config: QuantConfig, format: Format) -> Iterator[str]:
    second = format.read(document := model.files.document(SECOND_FILE))
    yield from (f"{text}, in {SECOND_FILE}" for text in format.faults(document))
    schemes = [{group.scheme for group in said.groups} for said in (config, second) if said]
    if not second or schemes[0] != schemes[1]:
        yield f"another quant_algo than {SECOND_FILE}"
    elif STATIC in second.activations and STATIC not in config.activations:
        yield f"no static activations, though {SECOND_FILE} has them"
    elif model.listing.has_own_config and config.skipped != second.skipped:
        yield f"another skip list than {SECOND_FILE}"
