"""Textbook GPTQ, as another tool would run it. It shares no code with ours."""

import torch

from fp8convert import convert
from tests.checkpoints import edited, load

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def as_fp8(quotients):
    codes = quotients.clamp(-448, 448).to(torch.float8_e4m3fn)
    return codes.view(torch.uint8), codes.float()


def as_fp4(quotients):
    codes = torch.bucketize(quotients.abs(), (E2M1[1:] + E2M1[:-1]) / 2)
    return (codes + 8 * (quotients < 0)).byte(), E2M1[codes] * quotients.sign()


def gptq(weight, scales, cast, seed):
    """Return the codes, for random inputs whose columns are correlated and of unlike sizes."""
    generator, cols = torch.Generator().manual_seed(seed), weight.shape[1]
    shapes = (1024, cols), (1024, 32), (32, cols), (cols,)
    own, shared, mixing, sizes = (torch.randn(shape, generator=generator) for shape in shapes)
    inputs = (own + shared @ mixing / 2) * (sizes / 3).exp()
    hessian = inputs.T @ inputs
    hessian += 0.01 * hessian.diag().mean() * torch.eye(cols)
    factor = torch.linalg.cholesky(torch.linalg.inv(hessian.double()), upper=True).float()
    left, codes = weight.float(), torch.empty(weight.shape, dtype=torch.uint8)
    for col in range(cols):
        codes[:, col], values = cast(left[:, col] / scales[:, col])
        error = (left[:, col] - values * scales[:, col]) / factor[col, col]
        left[:, col:] -= error[:, None] * factor[col, col:]
    return codes


def calibrated(source, folder, scheme, seed=0):
    """Write the source in compressed-tensors, with no manifest and no sign of its calibration."""
    plain, weights = folder.with_name(f"{folder.name}-plain"), load(source)
    convert(source, plain, scheme=scheme, format="compressed-tensors")

    def edit(tensors, config):
        for name, weight in weights.items():
            if (scales := tensors.get(f"{name}_scale")) is None:
                continue
            scales = scales.float() / tensors.get(f"{name}_global_scale", 1)
            for axis, size in enumerate(weight.shape):
                scales = scales.repeat_interleave(size // scales.shape[axis], axis)
            if name in tensors:
                tensors[name] = gptq(weight, scales, as_fp8, seed).view(torch.float8_e4m3fn)
            else:
                codes = gptq(weight, scales, as_fp4, seed)
                tensors[f"{name}_packed"] = codes[:, ::2] | codes[:, 1::2] << 4

    return edited(plain, folder, edit)
