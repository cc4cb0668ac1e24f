"""After rank 0 is killed, a rescue must begin before all that the tracker's client had not stored."""

from tests.support.simulation import row
from trackmerge.backends.base import UnsafeTail
from trackmerge.delivery.tail import Tail
from trackmerge.model.records import Page


def page(end, values):
    return Page([row(step, 0.0, {"loss": 1.0}) for step in range(values)], [], end)


def test_a_large_page_makes_earlier_rows_safe_only_once_it_is_written():
    tail = Tail(UnsafeTail(values=100), 10)
    tail.offer(page(20, 5))
    tail.reach(20, 1.0)
    tail.offer(page(30, 500))
    tail.reach(20, 2.0)
    assert tail.start == 10
    tail.reach(30, 3.0)
    assert tail.start == 20


def test_rows_are_safe_once_later_ones_have_been_written_for_long_enough():
    tail = Tail(UnsafeTail(seconds=30), 0)
    for second in range(1, 101):
        tail.offer(page(second, 1))
        tail.reach(second, float(second))
    assert tail.start == 70
