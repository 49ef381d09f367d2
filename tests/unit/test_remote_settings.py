"""A remote's settings, and the marks in its output."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dora_like import XPError
from dora_like.remote import script, settings
from dora_like.remote.session import Stream


@pytest.fixture
def find(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "dora_like").mkdir()

    def find(project, personal="", name="big"):
        (tmp_path / "pyproject.toml").write_text(f"[tool.xp.remotes.big]\n{project}")
        settings.personal_file().write_text(personal)
        return settings.find(name, tmp_path)

    return find


def test_personal_values_beat_the_projects_key_by_key(find, tmp_path):
    project = 'dir = "a"\nsetup = ["x"]\nslurm = { partition = "gpu", account = "lab" }'
    personal = f"""
        remotes.big = {{ host = "me@there", dir = "b", slurm = {{ account = "mine" }} }}
        projects."{tmp_path}".remotes.big.dir = "c"
        projects."{tmp_path.parent}".remotes.big.dir = "outer"
        projects."/another".remotes.big.dir = "d"
    """
    slurm = {"partition": "gpu", "account": "mine"}
    assert find(project, personal) == settings.Remote("big", "me@there", "c", ["x"], slurm)
    assert find(project).host == "big"
    for wrong in ('projects."/a".remote.big.dir = "d"', 'projects.myproj.remotes.big.dir = "d"'):
        with pytest.raises(XPError, match="cannot read the project"):
            find(project, wrong)


@pytest.mark.parametrize(
    ("project", "name", "message"),
    [
        ('dir = "a"', "bog", "Did you mean big"),
        ("", "big", "needs a folder"),
        ('dir = "a"\nhots = "b"', "big", "Did you mean host"),
        ('dir = "a"\nhost = "-v"', "big", "must be what follows `ssh`"),
        ('dir = "a"\nsetup = "one line"', "big", "must be a list"),
        ('dir = "a"\nslurm = { partiton = "b" }', "big", "Did you mean partition"),
        ('[tool.xp.remotes.local]\ndir = "a"', "local", "cannot be named"),
    ],
)
def test_a_wrong_setting_is_named(find, project, name, message):
    with pytest.raises(XPError, match=message):
        find(project, name=name)


@pytest.mark.slow
@given(st.lists(st.sampled_from([b"\x1e", b"\x1f", b"tok", b"x"])).map(b"".join), st.integers(1, 9))
def test_output_is_whole_wherever_the_network_cuts_it(output, size):
    begin, asks, end = (script.mark("token", event) for event in ("begin", "input", "end"))
    data, shown = b"banner" + begin + output + asks + output + end + b"file" + begin, bytearray()
    stream = Stream(script.mark_start("token"), shown.extend)
    for start in range(0, len(data), size):
        stream.feed(data[start : start + size])
    assert (stream.before, shown, stream.after) == (b"banner", output * 2, b"file" + begin)
    assert list(stream.events) == ["begin", "input", "end"]
