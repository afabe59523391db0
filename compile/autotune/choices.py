"""The autotuners' results, kept on disk."""

from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

from ait_diffusion.compile import cache
from ait_diffusion.runtime import paths

T = TypeVar("T")


class ChoiceCache:
    """The winner for each problem, on one model of device with one toolchain. Both go by their `repr`."""

    def __init__(self, device_name: str, *toolchain: object) -> None:
        self._folder = paths.cache() / "autotune" / cache.make_key(device_name, toolchain)

    def get(self, problem: object, candidates: Iterable[T]) -> T | None:
        """None if the problem was not tuned, or if its winner is no longer a candidate."""
        try:
            winner = self._file(problem).read_bytes()
        except FileNotFoundError:
            return None
        return next((each for each in candidates if repr(each).encode() == winner), None)

    def put(self, problem: object, winner: object) -> None:
        cache.write_atomically(self._file(problem), repr(winner).encode())

    def _file(self, problem: object) -> Path:
        return self._folder / cache.make_key(problem)
