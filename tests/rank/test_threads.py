"""Looking at the threads' frames must never stop the process."""

import gc

import pytest

from trackmerge.rank.threads import without_collection


def program(rank):
    import gc
    import threading

    from trackmerge.rank.threads import current_frames

    def look(depth):
        cycle = [threading.local()]  # Freeing it takes the lock on the list of threads.
        cycle.append(cycle)
        del cycle
        return current_frames()

    for number in range(5_000):
        gc.set_threshold(number % 40 + 1)
        assert threading.get_ident() in look(number)


def test_a_collection_that_falls_due_meanwhile_causes_no_deadlock(job):
    assert job.wait(job.start(program), timeout=60) == [0]


@pytest.mark.parametrize("enabled", [True, False])
def test_the_collector_is_left_as_it_was(enabled):
    (gc.enable if enabled else gc.disable)()
    try:
        assert (without_collection(gc.isenabled), gc.isenabled()) == (False, enabled)
    finally:
        gc.enable()
