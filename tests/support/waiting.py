"""Synchronizes a test with another thread or process."""

import time

import psutil

POLL_INTERVAL_SECONDS = 0.02


def wait_until(predicate, timeout=60):
    """Return the first truthy result of `predicate()`. Fail the test after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (result := predicate()):
        assert time.monotonic() < deadline, f"{predicate.__qualname__} is still {result!r} after {timeout} seconds"
        time.sleep(POLL_INTERVAL_SECONDS)
    return result


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
