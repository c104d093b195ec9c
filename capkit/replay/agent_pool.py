"""Create and cache the agents, retry state and processes that trials use."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace

from capkit.agents.answers import remove_reasoning
from capkit.agents.endpoint import Backoff
from capkit.agents.process import ProcessRegistry
from capkit.agents.protocol import Agent, Attempt, AttemptCancelledError, Task
from capkit.agents.registry import create_agent, get_agent_kind
from capkit.agents.sandbox import Sandbox, load_sandbox
from capkit.git.repository import Repository
from capkit.git.tree import File, Tree
from capkit.library.config import Config
from capkit.replay.workspace import create_trial_directories, read_agent_files
from capkit.replay.workspace_pool import WorkspacePool


class AgentPool:
    """The agents of one command, by spec. Pickling copies only the settings, so a worker creates new agents."""

    def __init__(
        self,
        environment: Sequence[str] = (),
        sandbox: Sandbox | None = None,
        agent_files: Mapping[str, File] | None = None,
    ) -> None:
        self.environment = environment
        self.sandbox = sandbox or load_sandbox(None)
        # The repository files that a `command` agent needs for a task with no workspace, such as a judge's.
        self.agent_files = agent_files
        self.processes = ProcessRegistry()
        self.workspaces = WorkspacePool(self.sandbox, self.processes)
        self.is_stopped = False
        self._agents: dict[str, Agent] = {}
        self._backoffs: dict[str, Backoff] = {}
        self._lock = threading.Lock()

    @classmethod
    def from_config(cls, repo: Repository, config: Config, tree: Tree | None = None) -> AgentPool:
        agent_files = read_agent_files(tree, config) if tree else {}
        return cls(config.policy.environment, load_sandbox(repo), agent_files)

    def __reduce__(self) -> tuple[object, ...]:
        return AgentPool, (self.environment, replace(self.sandbox), self.agent_files)

    def get_agent(self, spec: str) -> Agent:
        with self._lock:
            if spec not in self._agents:
                self._agents[spec] = create_agent(spec, environment=self.environment, sandbox=self.sandbox)
            return self._agents[spec]

    def get_backoff(self, spec: str) -> Backoff:
        return self._backoffs.setdefault(spec, Backoff(spec))

    def run_attempt(self, spec: str, task: Task) -> Attempt:
        """Return the attempt without inline reasoning.

        Rate limits are retried unless `task` has a workspace, which the caller must create again for each retry.
        """
        if task.workspace:
            return remove_reasoning(self._run_agent(spec, task))
        return remove_reasoning(self.get_backoff(spec).call(lambda: self._run_agent(spec, task)))

    def _run_agent(self, spec: str, task: Task) -> Attempt:
        if self.is_stopped:
            raise AttemptCancelledError
        if task.workspace is None and self.agent_files and get_agent_kind(spec) == "command":
            with create_trial_directories(self.agent_files) as directories:
                return self.get_agent(spec).run_attempt(replace(task, workspace=directories.workspace))
        return self.get_agent(spec).run_attempt(task)

    def cancel(self) -> None:
        self.processes.cancel()
        for backoff in list(self._backoffs.values()):
            backoff.cancel()
        for agent in list(self._agents.values()):
            agent.cancel()
