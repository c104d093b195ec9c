import re
import subprocess
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]
PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]


@pytest.mark.heavy
def test_readme_commands_succeed_on_local_model(git_repository, model_cache):
    [script] = re.findall(r"```sh\n(capkit init\n.*?)```", PAGES[0].read_text(), re.DOTALL)

    result = subprocess.run(["bash", "-ec", script], cwd=git_repository.root, capture_output=True, text=True)

    assert result.returncode == 0, result.stdout + result.stderr
    assert "Receipt: correction at pull request 7" in result.stdout
    assert git_repository.get_states() == {"staging-port": "active"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_docs_links_resolve(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], path
