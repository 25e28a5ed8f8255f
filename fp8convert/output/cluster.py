"""Run on a Ray cluster, with one task per output file. Ray retries a task if its node dies."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fp8convert.errors import Fp8ConvertError
from fp8convert.messages import Advance, counted
from fp8convert.output.staging import ExistingFiles, Staging
from fp8convert.quant.devices import Device
from fp8convert.storage.sources import JoinedFiles
from fp8convert.stream.buffers import Limits
from fp8convert.stream.executor import Requirements, open_machine
from fp8convert.stream.jobs import OutputFile
from fp8convert.stream.stats import Totals

if TYPE_CHECKING:  # the Hub's client is slow to import
    from fp8convert.storage.hub.files import Addresses, Login

_RETRIES = 5
_TASK_THREADS = 1  # by default, since a task reserves a core for each
_CHECK_EVERY = 5  # seconds between checks of the cluster's nodes
_REMIND_EVERY = 300
_WAIT_FOR_NODE = 1800  # a cloud may take many minutes to find a GPU and pull an image

_log = logging.getLogger("fp8convert")


@dataclass(frozen=True)
class Cluster:
    """Writes output files on Ray, with the same interface as a `Machine`."""

    ray: Any
    files: JoinedFiles
    name: str  # the kind of device
    limits: Limits
    detail = "on Ray"
    reason = "Each task runs on a node of the cluster."

    @property
    def threads(self) -> int:
        return self.limits.threads or _TASK_THREADS

    def write(
        self, outputs: Sequence[OutputFile], target: Staging | ExistingFiles, advance: Advance
    ) -> dict[str, Totals]:
        ray, cpus, gpus = self.ray, self.threads, int(self.name == "cuda")
        task = ray.remote(num_cpus=cpus, num_gpus=gpus, max_retries=_RETRIES)(_run_task)
        # Ray shows a task only the GPU that it has reserved.
        shared = ray.put((self.files, target, Device(self.name), self.limits))
        # Pass the token as a small argument, which goes straight to the worker. Ray may spill
        # `put` objects to disk, and it logs a runtime_env.
        login = _login_for(self.files)
        running = {task.remote(shared, login, file.detached()): file for file in outputs}
        watchdog = _Watchdog(ray, cpus, gpus)
        totals: dict[str, Totals] = {}
        try:
            while running:
                watchdog.check()
                for done in ray.wait(list(running), timeout=0.2)[0]:
                    result = ray.get(done)
                    if isinstance(result, Fp8ConvertError):
                        raise result
                    totals |= result
                    advance(running.pop(done).source_bytes)
                    watchdog.quiet_since = time.monotonic()
        except ray.exceptions.RayError as error:
            raise Fp8ConvertError(
                f"A Ray task failed ({type(error).__name__}). Check that each node has this "
                "version of fp8convert, then run the same command to resume."
            ) from error
        finally:
            for unfinished in running:
                ray.cancel(unfinished, force=True)
        return totals


class _Watchdog:
    """Warns or fails when tasks are stuck, since Ray waits for a node silently and forever.

    A missing node is not an error at first: an autoscaler starts nodes only for waiting tasks.
    """

    def __init__(self, ray: Any, cpus: int, gpus: int) -> None:
        self._ray, self._cpus, self._gpus = ray, cpus, gpus
        self._need = counted(cpus, "CPU")
        if gpus:
            self._need += " and a GPU"
        self._next_check = self.quiet_since = time.monotonic()
        self._no_node_since: float | None = None

    def check(self) -> None:
        if (now := time.monotonic()) < self._next_check:
            return
        self._next_check = now + _CHECK_EVERY
        due = now - self.quiet_since >= _REMIND_EVERY
        if self._has_node():
            self._no_node_since = None
            text = (
                f"No Ray task has finished for {_REMIND_EVERY // 60} min. Each needs {self._need}: "
                "`ray status` shows whether other work holds them."
            )
        else:
            if self._no_node_since is None:
                self._no_node_since, due = now, True
            if (left := self._no_node_since + _WAIT_FOR_NODE - now) <= 0:
                raise Fp8ConvertError(
                    f"No node of the Ray cluster has {self._need}, and none joined in "
                    f"{_WAIT_FOR_NODE // 60} min. Add one, or change --threads and --device."
                )
            text = (
                f"No node of the Ray cluster has {self._need}. Waiting up to {left / 60:.0f} min "
                "for one. If the cluster does not grow, stop and change --threads and --device."
            )
        if due:
            self.quiet_since = now
            _log.warning(text)

    def _has_node(self) -> bool:
        nodes = (node["Resources"] for node in self._ray.nodes() if node["Alive"])
        return any(n.get("CPU", 0) >= self._cpus and n.get("GPU", 0) >= self._gpus for n in nodes)


def _hub_addresses(files: JoinedFiles) -> list["Addresses"]:
    return [source.addresses for source in files.underlying() if hasattr(source, "addresses")]


def _login_for(files: JoinedFiles) -> "Login | None":
    if not _hub_addresses(files):
        return None
    from fp8convert.storage.hub.files import Login

    return Login.of_this_process()


@contextmanager
def open_cluster(
    address: str, files: JoinedFiles, device: Device, limits: Limits
) -> Iterator[Cluster]:
    """Connect to Ray. If the caller is connected already, leave that connection open."""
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


def _run_task(
    shared: tuple[JoinedFiles, Staging | ExistingFiles, Device, Limits],
    login: "Login | None",
    output: OutputFile,
) -> dict[str, Totals] | Fp8ConvertError:
    files, target, device, limits = shared
    if login:
        for addresses in _hub_addresses(files):
            addresses.use(login)
    try:
        if not target.folder.is_dir():
            raise Fp8ConvertError(
                f"A Ray node cannot see {target.folder}. Put the output on a file system that "
                "every node has at the same path."
            )
        needs = Requirements.of([output])
        threads = limits.threads or (None if files.remote_bytes(needs.sources) else _TASK_THREADS)
        with open_machine(files, needs, device, Limits(threads, limits.memory)) as machine:
            return machine.write([output], target, lambda _: None)
    except Fp8ConvertError as error:
        return error
