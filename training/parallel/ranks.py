"""The processes that train one run. This is one alone; mesh.py has several."""

from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")


class Ranks:
    is_main = True
    world_size = 1
    data_rank, data_size = 0, 1  # among the processes that take different rows
    seed_offset = 0  # processes with the same number draw the same random numbers
    layout: dict[str, int] = {}
    host_group: Any = None  # for work in the background

    def run_on_main(self, function: Callable[[], Result]) -> Result:
        """The main process calls it while the others wait, and all get its result."""
        return function()

    def any_of(self, *flags: bool) -> list[bool]:
        """Whether each flag is set in any process, so that all take the same turn."""
        return list(flags)

    def gather(self, own: Result) -> list[Result]:
        """Every process's, in order, for each of them."""
        return [own]

    def all_report(self, failure: str) -> bool:
        """Whether every process has met this same failure, so that all can start again together."""
        return True

    def share_of(self, step: int, rows: int) -> tuple[int, int]:
        """The first of this process's rows in a step, and their number."""
        return step * rows + self.data_rank * rows // self.data_size, rows // self.data_size

    def leave(self) -> None:
        """The last thing that a process does."""
