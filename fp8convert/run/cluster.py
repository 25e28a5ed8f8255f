"""A run on a Ray cluster: a task for each output file, which Ray repeats if its node dies."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from fp8convert.checkpoint.files import Files
from fp8convert.errors import Fp8ConvertError
from fp8convert.planning.jobs import OutputFile
from fp8convert.quant.devices import Device
from fp8convert.run.budget import Limits
from fp8convert.run.machine import Demand, open_machine
from fp8convert.run.targets import Finished, Staging
from fp8convert.run.writing import write_files

_RETRIES = 5
TASK_THREADS = 1  # by default, since a task reserves a core for each


@contextmanager
def connected(address: str) -> Iterator[Any]:
    """Ray itself, joined to the cluster. A connection that the caller has made is left open."""
    try:
        import ray
    except ImportError as error:
        raise Fp8ConvertError("--ray needs Ray. Install fp8convert's `ray` extra.") from error
    if ray.is_initialized():
        yield ray
        return
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:
        raise Fp8ConvertError(
            f"Cannot join a Ray cluster at '{address}' ({type(error).__name__}). Check it with "
            "`ray status`, and give auto or the head's HOST:PORT."
        ) from error
    try:
        yield ray
    finally:
        ray.shutdown()


def write_on_cluster(
    ray: Any,
    outputs: Sequence[OutputFile],
    files: Files,
    target: Staging | Finished,
    device: Device,
    limits: Limits,
    advance: Callable[[int], object],
) -> list[str]:
    """As `write_files`."""
    threads = limits.threads or TASK_THREADS
    needs = {"CPU": threads, "GPU": int(device.kind == "cuda")}
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    if not any(all(node.get(kind, 0) >= count for kind, count in needs.items()) for node in nodes):
        raise Fp8ConvertError(
            f"No node of the Ray cluster has {threads} CPUs{' and a GPU' * needs['GPU']}. "
            "Add one, or change --threads and --device."
        )
    task = ray.remote(num_cpus=threads, num_gpus=needs["GPU"], max_retries=_RETRIES)(_write)
    # Ray shows a task only the GPU that it has reserved.
    shared = ray.put((files, target, Device(device.kind), limits))
    running = {
        task.remote(shared, replace(output, make_jobs=partial(tuple, output.jobs))): output
        for output in outputs
    }
    dead: list[str] = []
    try:
        while running:
            for done in ray.wait(list(running), timeout=0.2)[0]:
                result = ray.get(done)
                if isinstance(result, Fp8ConvertError):
                    raise result
                dead += result
                advance(running.pop(done).source_bytes)
    except ray.exceptions.RayError as error:
        raise Fp8ConvertError(
            f"A Ray task failed ({type(error).__name__}). Check that each node has this version of "
            "fp8convert, then run the same command to go on."
        ) from error
    finally:
        for unfinished in running:
            ray.cancel(unfinished, force=True)
    return dead


def _write(
    shared: tuple[Files, Staging | Finished, Device, Limits], output: OutputFile
) -> list[str] | Fp8ConvertError:
    files, target, device, limits = shared
    try:
        if not target.folder.is_dir():
            raise Fp8ConvertError(
                f"A Ray node cannot see {target.folder}. Put the output on a file system that "
                "every node has at the same path."
            )
        demand = Demand.of([output])
        threads = limits.threads or (None if files.remote_bytes(demand.sources) else TASK_THREADS)
        with open_machine(files, demand, device, Limits(threads, limits.memory)) as machine:
            return write_files([output], target.open, machine.executor(lambda _: None))
    except Fp8ConvertError as error:
        return error
