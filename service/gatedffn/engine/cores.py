"""How the event loop and the CPU kernel share n cores, when the kernel would take them all.

They can take turns: the loop reads every request that has come, and then runs the batch itself on all n. Or they can
overlap, with a lane on n − 1, which is quicker once the loop works for more than 1/n of the time. To overlap on all n
is slower than either, as the kernel's threads wait for the one that shares the loop's core. But a batch that outlasts
the scheduler's slices loses little by that, and must not hold up the loop, so a long one goes to a lane on all n.
"""

from collections.abc import Callable
from time import thread_time

REVIEW_SECONDS = 0.1


class Cores:
    def __init__(self, count: int, use: Callable[[int], None], rest: Callable[[], None]) -> None:
        """`use` sets the number of kernel threads for the thread that calls it, and `rest` ends its idle ones."""
        self.overlap = False
        self._count = self._in_use = count
        self._use, self._rest = use, rest
        self._reviewed = self._loop_clock = 0.0
        self._inline_seconds = self._lane_seconds = 0.0  # of the batches since the review
        self._crowded = False

    def observe(self, began: float, ended: float, inline: bool, crowded: bool) -> None:
        """On the event loop, after a batch. It was `crowded` if it had company, without which nothing can overlap."""
        self._crowded |= crowded
        if inline:
            self._inline_seconds += ended - began
        else:
            self._lane_seconds += ended - began
        if ended - self._reviewed > REVIEW_SECONDS:
            self._review(ended)

    def claim(self, is_short: bool) -> None:
        """On the lane, before a batch."""
        wanted = max(1, self._count - 1) if is_short and self.overlap else self._count
        if wanted != self._in_use:
            self._in_use = wanted
            self._use(wanted)

    def _review(self, now: float) -> None:
        clock = thread_time()
        loop_share = (clock - self._loop_clock - self._inline_seconds) / (now - self._reviewed)
        self.overlap = self._crowded and loop_share > 1 / self._count
        if self._lane_seconds > self._inline_seconds:
            self._rest()  # or the loop's kernel threads would slow the lane's
        self._reviewed, self._loop_clock = now, clock
        self._inline_seconds = self._lane_seconds = 0.0
        self._crowded = False
