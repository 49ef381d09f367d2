"""Small Hydra projects for tests that run in process."""

import textwrap
from pathlib import Path

from dora_like.programs.hydra.compose import App
from dora_like.programs.hydra.schema import HydraSchema

PROJECTS = Path(__file__).resolve().parent / "fixtures" / "hydra_projects"


def schema_in(folder, config_name="config", version_base="1.3"):
    return HydraSchema(App("train", config_name, folder and str(folder), version_base))


def fixture_schema(name):
    return schema_in(PROJECTS / name / "conf", version_base="1.1")


class Conf:
    """A config folder. `write(config="a: 1", db__mysql="...")` writes db/mysql.yaml too."""

    def __init__(self, folder):
        self.folder = folder / "conf"
        self.schema = schema_in(self.folder)

    def write(self, **files):
        for name, text in files.items():
            path = self.folder / f"{name.replace('__', '/')}.yaml"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(textwrap.dedent(text))
        self.schema.refresh()
        return self.schema
