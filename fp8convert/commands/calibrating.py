"""Run the source on a text, for static scales and for `--calibrate`, and add that to the inputs."""

from functools import partial

from fp8convert.evaluate import calibration
from fp8convert.evaluate.memory import torch_device
from fp8convert.evaluate.models import Model
from fp8convert.evaluate.texts import FOR_CALIBRATION, FOR_ROUNDING, Text, built_in
from fp8convert.messages import Note, Progress
from fp8convert.output.commit import RunOptions
from fp8convert.output.dry_run import check_folder
from fp8convert.output.rounded import rounded_files
from fp8convert.planning.input_scales import groups_to_calibrate
from fp8convert.planning.planner import Conversion, Inputs
from fp8convert.planning.settings import StaticScales
from fp8convert.quant.devices import Device
from fp8convert.rounding import calibrate, method, resources
from fp8convert.rounding.products import Products
from fp8convert.storage.sources import JoinedFiles


def with_scales(
    inputs: Inputs,
    conversion: Conversion,
    files: JoinedFiles,
    text: Text | None,
    device: Device,
    report: Progress,
) -> Inputs:
    found = calibration.calibrate(
        files,
        inputs.source,
        text or built_in(FOR_CALIBRATION),
        kv_cache=conversion.settings.calibrates_cache,
        inputs=groups_to_calibrate(conversion.decisions),
        device=calibration.device_for(device, report),
        report=report,
    )
    return _with_found(inputs, conversion, found)


def with_rounding(
    inputs: Inputs,
    conversion: Conversion,
    files: JoinedFiles,
    own_text: Text | None,
    how: RunOptions,
    report: Progress,
) -> Inputs:
    """One run gives the static scales too. The codes join `files`. A dry run only checks."""
    source, plan, text = inputs.source, conversion.plan, own_text or built_in(FOR_ROUNDING)
    is_auto = how.device.kind == "auto"  # no device promises these bytes, so take the fastest
    place = torch_device("auto" if is_auto else calibration.device_for(how.device, report))
    windows = calibrate.windows_of(text, bool(own_text), source)
    needs = Note(resources.check_memory(source, plan.files, windows.tokens, place))
    room = resources.disk_for_states(source, windows.tokens)
    if how.dry_run:  # the rounded weights wait on the disk too
        check_folder(plan, files, how, whole=False, meanwhile=plan.output_bytes + room)
        return inputs._replace(notes=[*inputs.notes, *windows.notes, needs])
    made_by = f"{method.NAME} {text.digest} {place.type}"
    with (
        rounded_files(plan, files, how, made_by, room) as rounded,
        resources.threads(how.limits.threads),
    ):
        report.add([*windows.notes, needs])
        files.prepare(source.listing.shards, progress=report.on_terminal)
        model = Model(files, source, place, cached=False)
        products = Products(files, plan.files, place)
        groups = groups_to_calibrate(conversion.decisions)
        peaks = calibration.Peaks(model, conversion.settings.calibrates_cache, groups)
        calibrate.round_weights(model, products, windows.seen, rounded, peaks, report)
        found = calibrate.checked(model, products, windows, text, rounded, report)
        files.check_unchanged(plan.source_files)
    inputs = _with_found(inputs, conversion, peaks.result(windows.tokens))
    if found.applied:
        finder = partial(rounded.find, prefix=files.join(rounded))
        return inputs._replace(calibration=found, rounded=finder)
    worse = next(part for part in found.held_back if not part.is_better)
    advice = " Try a longer or more varied text, or the built-in one." if own_text else ""
    warning = f"Calibration was not better, so this is the plain model: {worse.describe()}.{advice}"
    return inputs._replace(calibration=found, notes=[*inputs.notes, Note(warning, warning=True)])


def _with_found(inputs: Inputs, conversion: Conversion, found: calibration.Calibration) -> Inputs:
    settings = conversion.settings
    scales = StaticScales(
        kv=found.kv_scales if settings.calibrates_cache else inputs.scales.kv,
        inputs=found.input_scales if settings.static_inputs else None,
    )
    of_inputs = calibration.text_notes(found) if settings.static_inputs else []
    return inputs._replace(scales=scales, notes=[*inputs.notes, *found.notes, *of_inputs])
