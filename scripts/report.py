"""A JSON file that is written again after each result, so a run that is cut short keeps what it had."""

import json
import threading
import time
from pathlib import Path
from typing import Any

import click


class Report:
    def __init__(self, path: Path, resume: bool = False) -> None:
        """With `resume`, what an earlier run wrote there stays until a result of the same name comes."""
        self._path, self._start, self._lock = path, time.monotonic(), threading.Lock()
        self._results: dict[str, Any] = {"finished_at_s": {}}
        if resume and path.exists():
            self._results = json.loads(path.read_text())
        path.parent.mkdir(parents=True, exist_ok=True)

    def add(self, name: str, result: Any) -> None:
        with self._lock:
            self._results[name] = result
            self._results["finished_at_s"][name] = round(time.monotonic() - self._start, 1)
            self._path.write_text(json.dumps(self._results, indent=2))
            click.echo(f"{self._results['finished_at_s'][name]:5} s  {name}: {json.dumps(result)}")
