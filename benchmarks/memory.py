"""Peak resident memory on the CPU, which must not grow with the model or with one tensor."""

import shutil
from collections.abc import Iterator

from benchmarks import rivals
from benchmarks.inputs import dense, one_weight, write_model
from benchmarks.measure import Settings, peak_mib

MODELS = {
    "4.2 GB in 5 shards": dense(),
    "one 4 GiB weight, 32768x65536": one_weight(32768, 65536),
    "one 4 GiB weight, 128x16777216": one_weight(128, 1 << 24),
}
THREADS = (2, 64)


def run(settings: Settings) -> None:
    columns = ["source", *(f"{count} threads" for count in THREADS)]
    settings.table("memory", columns, _rows(settings))


def _rows(settings: Settings) -> Iterator[list[str]]:
    model, out = settings.scratch / "model", settings.scratch / "out"
    for name, shards in MODELS.items():
        command = rivals.ours(write_model(model, shards, sparse=True), out)
        yield [name, *(f"{peak_mib([*command, f'--threads={n}'], out):.0f}" for n in THREADS)]
        shutil.rmtree(model)
