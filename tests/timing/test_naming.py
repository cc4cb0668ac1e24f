"""Which function a stack is named by."""

import json
import sys
import threading

import pytest

from tests.support import inside
from tests.timing.test_step_axis import instrumented
from trackmerge.timing.naming import Namer, levels_of


def name_in(work):
    """Runs `work` from a loop of two functions. It must call its argument where the sample is to be taken."""
    namer, stacks = Namer(), []

    def train_step():
        namer.note_loop()
        work(lambda *_: stacks.append(levels_of(sys._getframe(1))))

    train_step()
    return namer.name(stacks[0])[0]


def tokenize(sample):
    sample()


def get_batch(sample):
    return [tokenize(sample) for _ in range(1)]


def test_it_is_the_outermost_function_of_the_users_beneath_the_loop():
    place = name_in(lambda sample: get_batch(sample))
    assert (place.function, place.line) == ("get_batch", get_batch.__code__.co_firstlineno)
    assert __file__.endswith(place.file) and not place.file.startswith("/")


def test_without_one_it_is_the_library_function_and_the_line_that_calls_it():
    namer, stacks = Namer(), []
    namer.note_loop()
    line = sys._getframe().f_lineno + 1
    json.dumps(namer, default=lambda _: stacks.append(levels_of(sys._getframe(1))))
    place, _ = namer.name(stacks[0])
    assert (place.function, place.line) == ("dumps", line)


def test_in_the_loop_itself_it_is_the_line():
    namer = Namer()
    namer.note_loop()
    frames, line = levels_of(sys._getframe()), sys._getframe().f_lineno
    assert namer.name(frames)[0][::2] == ("test_in_the_loop_itself_it_is_the_line", line)


@pytest.mark.parametrize("off", [(), ("stacks",)])
def test_the_sampler_can_be_turned_off_and_ends_with_the_timers(timed_job, off):
    def samplers():
        return sum(thread.name == "trackmerge-stacks" for thread in threading.enumerate())

    inside.until(lambda: not samplers(), 10, "earlier samplers to end")
    instrumented(job := timed_job(disabled_checks=off))
    assert samplers() == (not off)
    job.finish()
    inside.until(lambda: not samplers(), 10, "the sampler to end")
