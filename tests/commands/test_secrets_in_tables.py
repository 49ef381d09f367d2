"""Tables to paste and plot files hold no secret."""

import pytest

TRAIN = """
import argparse, os
from dora_like import argparse_main, get_xp

parser = argparse.ArgumentParser()
for name in "seed api_key hf_token".split():
    parser.add_argument("--" + name)
parser.add_argument("--password", default=os.environ["PASSWORD"])


@argparse_main(parser, exclude=["hf_token"])
def main():
    get_xp().link.push_metrics({"loss": 1})
"""


@pytest.mark.slow
def test_tables_and_plots_hide_secrets_and_still_group_by_them(project):
    project.train(TRAIN).env["PASSWORD"] = "madeUPdefault"
    project.grid("""
        for seed, key in (1, "madeUPone"), (2, "madeUPone"), (1, "madeUPtwo"):
            launcher(seed=seed, api_key=key, hf_token="madeUPexcluded")
    """)
    first = project.outputs / "xps" / project.finish()[0]["sig"] / ".xp"
    for name, now, earlier in (
        ("config.json", '"password": null', '"password": "madeUPrecorded"'),
        ("record.json", '"basis": "', '"basis": "earlier'),
    ):
        text = (first / name).read_text()
        assert now in text
        (first / name).write_text(text.replace(now, earlier))
    assert [row["count"] for row in project.json("ls", "g", "--mean_over", "seed")] == [2, 1]
    means = project.xp("ls", "g", "--mean_over", "seed", "--csv").stdout.splitlines()
    assert [line.split(",")[:2] for line in means[1:]] == [["<hidden>", "2"], ["<hidden 2>", "1"]]
    for flag in "--markdown", "--latex":
        table = project.xp("ls", flag, "-c", "name,api_key,hf_token,password").stdout
        assert "hidden" in table and "madeUP" not in table
    project.xp("plot", "-o", "plot.svg")
    drawn = (project.root / "plot.svg").read_text()
    assert "hidden" in drawn and "madeUP" not in drawn
