"""The steps for a service kept as a folder of releases. The last line of its history names the live one."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

# The same for a step and its probe, and for no other step of any run.
STEP = os.environ["CAPKIT_STEP"]


def detect(service, case):
    return {"found": health(service, live(service)) is not None, "release": live(service)}


def gather(service, case):
    release = live(service)
    earlier = dict.fromkeys(reversed([line["release"] for line in history(service)]))
    good = next((other for other in earlier if other != release and health(service, other) is None), None)
    settings = {name: read(settings_file(service, name)) for name in filter(None, [release, good])}
    return {"release": release, "error": health(service, release), "last_good": good, "settings": settings}


def normalize(service, case):
    found = case["gather"]
    now, before = (found["settings"].get(found[name], {}) for name in ("release", "last_good"))
    deployed = [line["release"] for line in history(service)]
    since = set(deployed[deployed.index(found["last_good"]) :]) - {found["last_good"]} if found["last_good"] else ()
    migrations = [file for name in sorted(since) for file in sorted(folder(service, name).glob("migrations/*"))]
    return {"lost_settings": sorted(before.keys() - now.keys()), "migrations": [file.name for file in migrations]}


def compare(service, case):
    error, allowed = case["gather"]["error"], read(service / "policy.json")["may_restore"]
    restorable = [name for name in case["normalize"]["lost_settings"] if name in allowed]
    return {"violations": [f"the health check fails: {error}"] if error else [], "restorable": restorable}


def choose(service, case):
    """The smaller remedy first."""
    found, restorable = case["gather"], case["compare"]["restorable"]
    remedy = {"action": "none", "release": found["release"], "why": found["error"], "migrations": []}
    if restorable:
        values = {name: found["settings"][found["last_good"]][name] for name in restorable}
        return remedy | {"action": "restore-settings", "settings": values}
    if found["last_good"] and read(service / "policy.json")["may_roll_back"]:
        return remedy | {"action": "roll-back", "to": found["last_good"], "migrations": case["normalize"]["migrations"]}
    return remedy


def execute(service, case):
    remedy = case["choose"]
    if live(service) != remedy["release"]:
        sys.exit(f"{live(service)} has gone live since this remedy was chosen for {remedy['release']}")
    if remedy["action"] == "roll-back":
        write(service / "history.json", [*history(service), {"release": remedy["to"], "by": STEP}])
    else:
        file = settings_file(service, remedy["release"])
        write(file, remedy["settings"] | read(file))
    return {"action": remedy["action"], "live": live(service)}


def probe(service, case):
    remedy = case["choose"]
    if remedy["action"] == "roll-back":
        happened = any(line.get("by") == STEP for line in history(service))
    else:
        happened = remedy["settings"].keys() <= read(settings_file(service, remedy["release"])).keys()
    return {"action": remedy["action"], "live": live(service)} if happened else None


def verify(service, case):
    error = health(service, live(service))
    return {"ok": error is None, "reason": error}


def monitor(service, case):
    policy = read(service / "policy.json")
    for _ in range(policy["watch_checks"]):
        time.sleep(policy["watch_seconds_apart"])
        if error := health(service, live(service)):
            return {"ok": False, "reason": error}
    return {"ok": True}


def live_exists(service, case):
    return folder(service, live(service)).is_dir()


def health(service, release):
    """What a release's own check complains of, or None if it passes."""
    command = [sys.executable, "-B", "health.py"]
    done = subprocess.run(command, cwd=folder(service, release), capture_output=True, text=True)
    return (done.stderr.strip() or f"status {done.returncode}").splitlines()[-1] if done.returncode else None


def history(service):
    return read(service / "history.json")


def live(service):
    return history(service)[-1]["release"]


def folder(service, release):
    return inside(service / "releases" / release)


def settings_file(service, release):
    return inside(folder(service, release) / "settings.json")


def inside(path):
    if not path.resolve().is_relative_to(Path.cwd()):
        sys.exit(f"{path} is outside the repository")
    return path


def read(file):
    try:
        return json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        sys.exit(f"{file} cannot be read: {error}")


def write(file, value):
    """In one step, so that a probe finds all of it or none."""
    partial = file.with_suffix(".partial")
    partial.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n")
    partial.replace(file)


STEPS = (detect, gather, normalize, compare, choose, execute, probe, verify, monitor, live_exists)

if __name__ == "__main__":
    data = json.load(sys.stdin)
    step = next(step for step in STEPS if step.__name__ == sys.argv[1])
    json.dump(step(inside(Path(data["input"]["service"])), data), sys.stdout)
