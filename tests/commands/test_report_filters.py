"""A filter means on the report page what it means in `xp ls`, or gets a message."""

import json
import sys

import pytest
from browser import BIG, chromium, odd_sweep

pytestmark = pytest.mark.slow

COMPLETED = "base base1 big overfit slow diverged exploded"
FAILED = "lucky three killed hostile"
ALL = f"{COMPLETED} {FAILED}"

# `xp ls` once for each filter. Starting Python each time would take most of the test.
EACH_LS = """
import os, sys
from dora_like.cli import ls, main

for number, text in enumerate(sys.argv[1:]):
    if not os.fork():
        for stream in (1, 2):
            os.dup2(os.open(f"{number}.{stream}", os.O_CREAT | os.O_WRONLY), stream)
        os._exit(main(["ls", "g", f"--where={text}", "--json"]))
    print(os.wait()[1], flush=True)
"""


class Refused(str):
    """Both refuse the filter, with these words."""


class OnlyInLs(str):
    """`xp ls` finds these XPs, and the page says that it lacks the key."""


CASES = {
    "lr=0.01,1": "overfit slow diverged exploded",
    " lr == 1e-2 ": "overfit slow",
    "lr!=0.1,1.0": "overfit slow three",
    "lr<.0_5": "overfit slow three",
    "lr~e-05": "three",
    "lr=0x1": "",
    "seed=\uff11": "base1 slow exploded",
    f"seed={BIG}": "big",
    f"seed={BIG - 1}": "",
    f"tokens>{BIG + 2}": "base big overfit slow",
    "epochs=4": ALL,
    "optim.name=adam": ALL,
    "optim.name=ADAM": "",
    "text=two words": "three",
    "text='two words',x": "three",
    "text=": f"{COMPLETED} lucky killed",
    "text~</SCRIPT><img": "hostile",
    "amp=true": "lucky",
    "amp=1": "",
    "layers=[1,2,3]": "three",
    "init=a,b": "killed",
    "init!=null": "killed",
    "reason~cuda": "lucky",
    "reason~exit status 1": "killed",
    "name~lr=0.01 seed=1": "slow",
    "state=failed,timeout": FAILED,
    "xp.state=failed": "",
    "valid.loss:min<0.2": "overfit",
    "metrics.valid.loss:max>=2": "diverged exploded hostile",
    "valid.loss<inf": "base base1 big overfit slow lucky hostile",
    "valid.loss=nan": "diverged",
    "valid.loss=inf,none": "exploded three killed",
    "valid.loss~0.53125": "big",
    "grad:min=null": ALL,
    "phase=slow": "slow",
    "__proto__>1": f"{COMPLETED} lucky hostile",
    "steps=7": ALL,  # The argument, which hides the fact.
    "xp.steps=0": "three killed",
    "attempts>1": "slow",
    "gpu_hours>3": "slow",
    "commit=abcd": "",
    "tags=paper": "base",
    "tags=table <i>2</i>,paper-old": "base slow",
    "tags!=": "base slow",
    "note~</script>": "big",
    "grids=g": ALL,
    "started>2026-03-01 08:06": FAILED,
    "ended<=2026-03-01": ALL,
    "ended<2027": ALL,
    "ended=2026-03": ALL,
    "ended>2026-03-01 09": "",
    "ended<=2026-03-01T09:03": "base base1 big overfit",
    "ended=2026-03-01 09:04": "slow",
    "disk>1kB": OnlyInLs(ALL),
    "ended>2026-02-30": Refused("needs a date"),
    "lr<small": Refused("needs a number"),
    "lr<0.1 seed=1": Refused("needs a number"),
    "phase:min<1": Refused("phase is not a number in any XP here, so it has no min"),
    "phase:max=slow": Refused("phase is not a number in any XP here, so it has no max"),
    "phase<1": Refused("phase is not a number in any XP here. Filter it with"),
    "amp>0": Refused("amp is not a number"),
    "grad<1": "",  # NaN is a number, which is under nothing.
    "peak_memory>1": "",  # Only gaps.
    "lr=<0.1": Refused("write <= and not =<"),
    "state=fialed": Refused("there is no state FIALED"),
    "loss<1": Refused("Did you mean valid.loss?"),
    "constructor=1": Refused("key or metric constructor"),
    "=3": Refused("one of = != < <= > >= ~"),
}


@pytest.mark.full
def test_one_table_of_filters_holds_for_ls_and_for_the_page(project):
    _, sigs = odd_sweep(project)
    project.env["TZ"] = "JST-9"  # The reader is in another zone, and means the page's times.
    codes = project.run(sys.executable, "-c", EACH_LS, *CASES).stdout.split()
    with chromium() as opened:
        report = opened(project.json("report", "g")["path"], sigs, timezone_id="America/Lima")
        report.stop_drawing()
        for number, (text, wanted) in enumerate(CASES.items()):
            listed, said = ((project.root / f"{number}.{fd}").read_text() for fd in (1, 2))
            report.filter(text)
            message = report.text("#message")
            if isinstance(wanted, Refused):
                assert codes[number] != "0" and wanted in said, text
                assert message.startswith("Not applied") and wanted in message, text
            else:
                in_ls = report.named(row["sig"] for row in json.loads(listed))
                assert in_ls == wanted, text
                if isinstance(wanted, OnlyInLs):
                    assert "this page has no key" in message, text
                else:
                    assert report.rows() == in_ls, text
                    assert message == ("" if in_ls else "No XP matches."), text
            report.reset()

        report.filter("lr<0.1")
        report.filter("seed=1")
        assert report.rows() == "slow"
        report.unfilter()
        report.filter("lr=0.01 seed=1")
        assert "press Enter after each" in report.text("#message")
        report.unfilter()
        report.page.fill("#filter", "Cuda")  # With no Enter.
        report.page.wait_for_selector("#message:has-text('is not a filter of xp ls')")
        assert report.rows() == "lucky"
