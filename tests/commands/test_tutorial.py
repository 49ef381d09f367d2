import re

import pytest
from harness import REPOSITORY


@pytest.mark.slow
@pytest.mark.full
def test_the_tutorials_commands_do_what_it_says(project):
    blocks = re.findall(r"```sh\n(.*?)```", (REPOSITORY / "docs/tutorial.md").read_text(), re.S)
    done = project.run("bash", "-euo", "pipefail", "-c", "".join(blocks))
    assert "The plan: submit 3, keep 1." in done.stdout
    assert re.findall(r"Submitted (\d)", done.stderr) == ["3", "2"]
    made = project.root / "myproject"
    assert (made / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert "2aeed959" in (made / "report.html").read_text()
    assert len(project.json("ls", cwd="myproject")) == 4
