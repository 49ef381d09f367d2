"""Driving `xp top` through Textual's pilot, as a process on the project's host."""

import asyncio
import inspect
import json
import re
import runpy
import sys
import time

from harness import TESTS
from rich.cells import cell_len

from dora_like.dashboard import rounds
from dora_like.dashboard.overview import Wish
from dora_like.programs.project import Project

QUICK = {"PAUSE": 1.0}


def drive(project, scenario, pace=QUICK, **arguments):
    """Run `async def scenario(top, **arguments)`, which must be at the top of its module.
    `pace` replaces constants of `rounds`."""
    command = [inspect.getfile(scenario), scenario.__name__, json.dumps([pace, arguments])]
    return project.run(sys.executable, TESTS / "pilot.py", *command)


class Top:
    def __init__(self, pilot):
        self.pilot = pilot

    def screen(self):
        """As a terminal would get it."""
        strips = self.pilot.app.screen._compositor.render_strips()
        text = "\n".join(strip.text.rstrip() for strip in strips)
        assert not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f]", text), ascii(text)
        assert len({cell_len(strip.text) for strip in strips}) <= 1, text
        return text

    def rows(self):
        """The signatures in the table, from the top."""
        return re.findall(r"(?m)^[ ▸↓][ ●] ([0-9a-f]{8})  ", self.screen())

    async def until(self, condition, what=""):
        deadline = time.monotonic() + 240
        while not condition():
            assert self.pilot.app.is_running
            assert time.monotonic() < deadline, f"waited for {what}:\n{self.screen()}"
            await asyncio.sleep(0.1)

    async def sees(self, *patterns):
        await self.until(lambda: all(re.search(p, self.screen()) for p in patterns), patterns)

    async def lists(self, sigs):
        await self.until(lambda: self.rows() == sigs, sigs)

    async def press(self, *keys):
        """Cancel, retry and tag are refused while the list is being read or arranged."""
        for key in keys:
            if key.lower() in ("c", "r", "t"):
                await self.until(lambda: self.pilot.app.board.is_settled, "the list")
            await self.pilot.press(key)

    async def answer(self, key, text):
        """Open a box, and type in it. A paste is much quicker than the pilot's keys."""
        await self.press(key)
        await self.sees("enter apply")
        self.pilot.app.focused.value = text
        await self.press("enter")
        await self.until(lambda: "enter apply" not in self.screen())

    async def select(self, sig):
        await self.answer("/", f"sig={sig}")
        await self.lists([sig])


async def run(scenario, pace, arguments):
    from dora_like.dashboard.app import Dashboard  # Textual would slow down every test process.

    vars(rounds).update(pace)
    async with Dashboard(Project().registry, Wish()).run_test(size=(80, 24)) as pilot:
        await scenario(Top(pilot), **arguments)
        assert pilot.app.is_running
        await pilot.press("q")
    assert pilot.app.return_code == 0


if __name__ == "__main__":
    path, name, settings = sys.argv[1:]
    asyncio.run(run(runpy.run_path(path)[name], *json.loads(settings)))
