"""Each call of the Python API and of the MCP server, once for each of the corpus's tasks."""

import asyncio
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from pathlib import Path

from mcp import Client, StdioServerParameters

from benchmarks.routing_cases import list_skill_cases
from benchmarks.speed.projects import create_library
from benchmarks.speed.stopwatch import CAPKIT, print_header, print_row, run_program
from capkit.api import Capkit

_CALLS = ("route", "read_capability", "record_outcome", "queue_observation")
# The calls other than `route` do not depend on the task, so a few are enough.
_OTHER_CALLS = 20


def run_benchmark(corpus: Path) -> None:
    tasks = [case.task for case in list_skill_cases(corpus)]
    print_header("Capabilities", "Through", "Start s", "Route", "Route, 95th percentile", "Read", "Outcome", "Note")
    for size, entries in ((10, 30), (1000, 3000), (10_000, 100_000)):
        root = create_library(corpus, size, entries)
        run_program(root, CAPKIT, "route", tasks[0])
        print_row(f"{size:,}", "Python API", *asyncio.run(_time_python_api(root, tasks)))
        print_row(f"{size:,}", "MCP, there and back", *asyncio.run(_time_mcp_server(root, tasks)))


async def _time_python_api(root: Path, tasks: list[str]) -> list[str]:
    async def call_method(name: str, **arguments) -> str:
        if name == "route":
            return kit.route(**arguments).id
        method = kit.read if name == "read_capability" else getattr(kit, name)
        return method(arguments.pop("note" if name == "queue_observation" else "id"), **arguments)

    started = time.perf_counter()
    kit = Capkit(root)
    return await _time_calls(started, call_method, tasks)


async def _time_mcp_server(root: Path, tasks: list[str]) -> list[str]:
    async def call_method(name: str, **arguments) -> str:
        result = await client.call_tool(name, arguments)
        assert not result.is_error
        return result.structured_content.get("id")

    started = time.perf_counter()
    server = StdioServerParameters(command=str(CAPKIT), args=["mcp"], cwd=root, env=dict(os.environ))
    async with Client(server) as client:
        return await _time_calls(started, call_method, tasks)


async def _time_calls(started: float, call_method: Callable[..., Awaitable[str]], tasks: list[str]) -> list[str]:
    start, times = time.perf_counter() - started, defaultdict(list)

    async def time_call(name: str, **arguments) -> str:
        call_start = time.perf_counter()
        answer = await call_method(name, **arguments)
        times[name].append(1000 * (time.perf_counter() - call_start))
        # An agent does not ask back to back, and the last answer's telemetry is written meanwhile.
        await asyncio.sleep(0.01)
        return answer

    choices = [await time_call("route", task=task) for task in tasks]
    for choice in choices[:_OTHER_CALLS]:
        await time_call("read_capability", id="skill-5")
        await time_call("record_outcome", id=choice, success=True)
        await time_call("queue_observation", note=f"A step of {choice} was missed", kind="correction", source=choice)
    route, *others = (statistics.median(times[name]) for name in _CALLS)
    return [f"{figure:.1f}" for figure in (start, route, statistics.quantiles(times["route"], n=20)[-1], *others)]
