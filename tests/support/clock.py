"""A virtual clock for `capkit.agents.endpoint`, so that tests of long waits take no time."""

import threading
import time


class VirtualClock:
    def __init__(self, monkeypatch):
        self.delays = []
        self._now = 0.0
        self._lock = threading.Lock()
        monkeypatch.setattr("capkit.agents.endpoint.time", self)
        monkeypatch.setattr("capkit.agents.endpoint.wait_for_event", self.wait_for_event)

    def monotonic(self):
        return self._now

    def time(self):
        return time.time()

    def wait_for_event(self, event, timeout):
        with self._lock:
            self.delays.append(timeout)
            self._now += timeout
        return event.is_set()
