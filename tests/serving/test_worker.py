"""A job in an engine's process cannot hold up the run."""

import signal
import subprocess
import sys

from tests.serving.engine import ROOT

LEAVES_A_SERVER = """
import os, time
from tests.serving.inside import worker

def job():
    os.fork()
    time.sleep(60)

worker._MOST_SECONDS = 1
print(worker.forked(job)["error"])
"""


def test_a_job_that_runs_out_of_time_is_ended_with_its_server():
    # The server holds the output's pipe too, so this returns only once it has gone.
    said = subprocess.check_output([sys.executable, "-c", LEAVES_A_SERVER], cwd=ROOT, timeout=30)
    assert said.decode().strip() == f"the process ended with status {signal.SIGALRM:d}"
