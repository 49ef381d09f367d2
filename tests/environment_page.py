"""Writes docs/environment.md from dora_like/env.py: `python tests/environment_page.py`."""

from pathlib import Path

from dora_like import env

PAGE = Path(__file__).resolve().parent.parent / "docs/environment.md"
TEMPLATE = """\
# Environment variables

<!-- Generated from dora_like/env.py by `python tests/environment_page.py`. -->

An empty variable counts as unset. A `flag` is 1, true, yes or on, or their opposites, in any case.
`names` are separated by commas. [distributed.md](distributed.md) lists the variables that give a
process its rank, and those that go to other hosts.

| variable | type | default | meaning |
| --- | --- | --- | --- |
{public}

## Set by `xp`

These are for its own processes. Do not set them.

| variable | meaning |
| --- | --- |
{internal}
"""


def row(variable):
    if variable.internal:
        return f"| `{variable.name}` | {variable.help} |"
    default = "" if variable.default in ("", []) else f"`{variable.default}`"
    alias = f" Dora's `{variable.alias}` works too." if variable.alias else ""
    return f"| `{variable.name}` | {variable.parse.__name__} | {default} | {variable.help}{alias} |"


def render():
    public = "\n".join(row(variable) for variable in env.ALL if not variable.internal)
    internal = "\n".join(row(variable) for variable in env.ALL if variable.internal)
    return TEMPLATE.format(public=public, internal=internal)


if __name__ == "__main__":
    PAGE.write_text(render())
