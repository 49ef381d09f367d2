"""The report page, used in a real browser."""

import json
import math
import random
import re
from functools import partial
from itertools import accumulate, product
from pathlib import Path

import pytest
from bench.results import add_history, add_job, add_xp, new_registry
from browser import BIG, LONG, chromium, odd_sweep
from harness import Project, wait_until
from numpy import interp
from sweeps import HOSTILE, NAN, misleading_sweep

from dora_like.console import printable
from dora_like.early_stop import rungs
from dora_like.registry import records
from dora_like.registry.attempts import Outcome
from dora_like.report.curves import along, mean_curve
from dora_like.report.entries import load

pytestmark = pytest.mark.slow

OVERLAPS = """(labels) => labels.map((label) => label.getBoundingClientRect()).flatMap((a, i, all) =>
  all.slice(0, i).filter((b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom))"""  # noqa: E501
CONTROLS = """() => [...document.querySelectorAll("main :is(button, input, select, summary)")]
  .filter((one) => one.checkVisibility() && !one.closest(".modebar"))"""


def page_of(project, *args):
    return project.json("report", *args, "-o", "out/report.html")["path"]


def markdown_rows(project, *args):
    """The cells of `xp ls`, each by heading, with a star where the page has one."""
    lines = project.xp("ls", *args, "--markdown").stdout.replace(" (unfinished)", "*").splitlines()
    head, _, *rows = (
        [re.sub(r"\\(.)", r"\1", cell) for cell in line[2:-2].split(" | ")] for line in lines
    )
    return [dict(zip(head, row, strict=True)) for row in rows]


def assert_same_cells(on_page, in_ls):
    """The page cuts long cells."""
    assert len(on_page) == len(in_ls)
    for ours, theirs in zip(on_page, in_ls, strict=True):
        short = {key: text for key, text in theirs.items() if len(text) <= 40}
        assert {key: ours[key] for key in short} == short


def test_the_page_shows_what_ls_does_and_keeps_text_as_text(project):
    registry, sigs = odd_sweep(project)
    with chromium() as opened:
        asked = ["g", "--sort", "gpu_hours", "--reverse"]
        report = opened(page_of(project, *asked), sigs)
        page, table = report.page, report.table()
        assert_same_cells(table, markdown_rows(project, *asked))
        assert (report.rows()[:4], page.title()) == ("slow", "g")
        assert {"nan", "inf"} < {row["valid.loss"] for row in table}
        assert str(BIG) in [row["seed"] for row in table]
        assert page.locator("main :is(img, script, a[href], i), table b").count() == 0
        best = report.text("#best")
        assert best.startswith(f"Best valid.loss (lowest)\n0.4\n{sigs['base']}")
        assert f"Unfinished: 0.3*, by {sigs['lucky']} FAILED RuntimeError" in best
        assert report.text("#cost").endswith("24\n33% in failed attempts")

        # Diverged XPs are drawn, and every label can be read.
        assert report.lines("#parallel") == set(sigs)
        for chart in ("#parallel", "#curves"):
            assert report.lines(chart, "diverged") == {"diverged", "exploded"}
        assert report.lines("#parallel", "unfinished") == {"lucky", "hostile"}
        labels = page.locator("#parallel :is(.annotation-text, .xtick text)")
        wanted = {"nan", "inf", "(none)", f"{BIG:,}", "…clean/…", "…noisy/…"}
        assert wanted < set(labels.all_text_contents()) and not labels.evaluate_all(OVERLAPS)

        failures = page.locator(".failure").all_text_contents()
        [three], [killed] = ([f for f in failures if sigs[n] in f] for n in ("three", "killed"))
        assert "status 3" in three and "memory" not in three
        assert "status 137" in killed and "out of memory" in killed
        assert f"why {printable(HOSTILE)}" in failures[3] and "logged =1+1|</s" in failures[3]
        report.filter("amp=true")
        assert page.locator(".failure").count() == 1 and "CUDA" in report.text("#failures")
        report.unfilter()

        # The direction belongs to each metric.
        page.select_option("#metric", "valid.acc")
        assert report.text("#best").startswith("Best valid.acc (highest)\n0.7143")
        page.select_option("#metric", "grad")
        assert "No XP has a number" in report.text("#best")
        page.select_option("#metric", "foo")
        assert report.text("#best").startswith(f"Lowest foo\n-0.8\n{sigs['slow']}")
        page.select_option("#better", "max")
        assert report.text("#best").startswith("Best foo (highest)\n-0.4")
        page.select_option("#metric", "valid.loss")
        page.select_option("#value", "min")
        assert report.text("#best").startswith("Best valid.loss:min (lowest)\n0.1")
        assert report.lines("#parallel", "diverged") == {"diverged", "exploded"}
        report.stop_drawing()
        page.select_option("#metric", "valid.acc")
        assert report.text("#best").startswith("Best valid.acc:max (highest)\n0.9091")
        page.click("#xps th button:text-is('valid.acc:max')")
        page.click("#xps th button:text-is('valid.acc:max')")
        assert_same_cells(report.table(), markdown_rows(project, "g", "-s", "valid.acc", "--best"))
        assert [row["valid.acc:max"] for row in report.table()[1:9:7]] == [
            "0.7692*",
            "0.5128 (diverged)",
        ]
        page.select_option("#value", "last")
        for flags in ([], ["--reverse"]):
            page.click("#xps th button:text-is('valid.loss')")
            in_ls = project.json("ls", "g", "--sort", "valid.loss", *flags)
            assert report.rows() == report.named(row["sig"] for row in in_ls)
        page.click("#xps th button:text-is('tags')")
        in_ls = project.json("ls", "g", "--sort", "tags", "--top", "2")
        assert report.rows().startswith(report.named(row["sig"] for row in in_ls))

        # --best puts the highest accuracy first, and no curve can be drawn over text.
        asked = ["g", "--sort", "valid.acc", "--best"]
        made = project.xp("report", *asked, "--x", "phase")
        assert "no curve can be drawn over it" in made.stderr
        report = opened(project.root / "report.html", sigs)
        assert report.rows().startswith("overfit lucky base")
        assert report.text("#best").startswith("Best valid.acc:max (highest)\n0.9091")
        assert "9 XPs with no phase cannot be drawn" in report.text("#curves-note")
        assert "Nothing to show" in report.page.text_content("#curves")

        worst_first = ["g", "--sort", "valid.loss", "--reverse", "--top", "3"]
        rule = rungs.StopRule("foo", "max")
        rungs.write_brackets(registry, "g", [rungs.Bracket(rule, list(sigs.values()))])
        report = opened(page_of(project, *worst_first), sigs)
        assert report.rows() == "hostile slow overfit"
        assert report.text("#best").startswith("Best valid.loss (lowest) of these 3\n0.7")
        assert "first 3 of 11 XPs: --top left out 8" in report.text("#left-out")
        assert report.text("#total") == "XPs\n11\n7 completed, 4 failed"
        assert "\n24\n" in report.text("#cost") and sigs["killed"] in report.text("#failures")
        assert LONG.format("noisy") not in report.page.content()
        report.stop_drawing()
        report.page.select_option("#metric", "foo")
        assert report.text("#best").startswith("Best foo (highest)")
        report.filter("lr<0.1")
        assert "cover only these 3" in report.text("#left-out")
        assert report.text("#total").startswith("XPs\n2\n")

        # The lowest value of one metric was asked for, and not that of another.
        file = page_of(project, "g", "--sort", "valid.loss", "--best", "--metric", "valid.acc")
        assert '"opening":{"metric":"valid.acc","value":"last"' in Path(file).read_text()

        # An order alone does not say which end is the best.
        file = page_of(project, sigs["base"], "--sort", "rate", "--reverse")
        data = json.loads(re.search('application/json">(.*?)</script>', Path(file).read_text())[1])
        assert data["directions"][data["metrics"].index("rate")] == ""

        # No metrics, and a damaged XP.
        Path(registry.own_file(sigs["killed"], "config.json")).write_text("{")
        report = opened(page_of(project, sigs["three"], sigs["killed"]), sigs)
        assert report.rows() == "three killed" and "DAMAGED" in report.text("#failures")
        assert report.page.is_hidden("#searches") and report.page.is_hidden("#metric")


@pytest.mark.full
def test_choosing_copying_and_going_back_with_keyboard_mouse_and_finger(project):
    _, sigs = odd_sweep(project)
    file = page_of(project, "g", "--sort", "valid.loss")
    with chromium() as opened:
        report = opened(file, sigs, permissions=["clipboard-read", "clipboard-write"])
        page, keys = report.page, report.page.keyboard
        page.evaluate("addEventListener('focusin', ({ target }) => (target.reached = true))")
        for _ in range(page.evaluate(f"({CONTROLS})().length") + 30):
            keys.press("Tab")
        assert page.evaluate(f"({CONTROLS})().filter((one) => !one.reached)") == []
        page.focus(f"#choose-{sigs['base']}")
        for key in ("Space", "ArrowDown", "Space", "Tab", "Enter"):
            keys.press(key)
        copied = wait_until(lambda: page.evaluate("navigator.clipboard.readText()"))
        assert copied == project.info(sigs["big"])["command"]
        compared = {row.pop("key"): list(row.values()) for row in report.table("#compared")}
        assert compared["seed"] == ["0", str(BIG)] and "lr" not in compared

        page.check("#log")
        ticks = list(map(float, page.locator("#bands .ytick").all_text_contents()))
        assert ticks == sorted(ticks) and ticks[0] < 0.6  # And not 3, 4 ... 9, 1, 2.
        page.select_option("#metric", "valid.acc")
        page.select_option("#theme", "dark")
        report.filter("state=completed")
        report.filter("lr<x")

        def seen():
            values = [page.input_value(f"#{name}") for name in ("metric", "better", "filter")]
            paper = page.eval_on_selector("section", "(one) => getComputedStyle(one).background")
            drawn = page.eval_on_selector("#curves", "(chart) => chart.layout.yaxis.type")
            return report.rows(), report.lines("#curves"), values, paper[:15], drawn

        rows, values = "base big base1 overfit slow exploded diverged", ["valid.acc", "max", "lr<x"]
        assert seen() == (rows, {"base", "big"}, values, "rgb(24, 29, 39)", "log")
        before = seen()
        page.goto("about:blank")
        page.go_back()
        assert seen() == before and page.is_checked("#log")
        page.goto(page.url.partition("#")[0] + '#metric="gone"&chosen=["abcd"]&sort=null&over=[')
        page.wait_for_selector("#comparing", state="hidden")
        assert report.rows().startswith("lucky base")

        page.locator("#parallel").scroll_into_view_if_needed()
        nan, inf = (
            page.locator(f"#parallel text:text-is('{n}')").bounding_box() for n in ("nan", "inf")
        )
        page.mouse.move(nan["x"] - 30, nan["y"] - 4)
        page.mouse.down()
        page.mouse.move(inf["x"] + 40, inf["y"] + inf["height"], steps=4)
        page.mouse.up()
        page.check("#only")
        assert report.rows() == "exploded diverged"

        size = {"width": 390, "height": 700}
        phone = opened(
            file, viewport=size, is_mobile=True, has_touch=True, color_scheme="dark"
        ).page
        assert phone.evaluate("document.documentElement.scrollWidth") == 390
        assert phone.get_attribute("html", "data-theme") == "dark"
        for chart in ("#curves", "#parallel"):
            assert_a_swipe_scrolls(phone, chart)


def assert_a_swipe_scrolls(phone, chart):
    """It is tried again, since a slow machine may take one for a long press."""
    send = partial(phone.context.new_cdp_session(phone).send, "Input.dispatchTouchEvent")
    top = phone.eval_on_selector(chart, "(one) => (one.scrollIntoView(), scrollY)")

    def swipe():
        for kind, y in (("Start", 250), ("Move", 200), ("Move", 150), ("Move", 100)):
            send({"type": f"touch{kind}", "touchPoints": [{"x": 200, "y": y}]})
        send({"type": "touchCancel", "touchPoints": []})
        return phone.evaluate("scrollY") > top + 50

    wait_until(swipe)


def assert_same_bands(report, project, *args):
    drawn, bands = report.traces("#bands", "mean"), report.traces("#bands", "band")
    plotted = project.json("plot", *args, "--mean_over", "seed", "--sort", "valid.loss")
    plotted = [mean for mean in plotted if mean["steps"]]
    assert len(drawn) == len(plotted)
    for line, band, wanted in zip(drawn[::-1], bands[::-1], plotted, strict=True):
        means, stds = (
            dict(zip(wanted["steps"], wanted[k], strict=True)) for k in ("values", "std")
        )
        assert line["y"][:-1] == pytest.approx([means[x] for x in line["x"][:-1]], abs=1e-5)
        edges = [(x, y) for x, y in zip(band["x"], band["y"], strict=True) if x is not None]
        assert {x for x, _ in edges} == {x for x in line["x"][:-1] if stds[x] is not None}
        spreads = [abs(y - means[x]) for x, y in edges]
        assert spreads == pytest.approx([stds[x] for x, _ in edges], abs=1e-4)


def test_the_means_are_those_of_ls_and_plot(project):
    registry, sigs = odd_sweep(project)
    chance, long = random.Random(0), []
    for seed, (rows, every) in enumerate([(1600, 3), (1900, 3), (1550, 6), (40, 30)]):
        long.append(add_xp(registry, {"lr": 7, "seed": seed}))
        losses = [NAN if (seed, n) == (0, 900) else chance.random() for n in range(rows)]
        lines = [{"valid": {"loss": x}, "xp.step": n * every} for n, x in enumerate(losses)]
        add_history(registry, long[-1], list(map(json.dumps, lines)))
    add_job(registry, {sig: [Outcome("completed")] for sig in long})
    with chromium() as opened:
        report = opened(page_of(project, "g", "--sort", "valid.loss"), sigs)
        asked = ["g", "--sort", "valid.loss", "--mean_over", "seed"]
        asked += ["--columns", "valid.acc,grad,foo,<b>m</b>,rate"]
        assert_same_cells(report.table("#means"), markdown_rows(project, *asked))
        assert "2 diverged" in report.text("#means") and "0.1 ± 0" in report.text("#means")
        note = report.text("#means-note")
        assert "leave out 4 unfinished" in note and "1 shorter" in note and "dotted" in note
        [of_all] = report.traces("#bands", "mean of all")  # One seed has only three steps.
        assert of_all["y"][2:4] == [pytest.approx(1.6 / 3), None]
        assert_same_bands(report, project, "g")
        report.filter(f"seed!={BIG}")
        assert_same_bands(report, project, "g", "--where", f"seed!={BIG}")
        report.page.check("#over input[value=lr]")
        in_ls = markdown_rows(project, *asked, "--mean_over", "lr", "--where", f"seed!={BIG}")
        assert_same_cells(report.table("#means"), in_ls)

        # A lucky seed, a crashed one and a stopped one must not sway the order either.
        other = Project(project.scratch / "other")
        misled, _ = misleading_sweep(other)
        # Nor must a seed whose accuracy is the best of all, but whose loss is NaN.
        both = [add_xp(misled, {"lr": 3.0, "seed": seed}) for seed in (0, 1)]
        for sig, loss in zip(both, (0.1, NAN), strict=True):
            add_history(misled, sig, [json.dumps({"loss": loss, "acc": 0.99, "foo": 0.99})])
        add_job(misled, {sig: [Outcome("completed")] for sig in both})
        asked = ["--sort", "acc", "--best"]
        in_ls = markdown_rows(other, *asked, "--mean_over", "seed", "-c", "loss,foo")
        assert [row["lr"] for row in in_ls] == ["0.1", "0.2", "3.0", "1.0", "2.0", "0.3"]
        assert_same_cells(opened(page_of(other, *asked)).table("#means"), in_ls)

        # Thinning keeps the spikes of long curves, which must not sway their mean.
        report = opened(page_of(project, *long))
        [line] = report.traces("#bands", "mean")
        band = mean_curve([along(entry)["valid.loss"] for entry in load(registry, long)])
        for x, y in zip(line["x"][:-1], line["y"], strict=False):
            wanted = interp(x, band.steps, band.means)
            assert math.isnan(wanted) if y is None else y == pytest.approx(wanted, rel=1e-4), x
        assert 100 < len(line["x"]) < 1500 and line["x"][-2] == 1549 * 6


def test_means_group_extended_xps_and_config_groups_as_ls_does(project):
    registry = new_registry(project.root)

    def add(values):
        sig = add_xp(registry, values, {"seed": 0, "epochs": 1, "batch": len(values["model"])})
        config = records.read_config(registry, sig)
        config.groups = {"model": config.values.pop("model")}  # It sets `batch`.
        Path(registry.own_file(sig, "config.json")).write_bytes(config.encode())
        add_history(registry, sig, [json.dumps({"loss": int(sig, 16) % 997 / 10})])
        add_job(registry, {sig: [Outcome("completed")]})
        return sig

    for model, seed in product(["big", "small"], [0, 1]):
        parent = add({"model": model, "seed": seed})
        add({"model": model, "seed": seed, "epochs": 2, "xp.extends": parent})
    with chromium() as opened:
        report = opened(page_of(project))
        report.stop_drawing()
        for over, count in (("seed", "2"), ("seed,model", "4")):
            report.page.check(f"#over input[value={over.split(',')[-1]}]")
            in_ls = markdown_rows(project, "--sort", "loss", "--mean_over", over)
            assert report.table("#means") == in_ls and {row["count"] for row in in_ls} == {count}


@pytest.mark.full
def test_a_search_shows_its_best_value_over_time(project):
    project.train().grid("""
        launcher.search({"lr": [1.0, 2.0, 3.0, 4.0]}, metric="train.loss", mode="max",
                        trials=4, parallel=1, seed=0)
    """)
    ranked = project.finish("--sort", "train.loss", "--best")  # The search's mode beats the name.
    assert ranked[0]["metrics"]["train.loss"] == 4.5
    rows = project.json("ls", "g", "--sort", "ended")
    values = [row["metrics"]["train.loss"] for row in rows]
    with chromium() as opened:
        report = opened(page_of(project, "g"))
        [best] = report.traces("#searches .chart", "best so far")
        assert sorted(values) == [1.5, 2.5, 3.5, 4.5]
        assert best["y"] == list(accumulate(values, max)) and best["x"] == sorted(best["x"])
        assert "4 of 4 trials" in report.text("#searches")
        assert report.text("#best").startswith("Best train.loss (highest)\n4.5")
