"""Converts SRC to DST on a Ray cluster of two nodes, and kills one in the middle of a shard.

test_cluster.py runs this in a network namespace that has only the loopback address.
"""

import socket
import sys
import threading
import time
from pathlib import Path

from ray.cluster_utils import Cluster

import fp8convert
from tests.serving.loopback import bring_up


def kill_when_busy(cluster, node, dst, killed):
    """Each node has one core, so with two files under way, each has one."""
    while len(list(dst.glob(".*/*/.model*.part"))) < 2:
        time.sleep(0.001)
    cluster.remove_node(node, allow_graceful=False)
    killed.append(not (dst / "config.json").exists())


def main(src, dst):
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    bring_up()
    node = {"num_cpus": 1, "object_store_memory": 80 << 20, "node_ip_address": "127.0.0.1"}
    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
    cluster = Cluster(
        True, head_node_args=node | {"include_dashboard": False, "_system_config": quick}
    )
    try:
        second, killed = cluster.add_node(**node), []
        threading.Thread(
            target=kill_when_busy, args=(cluster, second, dst, killed), daemon=True
        ).start()
        result = fp8convert.convert(src, dst, ray=cluster.address)
        assert killed == [True]
        assert result.complete
        assert not fp8convert.convert(src, dst, ray=cluster.address).written
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
