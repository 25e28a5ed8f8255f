"""The checks of calibrated weights: who may loosen the bound, and what still fails under it."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import fp8convert
from fp8convert import Fp8ConvertError, convert, diff, plan, verify
from fp8convert.compare.calibration_bound import NOT_CHECKED, beyond_calibration
from fp8convert.compare.reports import Outline
from fp8convert.quant.schemes import Block
from fp8convert.storage.documents import MANIFEST
from tests.checkpoints import DOWN, UP, edited, gaussian, read_json
from tests.compare.gptq import calibrated
from tests.models import add_tokenizer, tiny_model

NORM = "model.norm.weight"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calibrated") / "source"
    tiny_model("llama").save_pretrained(folder)
    add_tokenizer(folder)
    return folder


@pytest.fixture(scope="module", params=["block", "channel", "nvfp4"])
def made(request, source):
    scheme = request.param
    peer = calibrated(source, source.with_name(scheme), scheme)
    return SimpleNamespace(scheme=scheme, peer=peer, plain=source.with_name(f"{scheme}-plain"))


def with_manifest(made, into, applied):
    shutil.copytree(made.plain, into)
    shutil.copy(made.peer / "model.safetensors", into)
    manifest = read_json(into / MANIFEST)
    manifest["choices"] |= {"calibrate": True, "calibration": {"applied": applied}}
    (into / MANIFEST).write_text(json.dumps(manifest))
    return into


def with_actorder(made, into):
    def edit(tensors, config):
        config["quantization_config"]["config_groups"]["group_0"]["weights"]["actorder"] = "static"

    return edited(made.peer, into, edit)


def with_recipe(made, into, modifier="GPTQModifier"):
    shutil.copytree(made.peer, into)
    (into / "recipe.yaml").write_text(f"stage:\n  modifiers:\n    {modifier}:\n      ignore: []\n")
    return into


def errors(result):
    return [found for found in result.findings if found.severity == "error"]


def test_unmarked_it_fails_once_and_names_the_option(source, made):
    (error,) = errors(verify(made.peer, source=source))
    assert "14 of 14" in error.text
    assert "--calibrated" in error.fix
    result = diff(source, made.peer)
    assert not result.ok
    assert "--calibrated" in result.summary
    assert result.explanations[0].nearest is None
    assert "--calibrated" in diff(made.plain, made.peer, level="close").summary


@pytest.mark.parametrize("who", ["--calibrated", "its manifest", "its config", "its recipe.yaml"])
def test_it_passes_where_something_says_calibrated(source, made, dst, who):
    release = {
        "--calibrated": lambda: made.peer,
        "its manifest": lambda: with_manifest(made, dst, applied=True),
        "its config": lambda: with_actorder(made, dst),
        "its recipe.yaml": lambda: with_recipe(made, dst),
    }[who]()
    said = who == "--calibrated"
    checked = verify(release, source=source, calibrated=said)
    assert checked.ok
    assert NOT_CHECKED in checked.unchecked
    for sides in (source, release), (release, source):
        result = diff(*sides, calibrated=said)
        assert (result.ok, result.level, result.verdict) == (True, "calibrated", "calibrated")
        assert result.unchecked == (NOT_CHECKED,)
        (explanation,) = result.explanations
        assert explanation.text.startswith("No recipe gives the bytes of")
        assert who in explanation.text
        assert (explanation.nearest, explanation.command) == (None, None)


def test_a_level_or_a_recipe_that_was_asked_for_still_holds(source, made, dst):
    release = with_actorder(made, dst)
    passed = [diff(source, release, level=level).ok for level in ("bytes", "values", "close")]
    assert passed == [False, False, True]
    assert not diff(source, release, max_error="1%").ok
    assert not diff(source, release, strict=True).ok
    assert not diff(
        source, release, recipe=read_json(made.plain / MANIFEST)["choices"]["recipe"]
    ).ok


def test_nothing_else_loosens_the_bound(source, made, tmp_path):
    assert not verify(with_recipe(made, tmp_path / "rtn", "QuantizationModifier"), source=source).ok
    # Our manifest knows better than the user, and than a config that --like copied.
    unapplied = with_manifest(made, tmp_path / "unapplied", applied=False)
    shutil.copy(with_actorder(made, tmp_path / "marked") / "config.json", unapplied)
    found = errors(verify(unapplied, source=source, calibrated=True))
    assert [error.check for error in found] == ["source"] * 14
    assert not diff(source, unapplied, calibrated=True).ok


def test_a_requantization_stays_calibrated_except_against_its_own_source(source, made, tmp_path):
    release, once, twice = with_actorder(made, tmp_path / "peer"), tmp_path / "1", tmp_path / "2"
    convert(release, once, requantize=True, scheme=made.scheme)
    convert(once, twice, requantize=True, scheme=made.scheme)
    assert verify(twice, source=source).ok
    assert diff(source, once).level == "calibrated"
    assert not verify(once, source=made.plain).ok


def test_like_does_not_copy_the_mark(source, made, tmp_path, dst):
    convert(source, dst, like=with_actorder(made, tmp_path / "peer"))
    (group,) = read_json(dst / "config.json")["quantization_config"]["config_groups"].values()
    assert group["weights"]["actorder"] is None


def test_a_plain_model_loses_nothing_by_the_option(source, made, dst):
    unsigned = edited(made.plain, dst, lambda tensors, config: None)
    assert NOT_CHECKED not in verify(unsigned, source=source, calibrated=True).unchecked
    result = diff(source, unsigned, calibrated=True, strict=True)
    assert result.ok
    assert result.explanations[0].recipes


@pytest.mark.parametrize("with_source", [False, True])
def test_it_passes_beside_a_plain_model_or_another_calibrated_one(source, made, dst, with_source):
    other = calibrated(source, dst.with_name("other"), made.scheme, seed=1)
    release, base = with_manifest(made, dst, applied=True), source if with_source else None
    assert diff(made.plain, release, source=base).ok
    assert diff(release, other, source=base, calibrated=True).ok
    # The one side's manifest does not speak for the other.
    assert diff(release, other, source=base).ok is not with_source


def codes_of(tensors):
    return tensors.get(UP, tensors.get(f"{UP}_packed")).view(torch.uint8)


def one_scale(factor):
    def edit(tensors):
        scales = tensors[f"{UP}_scale"]
        values = scales.float()
        values.view(-1)[values.argmin()] *= factor
        tensors[f"{UP}_scale"] = values.to(scales.dtype)

    return edit


def all_scales(tensors):
    name = f"{DOWN}_global_scale"
    tensors[name if name in tensors else f"{DOWN}_scale"] *= 1.125


def swap(first, second):
    def edit(tensors):
        codes = codes_of(tensors)
        codes[first], codes[second] = codes[second].clone(), codes[first].clone()

    return edit


def nudge_a_norm(tensors):
    tensors[NORM].view(torch.int16)[3] += 1


DAMAGE = {
    "a doubled scale": one_scale(2),
    "a halved scale": one_scale(0.5),
    "a global scale": all_scales,
    "swapped rows": swap(5, 200),
    "swapped runs": swap((7, slice(0, 16)), (7, slice(32, 48))),
    "swapped blocks": swap((slice(0, 128), slice(0, 64)), (slice(128, 256), slice(0, 64))),
    "a kept tensor": nudge_a_norm,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_fails_under_the_looser_bound(source, made, dst, damage):
    broken = edited(made.peer, dst, lambda tensors, config: DAMAGE[damage](tensors))
    name = {"a global scale": DOWN, "a kept tensor": NORM}.get(damage, UP)
    assert [e.tensor for e in errors(verify(broken, source=source, calibrated=True))] == [name]
    for other in source, made.plain:
        result = diff(other, broken, calibrated=True)
        assert not result.ok
        assert Outline(result).lead.text.startswith(name)


@pytest.mark.parametrize("has_fp4", [False, True])
@pytest.mark.parametrize("factor", [0, -1])
def test_one_large_weight_that_is_lost_or_flipped_fails(has_fp4, factor):
    a = gaussian(64, 1536).float().numpy()
    a[7, 300] = 10 * a.std()
    b = a + 0.03 * gaussian(64, 1536, seed=1).float().numpy()
    assert not beyond_calibration(a, b, Block(1, 16), has_fp4)
    b[7, 300] *= factor
    assert beyond_calibration(a, b, Block(1, 16), has_fp4)


@pytest.mark.parametrize(("share", "scale"), [(1, 0), (0.3, 1)], ids=["unrelated", "tuned"])
def test_another_model_fails_and_is_not_called_calibrated(source, made, dst, share, scale):
    def edit(tensors, config):
        for name in [name for name in tensors if name.endswith("proj.weight")]:
            tensors[name] = scale * tensors[name] + share * gaussian(*tensors[name].shape, seed=9)

    other = edited(source, dst, edit)
    for said in False, True:
        found = errors(verify(made.peer, source=other, calibrated=said))
        assert [error.check for error in found] == ["source"] * 14


def test_a_few_wrong_codes_in_a_plain_model_are_not_called_calibration(source, made, dst):
    def edit(tensors, config):
        codes_of(tensors)[0, :4] ^= 1

    (error,) = errors(verify(edited(made.plain, dst, edit), source=source))
    assert error.tensor == UP


def test_the_structure_is_compared_as_strictly_as_at_bytes(made, dst):
    def edit(tensors, config):
        tensors[NORM] = tensors[NORM].float()

    assert not diff(made.plain, edited(made.peer, dst, edit), calibrated=True).ok


def test_like_base_takes_our_recipe_from_the_manifest_and_names_a_peer(source, made, tmp_path):
    ours = with_manifest(made, tmp_path / "ours", applied=True)
    convert(source, tmp_path / "again", like=ours, like_base=source)
    assert diff(tmp_path / "again", made.plain, level="bytes").ok
    with pytest.raises(Fp8ConvertError, match="it is calibrated, as its config says"):
        plan(source, like=with_actorder(made, tmp_path / "peer"), like_base=source)


def test_the_option_needs_a_source(made):
    with pytest.raises(Fp8ConvertError, match="--calibrated applies to --source"):
        verify(made.peer, calibrated=True)


def test_our_own_output_passes_every_check_also_from_a_quantized_source(tmp_path):
    bf16, fp8, ours, plain = (tmp_path / name for name in ("bf16", "fp8", "ours", "plain"))
    tiny_model("qwen3_moe").save_pretrained(bf16)
    add_tokenizer(bf16)
    (text := tmp_path / "text.txt").write_text(Path(__file__).read_text()[:2600])
    convert(bf16, fp8)
    convert(fp8, plain, requantize=True, scheme="nvfp4")
    convert(fp8, ours, requantize=True, scheme="nvfp4", calibrate=True, calibration_text=text)
    assert fp8convert.eval(ours, source=fp8, max_tokens=64, update_card=True).ok
    checked = verify(ours, source=fp8)
    assert checked.ok
    assert NOT_CHECKED in checked.unchecked
    for other in fp8, plain:
        result = diff(other, ours)
        assert (result.ok, result.verdict) == (True, "calibrated")
