import pytest

from gatedffn import cores


@pytest.mark.parametrize(
    ("count", "loop_seconds", "inline_seconds", "crowded", "is_short", "threads"),
    [
        (2, 0.6, 0, True, True, 1),
        (2, 0.4, 0, True, True, 2),
        (8, 0.2, 0, True, True, 7),
        (1, 1.1, 0, True, True, 1),
        (2, 0.9, 0.5, True, True, 2),  # most of that was the kernel
        (2, 0.9, 0, False, True, 2),  # one client
        (2, 0.9, 0, True, False, 2),
    ],
)
def test_a_short_batch_leaves_a_core_to_a_busy_loop_until_the_load_ends(
    count, loop_seconds, inline_seconds, crowded, is_short, threads, monkeypatch
):
    used = [count]
    sharing = cores.Cores(count, used.append)
    monkeypatch.setattr(cores, "thread_time", lambda: loop_seconds)
    sharing.observe(1, inline_seconds, crowded)
    sharing.claim(is_short)
    assert used[-1] == threads
    sharing.observe(2, 0, crowded)
    sharing.claim(is_short)
    assert (used[-1], sharing.overlap) == (count, False)
