"""Runs a plan's strips on a pool of threads.

While one thread reads, another computes and a third writes; all three release the GIL. The calling
thread opens files ahead of the pool and finishes them behind it, so no worker waits for a sync.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass

from fp8convert.checkpoint.files import Files
from fp8convert.checkpoint.reader import Reader
from fp8convert.checkpoint.writer import Sink
from fp8convert.planning.plan import OutputFile, Quantize
from fp8convert.quant.backend import Backend
from fp8convert.run.budget import Budget
from fp8convert.run.strips import Strip, cut
from fp8convert.run.worker import Worker

_OPEN_FILES = 8


@dataclass(frozen=True)
class _Started:
    sink: Sink
    reader: Reader | None
    tasks: list[Future[None]]
    handles: ExitStack


class Executor:
    def __init__(self, backend: Backend, budget: Budget, advance: Callable[[int], object]) -> None:
        """`advance` is told the source bytes of each finished strip, by one thread at a time."""
        self._backend, self._budget, self._advance = backend, budget, advance
        self._lock = threading.Lock()
        self._thread = threading.local()
        self._workers: list[Worker] = []
        self._failures: list[BaseException] = []

    def run(
        self, outputs: Sequence[OutputFile], files: Files, open_sink: Callable[[OutputFile], Sink]
    ) -> list[str]:
        """Returns the names of the weights that had nothing above the recipe's floor."""
        started: deque[_Started] = deque()
        # Left in reverse: the pool's threads end before any file closes under them.
        with ExitStack() as all_handles, ThreadPoolExecutor(self._budget.threads) as pool:
            try:
                for output in outputs:
                    handles = all_handles.enter_context(ExitStack())
                    sink = handles.enter_context(closing(open_sink(output)))
                    sink.write(memoryview(output.head), 0)
                    reader, tasks = None, []
                    if output.source:
                        reader = handles.enter_context(closing(files.open(output.source)))
                        strips = self._strips(output)
                        count = self._budget.threads
                        tasks = [
                            pool.submit(self._drain, strips, reader, sink) for _ in range(count)
                        ]
                    started.append(_Started(sink, reader, tasks, handles))
                    if len(started) == _OPEN_FILES:
                        self._finish(started.popleft())
                while started:
                    self._finish(started.popleft())
            except BaseException as error:
                self._failures.append(error)
                raise
        alive = set().union(*(worker.alive for worker in self._workers))
        weights = (j.tensor for output in outputs for j in output.jobs if isinstance(j, Quantize))
        return [weight.name for weight in weights if weight.size and weight.name not in alive]

    def _strips(self, output: OutputFile) -> Iterator[Strip]:
        for job in output.jobs:
            yield from cut(job, self._budget.strip_bytes, self._budget.buffer_bytes)

    def _drain(self, strips: Iterator[Strip], reader: Reader, sink: Sink) -> None:
        """Take strips until the file has no more, or anything has failed."""
        try:
            done = 0
            while not self._failures:
                with self._lock:
                    self._advance(done)
                    strip = next(strips, None)
                if strip is None:
                    return
                self._worker().run(strip, reader, sink)
                done = strip.size
        except BaseException as error:
            self._failures.append(error)

    def _worker(self) -> Worker:
        if not hasattr(self._thread, "worker"):
            self._thread.worker = Worker(self._backend, self._budget.buffer_bytes)
            self._workers.append(self._thread.worker)
        worker: Worker = self._thread.worker
        return worker

    def _finish(self, file: _Started) -> None:
        for task in file.tasks:
            task.result()
        if self._failures:
            raise self._failures[0]
        with file.handles:
            if file.reader:
                file.reader.check_unchanged()
            file.sink.finish()
