"""Fills a plan's output files, through the executor."""

from collections.abc import Sequence
from functools import partial

from fp8convert.checkpoint.writer import Sink
from fp8convert.planning.jobs import OutputFile, Recode
from fp8convert.run.batches import cut_all
from fp8convert.run.executor import Executor, Task
from fp8convert.run.targets import Target


def write_files(outputs: Sequence[OutputFile], target: Target, executor: Executor) -> list[str]:
    """Returns the names of the weights in which a matrix had nothing above the recipe's floor."""
    alive: set[int] = set()  # the ids of the jobs in which a strip has seen a weight above it

    def begin(output: OutputFile) -> Sink:
        sink = target.open(output)
        try:
            for offset, data in output.known:
                sink.write(memoryview(data), offset)
        except BaseException:
            sink.close()
            raise
        return sink

    executor.run(
        Task(cut_all(output.jobs, executor.budget, alive), partial(begin, output), output.sources)
        for output in outputs
    )
    jobs = (job for output in outputs for job in output.jobs if isinstance(job, Recode))
    dead = (job for job in jobs if job.size and not job.kernel.inverse and id(job) not in alive)
    return list(dict.fromkeys(job.tensor.name for job in dead))
