"""The whole command on each device. This is the measurement behind `--device auto`."""

import shutil
from collections.abc import Iterator
from functools import partial
from statistics import median

from benchmarks.inputs import dense, write_model
from benchmarks.measure import FP8CONVERT, Settings, in_turns, print_table, ratio, seconds_to_disk
from fp8convert.run.budget import usable_cores
from fp8convert.sizes import format_size


def run(settings: Settings) -> None:
    columns = ["source", "threads", "cpu, s", "cuda, s", "cuda / cpu"]
    print_table("Whole command, by device", columns, _rows(settings))


def _rows(settings: Settings) -> Iterator[list[str]]:
    model, out = settings.scratch / "model", settings.scratch / "out"
    for layers in 9, 36:
        shards = dense(layers)
        size = format_size(sum(tensor.size for tensors in shards for tensor in tensors))
        command = [*FP8CONVERT, "convert", write_model(model, shards), out]
        for threads in sorted({2, usable_cores()}):
            rivals = {
                device: partial(
                    seconds_to_disk, [*command, f"--threads={threads}", f"--device={device}"], out
                )
                for device in ("cpu", "cuda")
            }
            times = in_turns(rivals, rounds=3)
            medians = (f"{median(seconds):.2f}" for seconds in times.values())
            yield [size, str(threads), *medians, ratio(times["cuda"], times["cpu"])]
        shutil.rmtree(model)
