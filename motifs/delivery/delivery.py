"""The steps of a delivery that need Git. None touches the working tree, the index or a branch that exists."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

BRANCH = "delivery/" + os.environ["CAPKIT_STEP"].replace("/", "-")
_LAST_WORDS = 400


def read(run):
    base = git("rev-parse", "HEAD").strip()
    files = {name: git("show", f"{base}:{name}") if mode(base, name) else "" for name in run["input"]["files"]}
    return {"base": base, "files": files}


def review(run):
    if others := sorted(run["build"]["files"].keys() - run["read"]["files"].keys()):
        return {"ok": False, "diff": "", "reason": f"it writes {', '.join(others)}, which the task does not name"}
    with tempfile.TemporaryDirectory() as scratch:
        objects, copy = Path(scratch, "objects"), Path(scratch, "copy")
        objects.mkdir()
        copy.mkdir()
        # The repository is read-only in this step, so the new objects go elsewhere.
        known = str(Path(git("rev-parse", "--git-path", "objects").strip()).resolve())
        env = {"GIT_INDEX_FILE": str(Path(scratch, "index")), "GIT_OBJECT_DIRECTORY": str(objects)}
        env["GIT_ALTERNATE_OBJECT_DIRECTORIES"] = json.dumps(known, ensure_ascii=False)
        diff = difference(run, write_tree(run, env), env)
        if not diff:
            return {"ok": False, "diff": diff, "reason": "it changes nothing"}
        git("checkout-index", "--all", env=env | {"GIT_WORK_TREE": str(copy)})
        done = subprocess.run(sys.argv[2:], cwd=copy, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    said = " ".join(done.stdout.decode(errors="replace").split())[-_LAST_WORDS:]
    return {"ok": not done.returncode, "diff": diff, "reason": f"the tests fail: {said}" if done.returncode else None}


def commit(run):
    with tempfile.TemporaryDirectory() as scratch:
        tree = write_tree(run, {"GIT_INDEX_FILE": str(Path(scratch, "index"))})
    made = git("commit-tree", tree, "-p", run["read"]["base"], stdin=run["build"]["message"].strip() + "\n")
    # The empty old value makes Git refuse if the branch exists.
    git("update-ref", f"refs/heads/{BRANCH}", made.strip(), "")
    return probe(run)


def probe(run):
    made = git("for-each-ref", "--format=%(objectname)", f"refs/heads/{BRANCH}").strip()
    return {"branch": BRANCH, "commit": made, "diff": difference(run, made, {})} if made else None


def write_tree(run, env):
    base = run["read"]["base"]
    git("read-tree", base, env=env)
    for name, text in run["build"]["files"].items():
        blob = git("hash-object", "-w", "--stdin", stdin=text, env=env).strip()
        git("update-index", "--add", "--cacheinfo", f"{mode(base, name) or '100644'},{blob},{name}", env=env)
    return git("write-tree", env=env).strip()


def difference(run, tree, env):
    return git("diff-tree", "--patch", "--text", "--full-index", run["read"]["base"], tree, env=env)


def mode(base, name):
    found = git("ls-tree", base, "--", name).partition(" ")[0]
    if found not in ("", "100644", "100755"):
        sys.exit(f"{name} is not a plain file")
    return found


def git(*arguments, stdin="", env=None):
    variables = {**os.environ, "GIT_LITERAL_PATHSPECS": "1", **(env or {})}
    done = subprocess.run(["git", *arguments], input=stdin.encode(), capture_output=True, env=variables)
    if done.returncode:
        sys.exit(done.stderr.decode(errors="replace"))
    return done.stdout.decode()


if __name__ == "__main__":
    step = next(step for step in (read, review, commit, probe) if step.__name__ == sys.argv[1])
    json.dump(step(json.load(sys.stdin)), sys.stdout)
