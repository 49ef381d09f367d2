import re
from dataclasses import fields

from harness import REPOSITORY, TESTS

from dora_like import ElasticConfig, env
from dora_like.elastic.launchers import FORWARDED


def test_every_xp_variable_in_the_source_is_declared():
    source = "".join(path.read_text() for path in (REPOSITORY / "dora_like").rglob("*.py"))
    assert set(re.findall(r"\bXP_[A-Z_]+\b", source)) == {variable.name for variable in env.ALL}


def test_page_shows_the_tested_recipes_every_setting_and_every_forwarded_variable():
    page = (REPOSITORY / "docs/distributed.md").read_text()
    recipes = [path.read_text() for path in (TESTS / "fixtures/recipes").glob("*.py")]
    names = [*FORWARDED, *(field.name for field in fields(ElasticConfig))]
    assert len(recipes) == 3
    assert [text for text in (*recipes, *(f"`{n}`" for n in names)) if text not in page] == []
