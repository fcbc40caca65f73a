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
    def __init__(self, count: int, use: Callable[[int], None]) -> None:
        """`use` sets the number of kernel threads for the thread that calls it."""
        self.overlap = False
        self._count = self._in_use = count
        self._use = use
        self._crowded = False
        self._reviewed = self._worked = 0.0

    def observe(self, now: float, inline_seconds: float, crowded: bool) -> None:
        """On the event loop, after a batch. It was `crowded` if it had company, without which nothing can overlap."""
        self._crowded |= crowded
        self._worked += inline_seconds  # which was not the loop's own work
        if now - self._reviewed > REVIEW_SECONDS:
            worked = thread_time()
            self.overlap = self._crowded and (worked - self._worked) * self._count > now - self._reviewed
            self._reviewed, self._worked, self._crowded = now, worked, False

    def claim(self, is_short: bool) -> None:
        """On the lane, before a batch."""
        if self._in_use != (wanted := max(1, self._count - (is_short and self.overlap))):
            self._in_use = wanted
            self._use(wanted)
