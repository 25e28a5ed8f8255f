"""A conversion in a process of its own, which kills itself. Forking it spares the start-up."""

import itertools
import multiprocessing
import os
import signal
import sys

import fp8convert

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([__name__, "fp8convert.commands.convert"])


def _convert(step, arguments, options):
    def hook(event, _):
        if event in ("os.rename", "os.remove", "os.rmdir") and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    steps, sys.dont_write_bytecode = itertools.count(), True
    sys.addaudithook(hook)
    fp8convert.convert(*arguments, **options)


def run_killed_at(step, *arguments, **options):
    """Whether the run got as far as that rename or removal."""
    process = _CONTEXT.Process(target=_convert, args=(step, arguments, options))
    process.start()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return bool(process.exitcode)
