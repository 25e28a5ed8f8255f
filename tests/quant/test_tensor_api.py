"""The same cases on the CPU, through the CUDA launcher and source on CPU threads, and on a GPU."""

import pytest
import torch

import fp8convert
from fp8convert import Fp8ConvertError, dequantize_tensor, per_token_quant, quantize
from fp8convert.quant import launch, reference
from fp8convert.quant.recipes import RECIPES
from fp8convert.quant.schemes import parse_scheme
from tests import golden
from tests.checkpoints import gaussian, raw
from tests.quant.cases import golden_probe

GPU = pytest.param("cuda", marks=pytest.mark.gpu)
on_real_devices = pytest.mark.parametrize("device", ["cpu", GPU])


@pytest.fixture(params=["cpu", "cuda-on-cpu", GPU])
def device(request, monkeypatch):
    if request.param == "cuda-on-cpu":
        from fp8convert.quant.cuda import Gpu
        from tests.quant.emulator import emulate

        request.node.driver = driver = emulate(monkeypatch)
        driver.streams.add(7)
        gpu = Gpu()
        monkeypatch.setattr(launch, "gpu_and_stream", lambda _: (gpu, 7))
        monkeypatch.setattr(launch, "on_cpu", launch.on_gpu)
    return "cuda" if request.param == "cuda" else "cpu"


def assert_reference(pair, weight, recipe="ue8m0", block="128"):
    codes, scales = (tensor.cpu() for tensor in pair)
    size = parse_scheme(block).block
    assert (codes.dtype, codes.shape, codes.is_contiguous()) == (
        torch.float8_e4m3fn,
        weight.shape,
        True,
    )
    assert scales.shape == (*weight.shape[:-2], *size.grid(*weight.shape[-2:]))
    stacks = (t.reshape(-1, *t.shape[-2:]) for t in (weight.cpu(), codes, scales))
    for matrix, its_codes, its_scales in zip(*stacks, strict=True):
        right = reference.quantize(matrix, size, RECIPES[recipe].arithmetic)
        assert (raw(its_codes) == raw(right[0])).all()
        assert torch.equal(its_scales.float(), right[1])


@pytest.mark.parametrize(
    ("recipe", "block", "dtype"),
    [
        ("ue8m0", "128", torch.bfloat16),
        ("qwen", "tensor", torch.float16),
        ("float", "channel", torch.float32),
        ("torchao-mx", "mx", torch.bfloat16),
    ],
)
def test_leading_dimensions_and_views_give_the_references_bytes_both_ways(
    device, recipe, block, dtype
):
    base = gaussian(2, 2, 130, 136, dtype=dtype).to(device) * torch.tensor(
        [1, 9], device=device
    ).view(2, 1, 1, 1)
    for weight in (
        base[0, 0],
        base[..., :9, :],
        base[1, :, :128].mT[:, 8:],
        base[0, 0, 1::8, 3:],
        base.view(-1)[1:769].view(6, 128),
    ):
        codes, scales = pair = quantize(weight, recipe, block)
        assert_reference(pair, weight, recipe, block)
        values = (
            dequantize_tensor(codes, scales, block, dtype).cpu().view(-1, *weight.shape[-2:])[-1]
        )
        last = (t.cpu().view(-1, *t.shape[-2:])[-1] for t in pair)
        assert torch.equal(values, reference.dequantize(*last, parse_scheme(block).block, dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_the_largest_weights_come_back_as_they_were_and_a_broken_scale_shows(device, dtype):
    top = torch.finfo(dtype).max
    weight = torch.tensor([[top, -top] * 8], dtype=dtype, device=device)
    codes, scales = quantize(weight)
    assert torch.equal(dequantize_tensor(codes, scales, dtype=dtype), weight)
    for broken in torch.inf, torch.nan, 1e38:
        assert not dequantize_tensor(codes, scales.fill_(broken), dtype=dtype).isfinite().any()


@pytest.mark.parametrize("shape", [(0, 256), (256, 0), (0, 128, 128), (3, 0, 5)])
@pytest.mark.parametrize("block", ["128", "tensor", "channel"])
def test_an_empty_input_gives_empty_codes(device, shape, block):
    codes, scales = quantize(torch.empty(shape, device=device), block=block)
    assert dequantize_tensor(codes, scales, block).shape == shape
    assert (scales > 0).all()
    assert per_token_quant(torch.empty(shape, device=device))[1].shape == (
        *shape[:-1],
        -(-shape[-1] // 128),
    )


@pytest.mark.parametrize("block", ["tensor", "channel"])
def test_an_empty_inputs_scales_are_made_on_its_own_device(device, block):
    weight = torch.empty(5, 0, device=device)
    with torch.device("meta"):  # a tensor that is made on the default device cannot be copied
        assert (quantize(weight, block=block)[1] == 1).all()


@pytest.mark.parametrize(
    ("block", "dtype"), [("128", torch.bfloat16), ("tensor", torch.float32), ("mx", torch.uint8)]
)
def test_out_is_filled_in_place_at_any_offset_and_nothing_beside_it(device, block, dtype):
    weights = list(gaussian(2, 130, 160).to(device))
    right = quantize(weights, block=block, scale_dtype="e8m0" if block == "mx" else dtype)
    arena = torch.zeros(2, 130 * 160 + 2, dtype=torch.uint8, device=device)
    out = [
        (row[1:-1].view(torch.float8_e4m3fn).view(130, 160), torch.empty_like(scales, dtype=dtype))
        for row, (_, scales) in zip(arena, right, strict=True)
    ]
    for given, ours, theirs in zip(
        out, quantize(weights, block=block, out=out), right, strict=True
    ):
        assert all(a is b for a, b in zip(given, ours, strict=True))
        assert all((raw(a.cpu()) == raw(b.cpu())).all() for a, b in zip(ours, theirs, strict=True))
    assert not arena[:, [0, -1]].any()


def test_out_is_filled_in_a_compiled_graph():
    out = quantize(gaussian(130, 160, seed=1))
    step = torch.compile(lambda w, out: quantize(w, out=out), backend="aot_eager", fullgraph=True)
    step(weight := gaussian(130, 160) * 8, out)
    assert_reference(out, weight)


def test_an_out_that_does_not_fit_is_refused():
    codes, scales = quantize(weight := gaussian(256, 256))
    inside = weight.view(torch.float8_e4m3fn).view(-1)[: 256 * 256].view(256, 256)
    for out, message in [
        ((codes[:128], scales), r"Give torch.float8_e4m3fn \[256, 256\]"),
        ((codes, scales.half()), r"Give torch.float32 \[2, 2\]"),
        ((codes.mT, scales), "not contiguous"),
        ((inside, scales), "share memory"),
        ((codes, None), "is of type NoneType"),
        (codes, "not a pair"),
    ]:
        with pytest.raises(Fp8ConvertError, match=message):
            quantize(weight, out=out)
    with pytest.raises(Fp8ConvertError, match="Give each a pair"):
        quantize([weight] * 2, out=[(codes, scales)])


def test_an_array_is_refused_by_every_function():
    array, scales = gaussian(32, 32).float().numpy(), torch.ones(1, 1)
    for call in (
        lambda: quantize(array),
        lambda: quantize([array]),
        lambda: per_token_quant(array),
        lambda: dequantize_tensor(array, scales),
        lambda: fp8convert.quantize_fp4(array),
        lambda: fp8convert.dequantize_fp4(array, scales),
    ):
        with pytest.raises(Fp8ConvertError, match="is of type ndarray"):
            call()


def test_a_layers_experts_take_one_launch_for_each_shape(device, request):
    weights = [gaussian(*((3, 130) if i % 5 else (5, 16)), seed=i).to(device) for i in range(320)]
    for pair, weight in zip(quantize(weights), weights, strict=True):
        assert_reference(pair, weight)
    if hasattr(request.node, "driver"):
        assert request.node.driver.launches.total() == 2
    assert quantize([]) == []


def test_a_stack_too_long_for_one_launch_takes_several(device):
    weight = (gaussian(400, 1, 16) * torch.arange(1, 401).view(-1, 1, 1)).to(device)
    for block in "128", "tensor":
        assert_reference(quantize(weight, block=block), weight, block=block)


def test_large_tensors_are_shared_among_threads():
    weight = gaussian(2, 4100, 1100)
    for block in "128", "tensor", "channel":
        assert_reference(pair := quantize(weight, block=block), weight, block=block)
        assert (
            dequantize_tensor(*pair, block) - weight
        ).float().norm() < 0.03 * weight.float().norm()


@pytest.mark.parametrize("block_size", [32, 128])
def test_activations_have_an_fp32_scale_for_each_group(device, block_size):
    inputs = gaussian(2, 5, 200).to(device)
    assert_reference(
        pair := per_token_quant(inputs, block_size, recipe="fastdeploy-token"),
        inputs,
        "fastdeploy-token",
        f"1x{block_size}",
    )
    assert pair[1].dtype == torch.float32
    codes, scales = per_token_quant(inputs[1, 4], block_size, recipe="fastdeploy-token")
    assert torch.equal(
        dequantize_tensor(codes, scales, (1, block_size)),
        dequantize_tensor(*pair, (1, block_size))[1, 4],
    )


@on_real_devices
@pytest.mark.parametrize("peer", ["deepgemm-token", "deepgemm-token-ue8m0"])
def test_activations_are_deepgemms_bytes(device, peer):
    inputs = torch.from_numpy(golden_probe()).view(torch.bfloat16).to(device)
    pair = per_token_quant(inputs, 128, recipe=golden.PEERS[peer]["recipe"])
    assert [golden.digest(raw(tensor.cpu())) for tensor in pair] == golden.PEERS[peer]["probe"]


def blocked_product(activations, weights):
    """As an engine does it: each 128 columns of codes are multiplied, and only then scaled."""
    (x, x_scales), (w, w_scales) = activations, weights
    parts = torch.einsum(
        "...tbk,...nbk->...tnb",
        x.float().unflatten(-1, (-1, 128)),
        w.float().unflatten(-1, (-1, 128)),
    )
    return (parts * x_scales.unsqueeze(-2) * w_scales.repeat_interleave(128, -2).unsqueeze(-3)).sum(
        -1
    )


def uneven(*shape):
    """Blocks and rows of very different sizes, so that a misplaced scale ruins the product."""
    rows, cols = (torch.arange(n) for n in shape[-2:])
    return (gaussian(*shape) * 2.0 ** ((rows[:, None] // 128 * 3 + cols // 128) % 5)).bfloat16()


@on_real_devices
@pytest.mark.parametrize("experts", [(), (4,)], ids=["dense", "grouped"])
def test_a_blocked_product_is_as_close_to_bf16s_as_fp8_allows(device, experts):
    inputs, weight = (
        uneven(*experts, 256, 1024).to(device),
        uneven(*experts, 384, 1024).flip(-1).to(device),
    )
    pairs = quantize(list(weight)) if experts else [quantize(weight)]
    weights = [
        torch.stack([t.float() for t in side]).view(*experts, *side[0].shape)
        for side in zip(*pairs, strict=True)
    ]
    exact = inputs.float() @ weight.float().mT
    # Each factor is 2.65% off, and independently.
    assert (
        0.035
        < (blocked_product(per_token_quant(inputs, 128), weights) - exact).norm() / exact.norm()
        < 0.04
    )


@pytest.mark.gpu
def test_a_real_fp8_product_takes_both_dense_and_by_expert():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("torch multiplies with 128x128 scales only on Hopper")
    inputs, weights = uneven(4, 256, 1024).cuda(), uneven(4, 512, 1024).flip(-1).cuda()
    groups = zip(
        *per_token_quant(inputs, 128),
        quantize(list(weights)),
        inputs.float() @ weights.float().mT,
        strict=True,
    )
    for x, x_scales, (w, w_scales), exact in groups:
        product = torch._scaled_mm(
            x, w.T, x_scales.T.contiguous().T, w_scales.T, out_dtype=torch.float32
        )
        assert (product - exact).norm() / exact.norm() < 0.04


def everything(inputs, weight):
    codes, scales = fp8convert.per_token_quant(inputs, 128)
    pairs = fp8convert.quantize([weight, 2 * weight], "float", (64, 64))
    whole = fp8convert.quantize(weight, block="tensor")
    return (
        fp8convert.dequantize_tensor(codes, scales, (1, 128)),
        fp8convert.dequantize_tensor(*pairs[1], 64),
        whole[1],
    )


@on_real_devices
def test_torch_compile_traces_it_whole_and_for_any_number_of_tokens(device):
    compiled = torch.compile(
        everything, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager"
    )
    for tokens in 3, 5, 130:
        arguments = (
            gaussian(tokens, 256).to(device),
            torch.nn.Parameter(gaussian(130, 256).to(device)),
        )
        assert all(map(torch.equal, compiled(*arguments), everything(*arguments)))


def test_torch_compile_takes_the_block_size_as_an_argument():
    def both(inputs, size):
        return per_token_quant(inputs, size)[1], quantize(
            [inputs], "ue8m0", (size, size), scale_dtype=torch.bfloat16
        )[0][1]

    compiled = torch.compile(both, fullgraph=True, dynamic=True, backend="aot_eager")
    for size in 128, 64:
        assert all(
            map(torch.equal, compiled(gaussian(130, 256), size), both(gaussian(130, 256), size))
        )


@on_real_devices
def test_the_ops_keep_torchs_contract(device):
    weight, checks = (
        gaussian(130, 256).to(device),
        ("test_faketensor", "test_autograd_registration"),
    )
    ops = torch.ops.fp8convert
    for op, arguments in [
        (ops.quantize, ([weight.T], None, False, "qwen", "64", "", False)),
        (ops.quantize, ([weight] * 2, None, False, "ue8m0", "mx", "", False)),
        (ops.quantize, ([weight] * 2, None, True, "modelopt", "nvfp4", "", True)),
        (ops.dequantize, (*quantize(weight), None, False, "128", False, torch.half)),
    ]:
        torch.library.opcheck(op, arguments, test_utils=checks)


@pytest.mark.gpu
def test_a_cuda_graph_captures_it_on_a_side_stream_with_no_sync():
    arguments = gaussian(7, 256).cuda(), gaussian(130, 256).cuda()
    everything(*arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = everything(*arguments)
    for tensor in arguments:
        tensor.mul_(3)
    graph.replay()
    assert all(map(torch.equal, captured, everything(*arguments)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: quantize(torch.ones(4)), "is no matrix"),
        (lambda: quantize(torch.ones(4, 4, dtype=torch.int32)), "take no torch.int32"),
        (lambda: quantize(torch.ones(4, 4), (128, 128)), "There is no recipe"),
        (lambda: dequantize_tensor(*quantize(torch.ones(4, 4)), dtype="bf16"), "no torch dtype"),
        (lambda: quantize(torch.ones(4, 4), "nope"), "There is no recipe"),
        (
            lambda: quantize(torch.ones(4, 4), "float", scale_dtype="bf16"),
            "would change their values",
        ),
        (lambda: per_token_quant(torch.ones(4, 4), 100), "is not a block size"),
        (
            lambda: dequantize_tensor(*quantize(torch.ones(256, 256)), 64),
            "Give the block that they",
        ),
        (lambda: dequantize_tensor(torch.ones(4, 4), torch.ones(1, 1)), "Give float8_e4m3fn"),
    ],
)
def test_a_wrong_argument_is_our_error(call, message):
    with pytest.raises(Fp8ConvertError, match=message):
        call()
