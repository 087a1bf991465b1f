import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support.processes import start_server

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def find_client_commands(page):
    """Return the shell commands on `page` that call a service, not those that install or
    start one.
    """
    lines = "".join(find_code_blocks(page, "sh")).splitlines()
    return [line for line in lines if line.startswith(("curl", "opserve run", "opserve ops"))]


def parametrize_pages(predicate):
    return pytest.mark.parametrize("page", [*filter(predicate, PAGES)], ids=lambda page: page.name)


@parametrize_pages(lambda page: find_code_blocks(page, "python"))
def test_the_python_examples_of_a_page_run(page, tmp_path):
    code = "\n".join(find_code_blocks(page, "python"))
    if "import torch" in code:
        pytest.importorskip("torch")
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


@parametrize_pages(find_client_commands)
def test_the_commands_of_a_page_run(page, tmp_path):
    np.save(tmp_path / "x.npy", np.eye(2))
    (tmp_path / "prices.csv").write_text("a,b\n1.5,3\n")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with start_server() as (url, _):
        environment = os.environ | {"OPSERVE_URL": url, "PATH": path, "no_proxy": "*"}
        for line in find_client_commands(page):
            line = re.sub(r"(http://)?(localhost|127.0.0.1):8000", url, line)
            command = ["sh", "-c", line.replace("curl ", "curl --fail-with-body -s ")]
            subprocess.run(command, cwd=tmp_path, env=environment, check=True)


@parametrize_pages(
    lambda page: find_code_blocks(page, "json") and page.name in ("http.md", "graphs.md")
)
def test_the_requests_and_graphs_of_a_page_are_accepted(page, http):
    for text in find_code_blocks(page, "json"):
        if '"graph"' in text:
            response = http.post("/v1/run", content=text)
        elif '"nodes"' in text:
            response = http.post("/v1/run", content=f'{{"graph": {text}, "inputs": [[1]]}}')
        else:
            response = http.post("/v1/ops/minimum", content=text)
        assert response.status_code == 200, response.text


@parametrize_pages(lambda page: "](" in page.read_text())
def test_links_have_existing_targets(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "code", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in titles]
