"""What each tensor of a stream is to become. `by_rules` and `served` answer that in two ways."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from fp8convert.live.inputs import Named
from fp8convert.model.rules import Rules
from fp8convert.model.weights import Fused, Parameter
from fp8convert.storage.tensors import Tensor


class Outputs(NamedTuple):
    """One parameter or, for fused experts that are split, one for each module of each expert."""

    parameters: Sequence[Parameter]
    fused: Fused | None = None  # how the source holds its experts, if the outputs rearrange them


class Destination(ABC):
    rules: Rules
    round_to: torch.dtype | None  # for fp32 weights, before they are quantized
    exact = False  # it knows every tensor of the model

    @abstractmethod
    def outputs(self, tensor: Tensor, split: bool) -> Outputs:
        """`split` says that fused experts must come out one by one."""

    @abstractmethod
    def recipe_of(self, output: Parameter) -> str:
        """Return the name of a quantized weight's recipe."""

    @abstractmethod
    def activation_scales(self, output: Parameter, device: torch.device) -> Named:
        """Yield the static scales of inputs, or of a KV cache, that go with this weight."""

    @abstractmethod
    def sharing(self, name: str) -> Sequence[str]:
        """Return the weights that share this one's global scale, or are likely to."""

    @abstractmethod
    def finish(self, names: Sequence[str], whole: bool) -> None:
        """Check the names that the outputs had. `whole` says that they were a model's."""

    def stored_name(self, name: str) -> str:
        return name


def split_experts(tensor: Tensor, fused: Fused) -> Iterator[Tensor]:
    for weight in Parameter(tensor, fused=fused).weights(split=True):
        yield Tensor(weight.name, tensor.dtype, weight.values.shape)
