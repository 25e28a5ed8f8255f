"""Run a model several times side by side, with each run stopped at its next linear layer.

transformers' forward pass cannot be paused, so each run has a thread. Only one thread is awake at a
time, which keeps the results the same from run to run. Nothing here depends on a model's family.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from queue import SimpleQueue

import torch
from torch import Tensor

from fp8convert.errors import Stopped
from fp8convert.evaluate.deferred import Deferred
from fp8convert.evaluate.models import Model, Product

Forward = Callable[[Product], object]


class PausedRun:
    """While `weight` is set, it waits for the product of that and `inputs`."""

    def __init__(self, forward: Forward) -> None:
        self.weight: Deferred | None = None
        self.inputs = self.normed = torch.empty(
            0
        )  # `normed`: the last residual stream to be normed
        self._answers, self._pauses = SimpleQueue[Tensor | None](), SimpleQueue[Exception | None]()
        self.thread = threading.Thread(target=self._main, args=[forward], daemon=True)

    def start(self) -> None:
        self.thread.start()
        self._wait()

    def answer(self, outputs: Tensor) -> None:
        """Let it go on to its next linear layer, or to its end."""
        self._answers.put(outputs)
        self._wait()

    def close(self) -> None:
        self._answers.put(None)
        if self.thread.is_alive():
            self.thread.join()

    def _wait(self) -> None:
        if error := self._pauses.get():
            raise error

    def _main(self, forward: Forward) -> None:
        try:
            with torch.no_grad():
                forward(self._product)
        except Exception as error:
            self._pauses.put(error)
        else:
            self._pauses.put(None)

    def _product(self, inputs: Tensor, weight: Deferred) -> Tensor:
        self.inputs, self.weight = inputs, weight
        self._pauses.put(None)
        outputs = self._answers.get()
        self.inputs, self.weight = torch.empty(0), None
        if outputs is None:
            raise Stopped
        return outputs


@contextmanager
def started(model: Model, forwards: Sequence[Forward]) -> Iterator[list[PausedRun]]:
    runs = list(map(PausedRun, forwards))
    by_thread = {run.thread: run for run in runs}
    width = model.checkpoint.rules.architecture.hidden

    def before_norm(_: object, arguments: tuple[Tensor, ...]) -> None:
        # Heads and latent states have norms too.
        if arguments and arguments[0].shape[2:] == (width,):
            by_thread[threading.current_thread()].normed = arguments[0]

    with ExitStack() as stack:
        if model.device.type == "cuda":  # new threads are on the default stream
            torch.cuda.synchronize(model.device)
            stack.enter_context(torch.cuda.stream(torch.cuda.default_stream(model.device)))
        for module in model.network.modules():
            if "Norm" in type(module).__name__:
                stack.enter_context(module.register_forward_pre_hook(before_norm))
        for run in runs:
            stack.enter_context(closing(run)).start()
        yield runs
