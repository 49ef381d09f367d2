import re
from dataclasses import fields

import pytest
import reference_pages
from harness import REPOSITORY

import dora_like

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


def test_the_generated_pages_are_current():
    for path, text in reference_pages.pages():
        assert path.read_text() == text, "run `python tests/reference_pages.py`"


def test_every_public_name_and_setting_is_described():
    api, slurm = ((REPOSITORY / "docs" / name).read_text() for name in ("api.md", "slurm.md"))
    for name in dora_like.__all__:
        assert getattr(dora_like, name) and re.search(rf"`{name}[`(]", api), name
    for page, kind in [(api, "DoraConfig"), (api, "ShepConfig"), (slurm, "SlurmConfig")]:
        assert [f.name for f in fields(getattr(dora_like, kind)) if f"`{f.name}`" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
