"""Speed and memory, each beside its rival in the same run. See docs/benchmarks.md."""

CPU = (
    "cpu_kernel",
    "cuda_code",
    "commands",
    "fp4",
    "rounding_step",
    "requantize",
    "lora",
    "trainers",
    "checks",
    "memory",
    "scaling",
    "tensors",
    "streaming",
    "accuracy",
    "sensitivity",
    "evaluating",
)
# Those that wait for `torch.compile` are last.
GPU = (
    "cuda_kernel",
    "cuda_link",
    "cuda_command",
    "cuda_rounding",
    "cuda_rivals",
    "cuda_fp4",
    "tensor_api",
)
LONG = "calibration", "mixes"  # hours on two cores, so they run only by name
