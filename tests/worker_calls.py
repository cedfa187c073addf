"""Functions for a worker to call. It imports them by name, so they cannot be in a test module."""

import os
import signal
import struct
import sys
import time


def process_id(host):
    return os.getpid()


def nap(host, seconds):
    host.on_progress(1)
    time.sleep(seconds)
    return "rested"


def die_in_mid_message(host, flag):
    if not flag.exists():
        flag.touch()
        os.write(int(sys.argv[1]), struct.pack("!i", 1000) + b"only the start")
        os.kill(os.getpid(), signal.SIGKILL)
    return "second try"


def crash(host):
    raise RuntimeError("device-side assert triggered")
