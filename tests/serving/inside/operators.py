"""In torch, the operators that both engines have only in compiled libraries."""

from tests.serving.inside.values import FP8, dequantized


def cast(values, scales):
    return (values.float() / scales).clamp(-448, 448).to(FP8)


def by_groups(values, size, powers_of_two=False):
    """Activations as codes, and a scale for each `size` of a row."""
    groups = values.float().unflatten(-1, (-1, size))
    scales = groups.abs().amax(-1).clamp(1e-10) / 448
    scales = scales.log2().ceil().exp2() if powers_of_two else scales
    return cast(groups, scales[..., None]).flatten(-2), scales


def by_tensor(values, scale=None):
    scale = values.abs().max().float().clamp(1e-10).reshape(1) / 448 if scale is None else scale
    return cast(values, scale), scale


def block_matmul(inputs, codes, input_scales, scales, block, output_dtype):
    """For a model of real size, for which the interpreter is too slow."""
    left = inputs.float() * input_scales.repeat_interleave(block[1], -1)[..., : inputs.shape[-1]]
    return (left @ dequantized(codes, scales, block).T).to(output_dtype)


def scaled_matmul(inputs, codes, scale_a, scale_b, out_dtype, bias=None):
    """The same, under one scale for each side, or one for each token and output."""
    assert bias is None
    return (inputs.float() @ codes.float() * scale_a * scale_b.flatten()).to(out_dtype)


def sort_by_expert(chosen, experts, block, order, owners, padded_count):
    """Fills `order` with each expert's tokens, padded to whole blocks, and `owners` by block."""
    order.fill_(chosen.numel())
    owners.fill_(-1)
    blocks = 0
    for expert in experts:
        tokens = (chosen.flatten() == expert).nonzero().flatten()
        count = -(-len(tokens) // block)
        order[blocks * block :][: len(tokens)] = tokens
        owners[blocks : blocks + count] = expert
        blocks += count
    padded_count.fill_(blocks * block)
