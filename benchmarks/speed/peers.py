"""Installing the tools that capkit is timed against, each from its own registry."""

import os
import subprocess
import sys
from pathlib import Path

PEERS_DIRECTORY = Path(__file__).parents[2] / ".tools" / "peers"
PROGRAMS = (
    PEERS_DIRECTORY / "nodejs" / "bin",
    PEERS_DIRECTORY / "node" / "node_modules" / ".bin",
    PEERS_DIRECTORY / "python" / "bin",
)

_FROM_NPM = ("promptfoo@0.126.0", "@intellectronica/ruler@0.3.44")
_FROM_PYPI = ("check-jsonschema==0.40.0", "skills-ref==0.1.1", "skillsaw==0.22.0")
# A file that each step leaves behind, and the step.
_STEPS = {
    "nodejs/bin/node": (
        "micromamba",
        "create",
        "-qy",
        "--prefix",
        PEERS_DIRECTORY / "nodejs",
        "-c",
        "conda-forge",
        "nodejs=26",
    ),
    "node/node_modules/.bin/promptfoo": ("npm", "install", "--silent", "--no-audit", "--prefix", "node", *_FROM_NPM),
    "python/bin/pip": (sys.executable, "-m", "venv", "python"),
    "python/bin/skillsaw": (PEERS_DIRECTORY / "python" / "bin" / "pip", "install", "--quiet", *_FROM_PYPI),
}


def install_peers() -> None:
    """One that cannot be installed is named here, and its rows are left out."""
    PEERS_DIRECTORY.mkdir(parents=True, exist_ok=True)
    environment = os.environ | {"PATH": f"{PROGRAMS[0]}{os.pathsep}{os.environ['PATH']}"}
    for made, command in _STEPS.items():
        if not (PEERS_DIRECTORY / made).exists():
            try:
                subprocess.run(command, cwd=PEERS_DIRECTORY, env=environment, check=True, stdout=sys.stderr)
            except (OSError, subprocess.CalledProcessError) as error:
                print(f"{made} is not installed: {error}", file=sys.stderr)
