"""A real Dask scheduler and workers, each in a separate process that listens only on loopback."""

import json
import os
import subprocess
import sys

from distributed import Client

from tests.support.waiting import wait_until

_LOOPBACK_OPTIONS = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")


class LocalCluster:
    def __init__(self, directory, **variables):
        self.directory, self.processes = directory, []
        directory.mkdir(exist_ok=True)
        # The workers' home. Scripted agents keep notes in the tests' temporary directories.
        (directory / ".gitconfig").write_text(f'[capkit "sandbox"]\nwrite = {json.dumps(str(directory.parent))}\n')
        file = directory / "scheduler.json"
        self.scheduler = self._start_process("scheduler", "--port", "0", "--scheduler-file", file, **variables)
        wait_until(lambda: file.exists() and file.read_text().rstrip().endswith("}"))
        self.address = json.loads(file.read_text())["address"]
        self.client = Client(self.address, set_as_default=False)

    def add_workers(self, *environments, under=()):
        """Start one worker with each of `environments`. `under` is a command prefix."""
        expected_count = len(self.client.nthreads()) + len(environments)
        options = self.address, "--no-nanny", "--nthreads", "2", "--memory-limit", "0"
        workers = [self._start_process("worker", *options, under=under, **variables) for variables in environments]
        self.client.wait_for_workers(expected_count, timeout=90)
        return workers

    def stop_workers(self):
        while self.processes[-1] is not self.scheduler:
            _kill_process(self.processes.pop())
        wait_until(lambda: not self.client.nthreads())

    def close(self):
        self.client.close()
        for process in self.processes:
            _kill_process(process)

    def _start_process(self, role, *options, under=(), **variables):
        env = {"PATH": os.environ["PATH"], "HOME": str(self.directory), "TMPDIR": str(self.directory)} | variables
        command = [*under, sys.executable, "-m", "dask", role, *map(str, options), *_LOOPBACK_OPTIONS]
        with (self.directory / "log").open("a") as log:
            self.processes.append(subprocess.Popen(command, cwd=self.directory, env=env, stdout=log, stderr=log))
        return self.processes[-1]


def _kill_process(process):
    process.kill()
    process.wait()
