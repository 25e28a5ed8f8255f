import numpy as np
import pytest

import fp8convert
from fp8convert import Fp8ConvertError
from fp8convert.compare.candidates import all_recipes
from fp8convert.quant.backend import Kernel
from fp8convert.quant.devices import open_cpu
from fp8convert.quant.dtypes import Dtype, ScaleDtype
from fp8convert.quant.recipes import RECIPES, recipe_named
from fp8convert.quant.schemes import BLOCK_128, BLOCK_FP8, Block, choose_recipe, parse_scheme
from tests import golden
from tests.quant.cases import ARITHMETIC, REFERENCE, assert_same, every_finite_value, golden_probe


def results(name, weights):
    codes, scales = open_cpu().quantize(Kernel(Dtype.BF16, BLOCK_128, ARITHMETIC[name]), weights)
    return codes, ARITHMETIC[name].scale_dtype.widen(scales)


def test_the_probe_tells_any_two_formulas_apart():
    probe, digests = golden_probe(), {}
    for name, arithmetic in ARITHMETIC.items():
        digests.setdefault(arithmetic.formula, set()).add(
            tuple(map(golden.digest, results(name, probe)))
        )
    assert [len(found) for found in digests.values()] == [1] * len(digests)
    assert len(set.union(*digests.values())) == len(digests) >= 15


# Counted by evaluating each formula on its own in torch, against a/448 and Q(w/s).
@pytest.mark.parametrize(
    ("name", "codes", "scales"),
    [
        ("lmdeploy-cuda", 13728, 568),
        ("deepgemm-cuda", 13680, 568),
        ("transformer-engine", 4880, 320),
        ("fastdeploy", 4880, 0),
        ("llm-compressor-cuda", 215808, 880),
        ("float-bf16", 0, 880),
        ("qwen", 13728, 880),
    ],
)
def test_a_recipe_with_no_digests_is_as_far_from_the_plain_one_as_its_formula(name, codes, scales):
    pairs = zip(results(name, golden_probe()), results("float", golden_probe()), strict=True)
    assert [np.count_nonzero(ours != plain) for ours, plain in pairs] == [codes, scales]


def test_exactly_the_recipes_with_digests_are_called_checked():
    checked = {one.name for one in fp8convert.recipes().recipes if one.evidence == "checked"}
    assert checked == {peer["recipe"] for peer in (golden.PEERS | golden.FP4_PEERS).values()}


@pytest.mark.parametrize(
    ("name", "scale", "code"), [("ue8m0", 2**-8, 0x78), ("float", 1 / 448, 0x7E)]
)
def test_a_block_of_ones_has_the_known_scale_and_code(name, scale, code):
    codes, scales = results(name, np.full((2, 2), 0x3F80, np.uint16))
    assert (scales[0, 0], codes[0, 0]) == (np.float32(scale), code)


def test_every_combination_of_parts_is_valid_and_has_a_name_that_gives_it_back():
    weights = np.concatenate([every_finite_value(Dtype.BF16)[:512], np.zeros((1, 128), np.uint16)])
    recipes = list(all_recipes(ScaleDtype.FP32, parse_scheme((1, 16))))
    assert len(recipes) > 300
    for recipe in recipes:
        assert (
            choose_recipe(recipe.name, BLOCK_FP8, ScaleDtype.FP32)[0].arithmetic
            == recipe.arithmetic
        )
        kernel = Kernel(Dtype.BF16, Block(1, 16), recipe.arithmetic)
        codes, scales = wanted = REFERENCE.quantize(kernel, weights)
        assert_same(open_cpu().quantize(kernel, weights), wanted)
        assert (codes & 0x7F != 0x7F).all(), recipe.name
        assert ((scales > 0) & (scales < 0x7F800000)).all(), recipe.name


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("dtype", list(ScaleDtype)[:3])
def test_a_scale_dtype_is_refused_exactly_if_it_would_change_a_value(name, dtype):
    values = results(name, every_finite_value(Dtype.BF16)[:512].reshape(128, -1))[1]
    values = np.concatenate([values[0], results(name, golden.edge())[1][0]])
    kept = np.array_equal(dtype.widen(values.view(np.uint32) >> dtype.shift), values)
    if kept:
        assert choose_recipe(name, BLOCK_FP8, dtype)[0].arithmetic.scale_dtype is dtype
    else:
        with pytest.raises(Fp8ConvertError, match="would change their values"):
            choose_recipe(name, BLOCK_FP8, dtype)


def test_a_tools_name_selects_its_own_arithmetic_for_mxfp8():
    assert recipe_named("llm-compressor", "mx").name == "llm-compressor-mx"
    assert choose_recipe("torchao-mx", None, None)[1].name == "mx"


@pytest.mark.parametrize(
    "name",
    [
        "scale=quotient,code=reciprocal,zero=1",
        "scale=mx_floor,round=first",
        "scale=x",
        "floor=1",
        "scale=product,floor=nan",
    ],
)
def test_an_unsound_combination_is_refused(name):
    with pytest.raises(Fp8ConvertError, match="not a valid recipe"):
        recipe_named(name)
