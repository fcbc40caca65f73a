import pytest

from gatedffn.engine import cores


@pytest.mark.parametrize(
    ("count", "loop_seconds", "inline", "crowded", "is_short", "threads"),
    [
        (2, 0.6, False, True, True, 1),
        (2, 0.4, False, True, True, 2),
        (8, 0.2, False, True, True, 7),
        (1, 1.1, False, True, True, 1),
        (2, 0.9, True, True, True, 2),  # most of that was the kernel
        (2, 0.9, False, False, True, 2),  # one client
        (2, 0.9, False, True, False, 2),
    ],
)
def test_a_short_batch_leaves_a_core_to_a_busy_loop_until_the_load_ends(
    count, loop_seconds, inline, crowded, is_short, threads, monkeypatch
):
    used, rests = [count], []
    sharing = cores.Cores(count, used.append, lambda: rests.append(1))
    monkeypatch.setattr(cores, "thread_time", lambda: loop_seconds)
    sharing.observe(0.5, 1, inline, crowded)
    sharing.claim(is_short)
    assert (used[-1], bool(rests)) == (threads, not inline)
    sharing.observe(2, 2, inline, crowded)
    sharing.claim(is_short)
    assert (used[-1], sharing.overlap) == (count, False)
