"""The entry point of `fp8convert` and `python -m fp8convert`."""

import gc
import io
import os
import signal
import sys
from contextlib import suppress

from fp8convert.errors import shortage


def main() -> None:
    # Start-up is half of a small conversion. numpy's BLAS, which is never used here, would start a
    # spinning thread for each core, and the collector would walk every module again and again.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(10_000_000)
    try:
        _prepare_streams()
        for stop in signal.SIGTERM, signal.SIGHUP:
            if signal.getsignal(stop) == signal.SIG_DFL:  # leave it ignored under nohup
                signal.signal(stop, signal.default_int_handler)
        from fp8convert.cli.app import app

        # typer would build every command's flags on each run.
        commands = app.registered_commands
        asked = [one for one in commands if [one.name] == sys.argv[1:2]]
        app.registered_commands = asked or commands
        app(prog_name="fp8convert")
    except KeyboardInterrupt:  # before a command could report it
        sys.exit(128 + signal.SIGINT)
    except Exception as error:  # Python would exit with 1, which says that a check failed
        with suppress(Exception):
            if message := shortage(error):
                print(f"error: {message}", file=sys.stderr)
            else:
                sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(2)
    finally:
        _drop_what_cannot_be_printed()
        gc.freeze()  # skips the collector's last pass, at exit


def _prepare_streams() -> None:
    for name in "stdout", "stderr":
        stream = getattr(sys, name)
        if stream is None:  # it is closed: take its descriptor, or a shard would get it
            setattr(sys, name, open(os.devnull, "w"))  # noqa: PTH123, SIM115
        elif isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def _drop_what_cannot_be_printed() -> None:
    """Discard unwritable output, or Python's last flush would fail and change the exit code."""
    for stream in sys.stdout, sys.stderr:
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


if __name__ == "__main__":
    main()
