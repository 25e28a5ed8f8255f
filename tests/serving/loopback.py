"""Brings up the loopback of a new network namespace, then runs a command."""

import fcntl
import os
import socket
import struct
import sys

SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def bring_up():
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


if __name__ == "__main__":
    bring_up()
    os.execv(sys.argv[1], sys.argv[1:])
