"""Run strips on a pool of threads, for every command.

While one thread reads, another computes and a third writes; all three release the GIL. The calling
thread opens outputs ahead of the pool and finishes them behind it, so no worker waits for a sync.
"""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import Protocol

from fp8convert.errors import shortages_explained
from fp8convert.messages import Advance
from fp8convert.quant.backend import Backend, Kernel
from fp8convert.quant.devices import Device, open_backends
from fp8convert.storage.files import Files, Sink, Span
from fp8convert.storage.writer import GatheredWrites
from fp8convert.stream.buffers import Budget, Limits, Strip, Tiling, Workspace, make_budget
from fp8convert.stream.jobs import Known, OutputFile, sources_of
from fp8convert.stream.stats import Recorder, Totals
from fp8convert.stream.strips import strips_of, tiling_of

_OPEN_TASKS = 8
_OPEN_FILES = 2  # a stretch ends once it reads more
_WAKE_SECONDS = 0.5
_LEAST_ADVANCE = 1 << 16  # bytes; reporting each tiny strip would slow it down

_Spans = dict[str, list[Span]]  # the coming reads of each file


@dataclass(frozen=True)
class Task:
    """The strips of one output file, or strips that only read."""

    strips: Iterator[Strip]
    open_sink: Callable[[], Sink] | None = None
    known: Known = ()  # to write first
    sources: Sequence[str] = ()  # must be unchanged when the strips are done
    done: Callable[[], object] = tuple


class Executor:
    def __init__(
        self,
        files: Files,
        backends: Sequence[Backend],
        budget: Budget,
        advance: Advance,
    ) -> None:
        """`advance` is called with the size of finished strips, by one thread at a time."""
        self._files, self.budget, self._advance = files, budget, advance
        self._backends = cycle(backends)  # each new thread takes the next
        self._taking, self._advancing = threading.Lock(), threading.Lock()
        self._thread = threading.local()
        self._stop = threading.Event()
        self._failures: list[BaseException] = []

    def run(self, tasks: Iterable[Task]) -> None:
        started: deque[tuple[Task, Sink | None, list[Future[bool]], ExitStack]] = deque()
        threads = self.budget.threads
        # These exit in reverse order, so the pool's threads end before any file is closed.
        with ExitStack() as all_handles, ThreadPoolExecutor(threads) as pool:
            try:
                for task in tasks:
                    handles, sink = all_handles.enter_context(ExitStack()), None
                    if task.open_sink:
                        sink = handles.enter_context(closing(task.open_sink()))
                        for offset, data in task.known:
                            sink.write(memoryview(data), offset)
                    futures = [pool.submit(self._drain, task.strips, sink) for _ in range(threads)]
                    started.append((task, sink, futures, handles))
                    if len(started) == _OPEN_TASKS:
                        self._finish(*started.popleft())
                while started:
                    self._finish(*started.popleft())
            finally:
                self._stop.set()

    def _finish(
        self, task: Task, sink: Sink | None, futures: list[Future[bool]], handles: ExitStack
    ) -> None:
        # Python misses a signal that comes just before it blocks, until it next wakes.
        while wait(futures, timeout=_WAKE_SECONDS).not_done:
            pass
        # A whole file is finished even if a later one has failed, so that a resume keeps it.
        whole = [future.result() for future in futures]
        if not all(whole):
            raise self._failures[0]
        with handles:
            self._files.check_unchanged(task.sources)
            if sink:
                sink.finish()
        task.done()

    def _drain(self, strips: Iterator[Strip], sink: Sink | None) -> bool:
        """Take stretches until the task has no more. Return False if the run stops first."""
        try:
            while not self._stop.is_set():
                with self._taking:
                    stretch, spans, size = self._next_stretch(strips)
                    if not stretch:
                        return True
                    # Threads would only hand the GIL to and fro, so the others wait for the lock.
                    if size < len(stretch) * self.budget.tiny_bytes:
                        self._run(stretch, spans, sink)
                        continue
                self._run(stretch, spans, sink)
        except BaseException as error:
            self._failures.append(error)
            self._stop.set()
        return False

    def _next_stretch(self, strips: Iterator[Strip]) -> tuple[list[Strip], _Spans, int]:
        """Take consecutive strips for one thread, so a remote file serves them in one request."""
        stretch, spans, size = [], defaultdict[str, list[Span]](list), 0
        for strip in strips:
            stretch.append(strip)
            for matrix in strip.reads:
                spans[matrix.file].append(matrix.span)
                size += matrix.size
            if size >= self.budget.stretch_bytes or len(spans) > _OPEN_FILES:
                break
        return stretch, spans, size

    def _run(self, stretch: list[Strip], spans: _Spans, sink: Sink | None) -> None:
        if not hasattr(self._thread, "work"):
            self._thread.work = Workspace(
                next(self._backends), self.budget.buffer_bytes, self._stop
            )
        work: Workspace = self._thread.work
        if sink:
            work.sink = GatheredWrites(sink)
        with ExitStack() as readers:
            work.readers = {
                name: readers.enter_context(closing(self._files.open(name, reads, self._stop)))
                for name, reads in spans.items()
            }
            done = 0
            for strip in stretch:
                if self._stop.is_set():
                    return
                work.clear()
                strip.run(work)
                done += strip.size
                if done >= _LEAST_ADVANCE or strip is stretch[-1]:
                    with self._advancing:
                        self._advance(done)
                    done = 0
        if sink:
            work.sink.finish()


class Target(Protocol):
    """Where a run's files go."""

    def open(self, file: OutputFile, recorder: Recorder) -> Sink: ...


@dataclass(frozen=True)
class Requirements:
    """What a run needs from the machine."""

    kernels: Collection[Kernel]
    tilings: Iterable[Tiling]
    sources: Collection[str]
    size: int  # the bytes to read

    @classmethod
    def of(cls, outputs: Sequence[OutputFile]) -> "Requirements":
        jobs = (job for output in outputs for job in output.kinds_of_job)
        kinds = {job.kind: job for job in jobs if job.source.scheme or job.target.scheme}
        return cls(
            {kernel for job in kinds.values() for kernel in job.kernels},
            [tiling_of(job) for job in kinds.values()],
            sources_of(outputs),
            sum(output.source_bytes for output in outputs),
        )


@dataclass(frozen=True)
class Machine:
    files: Files
    backends: Sequence[Backend]
    reason: str  # why these back ends were chosen
    budget: Budget

    @property
    def name(self) -> str:
        return self.backends[0].name

    @property
    def detail(self) -> str:
        return "; ".join(backend.detail for backend in self.backends)

    @property
    def threads(self) -> int:
        return self.budget.threads

    def write(
        self, outputs: Sequence[OutputFile], target: Target, advance: Advance
    ) -> dict[str, Totals]:
        """Write these files and return each one's totals, keyed by name."""
        totals = dict[str, Totals]()

        def task(output: OutputFile) -> Task:
            recorder = Recorder()
            return Task(
                strips_of(output.make_jobs(), self.budget, recorder),
                partial(target.open, output, recorder),
                output.known,
                output.sources,
                lambda: totals.setdefault(output.name, recorder.totals),
            )

        self.executor(advance).run(map(task, outputs))
        return totals

    def executor(self, advance: Advance) -> Executor:
        return Executor(self.files, self.backends, self.budget, advance)


@contextmanager
def open_machine(
    files: Files, needs: Requirements, device: Device, limits: Limits
) -> Iterator[Machine]:
    with shortages_explained(), ExitStack() as stack:
        backends, reason = open_backends(device, needs.kernels, needs.size)
        for backend in backends:
            stack.enter_context(closing(backend))
        wanted = max((tiling.buffer_wanted for tiling in needs.tilings), default=0)
        remote = min(files.remote_bytes(needs.sources), needs.size)
        budget = make_budget(wanted, limits, backends[0].strip_bytes, remote, len(backends))
        yield Machine(files, backends, reason, budget)
