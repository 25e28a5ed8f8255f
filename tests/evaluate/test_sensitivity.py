import pytest
import torch

import fp8convert
from fp8convert import Fp8ConvertError, convert, sensitivity
from fp8convert.evaluate.groups import KeepCandidate, best_within
from tests.models import add_tokenizer, tiny_model

TEXT = "Sensitivity is measured on these few words, one token for each of their bytes. " * 3


def saved(model, folder):
    model.save_pretrained(folder / "src")
    add_tokenizer(folder / "src")
    (folder / "text.txt").write_text(TEXT)
    return folder / "src", folder / "text.txt"


@pytest.mark.parametrize("options", [{}, {"scheme": "channel", "recipe": "float"}])
def test_the_estimate_is_what_eval_measures_with_that_group_alone_quantized(tmp_path, options):
    model = tiny_model("qwen3")
    model.model.layers[1].mlp.down_proj.weight.data *= 8
    src, text = saved(model, tmp_path)
    groups = sensitivity(src, text=text, **options).groups
    assert len(groups) == 8
    assert groups[0].kl > 3 * min(group.kl for group in groups)
    # Random attention averages all tokens, so the errors of its inputs are not independent.
    for group in (one for one in groups if one.layer == 1 and "qkv" not in one.name):
        keep = [
            other.name.replace("qkv", "[qkv]").replace("gate_up", "{gate,up}")
            for other in groups
            if other is not group
        ]
        convert(src, tmp_path / "one", keep=keep, overwrite=True, **options)
        measured = fp8convert.eval(tmp_path / "one", source=src, text=text, activations=True)
        assert group.kl == pytest.approx(measured.kl, rel=0.3), group.name


def test_experts_are_one_group_and_what_no_gradient_reaches_is_named(tmp_path):
    src, text = saved(tiny_model("deepseek_v32"), tmp_path)
    result = sensitivity(src, text=text, max_tokens=32, budget="30%")
    names = {group.name.removeprefix("model.layers.1.") for group in result.groups}
    assert {"mlp.experts", "mlp.shared_experts.gate_up_proj"} <= names
    assert "indexer.wk" in result.notes[-1]
    assert 0.2 < result.kept_share <= 0.3
    converted = convert(src, tmp_path / "kept", keep=result.keep)
    assert converted.output_bytes == pytest.approx(result.output_bytes_with_kept, abs=2000)


def test_small_groups_do_not_shut_out_one_that_is_worth_more():
    groups = {
        name: KeepCandidate(name, (), size, 0, False)
        for name, size in [("a", 1), ("b", 10), ("c", 89)]
    }
    kl = {"a": 2.0, "b": 10.0, "c": 1.0}
    assert [best_within(groups, kl, share) for share in (0.05, 0.1, 0.2)] == [
        ["a"],
        ["b"],
        ["a", "b"],
    ]


def test_a_model_that_gives_nan_is_not_ranked(tmp_path):
    model = tiny_model("llama")
    model.model.norm.weight.data[0] = torch.nan
    src, text = saved(model, tmp_path)
    with pytest.raises(Fp8ConvertError, match="NaN"):
        sensitivity(src, text=text, max_tokens=16)
