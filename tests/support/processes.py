"""Watching processes, and work for a build's child process that needs none of its imports."""

import os
import signal
import subprocess
import time
from contextlib import suppress

import psutil


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


def running(processes):
    found = {}
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                found[process] = process.name()
    return found


def start_a_compiler(ending, report):
    compiler = subprocess.Popen(["sleep", "600"])
    report(str(compiler.pid))
    if ending == "crash":
        os.kill(os.getpid(), signal.SIGSEGV)
    if ending == "hang":
        compiler.wait()
