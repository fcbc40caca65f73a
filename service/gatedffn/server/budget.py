"""--max-memory: one budget for the open requests of all workers."""

from gatedffn import metrics
from gatedffn.errors import OverloadedError, TooLargeError
from gatedffn.settings import format_size

SMALL_SHARE = 1 / 256  # a request up to this may use the reserve, so that large ones cannot lock it out
RESERVE_SHARE = 1 / 16


class Budget:
    """A worker writes its own total before it reads the others', so two of them cannot both take the last of it."""

    def __init__(self, limit: int, table: metrics.Table, index: int) -> None:
        self.limit = limit
        self.small = int(limit * SMALL_SHARE)
        self._unreserved = int(limit * (1 - RESERVE_SHARE))
        self._held, self._index = table.of_workers(metrics.HELD_BYTES), index

    def held(self) -> float:
        return sum(self._held)

    def give_back(self, charge: int) -> None:
        self._held[self._index] -= charge

    def change(self, old: int, new: int) -> None:
        """Changes one request's charge, or raises and leaves it."""
        self._held[self._index] += new - old
        ceiling = self.limit if new <= self.small else self._unreserved
        if new > old and sum(self._held) > ceiling:
            self._held[self._index] -= new - old
            if new > ceiling:
                raise TooLargeError(
                    f"this request needs {format_size(new)} of memory, but --max-memory is {format_size(self.limit)}, "
                    f"of which one may take {format_size(ceiling)}; split it"
                )
            raise OverloadedError(
                f"open requests hold the server's {format_size(self.limit)} of memory; try again shortly"
            )
