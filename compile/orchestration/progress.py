"""A build's stages, on stderr: live lines on a terminal, and a line per stage anywhere else."""

import sys
import time
from collections.abc import Callable
from typing import Self

from rich.console import Console
from rich.progress import Progress as Display
from rich.progress import SpinnerColumn, TaskID, TextColumn, TimeElapsedColumn

from ait_diffusion.runtime.bundle.manifest import Verification
from ait_diffusion.runtime.errors import AitDiffusionError

Report = Callable[[str], None]  # Shows the current stage to the user.


class Progress:
    def __init__(self) -> None:
        self._start = time.monotonic()
        self._live = sys.stderr.isatty()
        columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
        self._display = Display(
            *columns, console=Console(stderr=True), transient=True, disable=not self._live
        )
        self._tasks: dict[str, TaskID] = {}

    def say(self, text: str) -> None:
        line = f"[{time.monotonic() - self._start:4.0f} s] {text}"
        self._display.console.print(line, markup=False, highlight=False, soft_wrap=True)

    def warn(self, next_step: str, error: AitDiffusionError) -> None:
        """Show a failure that the build has a way around."""
        self.say(f"warning: {next_step}, because {error}")

    def line(self, title: str) -> Report:
        """A function that shows the stage of `title`. A stage may end in a count, as in "tuning: 3/90"."""
        if title not in self._tasks:  # A second attempt goes on in the same line.
            self._tasks[title] = self._display.add_task(title)
        task = self._tasks[title]
        last = ""

        def report(stage: str) -> None:
            nonlocal last
            self._display.update(task, description=f"{title}: {stage}")
            previous, last = last, stage.partition(":")[0]
            if not self._live and last != previous:
                self.say(f"{title}: {stage}")

        return report

    def finish(self, title: str, results: list[Verification]) -> None:
        self._display.remove_task(self._tasks.pop(title))
        worst = max((result.error for result in results), default=None)
        self.say(f"{title}: done, " + ("not verified" if worst is None else f"relative error {worst:.1e}"))

    def __enter__(self) -> Self:
        if self._live:
            self._display.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._display.stop()
