import subprocess

import pytest

from capkit.agents import sandbox


def test_wrap_command_system_config_not_world_readable_is_denied(tmp_path, monkeypatch):
    if problem := sandbox.find_sandbox_problem():
        pytest.skip(problem)
    config_directory = tmp_path / "etc"
    (config_directory / "ssh").mkdir(parents=True)
    (config_directory / "ssh").chmod(0o755)
    modes = {"hosts": 0o644, "shadow": 0o640, "ssh/host_key": 0o600}
    for name, mode in modes.items():
        (config_directory / name).write_text(f"{name}\n")
        (config_directory / name).chmod(mode)
    monkeypatch.setattr(sandbox, "_SYSTEM_CONFIG_DIRECTORY", config_directory)
    command = ["cat", *(str(config_directory / name) for name in modes)]

    wrapped = sandbox.Sandbox(readable=(config_directory,)).wrap_command(command, [])

    assert subprocess.run(wrapped, capture_output=True, text=True, check=False).stdout == "hosts\n"
