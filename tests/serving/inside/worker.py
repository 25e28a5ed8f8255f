"""Imports an engine once, then answers each request in a fork: engines keep global state."""

import gc
import json
import os
import signal
import sys
import tempfile
import traceback
from importlib import import_module

_MOST_SECONDS = 600


def caught(function, *args, **arguments):
    try:
        return function(*args, **arguments)
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        where = traceback.extract_tb(error.__traceback__)[-1].name
        return {"error": f"{type(error).__name__} in {where}: {' '.join(str(error).split())[:300]}"}


def forked(function, *args, **arguments):
    # A file: a pipe would stay open in the processes that a job which has died leaves behind.
    with tempfile.TemporaryFile("w+") as file:
        if (child := os.fork()) == 0:
            os.setpgid(0, 0)
            signal.alarm(_MOST_SECONDS)
            print(json.dumps(caught(function, *args, **arguments)), file=file, flush=True)
            sys.stdout.flush()
            os._exit(0)
        os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)  # until reaped, it keeps its group's id
        os.killpg(child, signal.SIGKILL)  # the processes that the engine has started
        status = os.waitpid(child, 0)[1]
        file.seek(0)
        answer = file.read()
    return json.loads(answer) if answer else {"error": f"the process ended with status {status}"}


def main(engine):
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # engines print
    for line in sys.stdin:
        jobs = import_module(f"tests.serving.inside.{engine}_jobs")  # slow: not before it is needed
        gc.freeze()  # or each fork's first collection would copy every page
        print("request", line, flush=True)
        function, arguments = json.loads(line)
        print(json.dumps(forked(getattr(jobs, function), **arguments)), file=answers, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
