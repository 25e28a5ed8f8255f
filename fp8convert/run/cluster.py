"""A run on a Ray cluster: a task for each output file, which Ray repeats if its node dies."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from fp8convert.checkpoint.files import Files
from fp8convert.errors import Fp8ConvertError
from fp8convert.messages import Advance
from fp8convert.planning.jobs import OutputFile
from fp8convert.quant.devices import Device
from fp8convert.run.budget import Limits
from fp8convert.run.machine import Demand, open_machine
from fp8convert.run.targets import Target

_RETRIES = 5
_TASK_THREADS = 1  # by default, since a task reserves a core for each


@dataclass(frozen=True)
class Cluster:
    """Stands where a `Machine` would."""

    ray: Any
    files: Files
    name: str  # of the kind of device
    limits: Limits
    detail = "on Ray"
    reason = "Each task runs on a node of the cluster."

    @property
    def threads(self) -> int:
        return self.limits.threads or _TASK_THREADS

    def write(self, outputs: Sequence[OutputFile], target: Target, advance: Advance) -> list[str]:
        ray, task = self.ray, self._task()
        # Ray shows a task only the GPU that it has reserved.
        shared = ray.put((self.files, target, Device(self.name), self.limits))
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
                f"A Ray task failed ({type(error).__name__}). Check that each node has this "
                "version of fp8convert, then run the same command to go on."
            ) from error
        finally:
            for unfinished in running:
                ray.cancel(unfinished, force=True)
        return dead

    def _task(self) -> Any:
        """Ray would wait for ever for a node that fits."""
        cpus, gpus = self.threads, int(self.name == "cuda")
        nodes = (node["Resources"] for node in self.ray.nodes() if node["Alive"])
        if not any(node.get("CPU", 0) >= cpus and node.get("GPU", 0) >= gpus for node in nodes):
            raise Fp8ConvertError(
                f"No node of the Ray cluster has {cpus} CPUs{' and a GPU' * gpus}. "
                "Add one, or change --threads and --device."
            )
        return self.ray.remote(num_cpus=cpus, num_gpus=gpus, max_retries=_RETRIES)(_write)


@contextmanager
def open_cluster(address: str, files: Files, device: Device, limits: Limits) -> Iterator[Cluster]:
    """A connection that the caller has made is left open."""
    try:
        import ray
    except ImportError as error:
        raise Fp8ConvertError("--ray needs Ray. Install fp8convert's `ray` extra.") from error
    cluster = Cluster(ray, files, "cpu" if device.kind == "auto" else device.kind, limits)
    if ray.is_initialized():
        yield cluster
        return
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:
        raise Fp8ConvertError(
            f"Cannot join a Ray cluster at '{address}' ({type(error).__name__}). Check it with "
            "`ray status`, and give auto or the head's HOST:PORT."
        ) from error
    try:
        yield cluster
    finally:
        ray.shutdown()


def _write(
    shared: tuple[Files, Target, Device, Limits], output: OutputFile
) -> list[str] | Fp8ConvertError:
    files, target, device, limits = shared
    try:
        if not target.folder.is_dir():
            raise Fp8ConvertError(
                f"A Ray node cannot see {target.folder}. Put the output on a file system that "
                "every node has at the same path."
            )
        demand = Demand.of([output])
        threads = limits.threads or (None if files.remote_bytes(demand.sources) else _TASK_THREADS)
        with open_machine(files, demand, device, Limits(threads, limits.memory)) as machine:
            return machine.write([output], target, lambda _: None)
    except Fp8ConvertError as error:
        return error
