"""A rank's count of the values that it could not deliver."""

import socket
import time

import pytest
import zmq

from tests.support import inside
from trackmerge.model.config import Config
from trackmerge.model.frames import Origin
from trackmerge.rank.calls import Call, Layout
from trackmerge.rank.context import RankContext
from trackmerge.rank.framing import FrameMaker
from trackmerge.rank.identity import Identity
from trackmerge.rank.link import HubLink
from trackmerge.rank.sender import Sender
from trackmerge.wire import messages, sockets


def test_an_overflow_is_counted_once_if_the_threads_switch_midway():
    class Values(tuple):
        def __len__(self):
            frames.gather()
            return 1

    context = RankContext(Config(max_buffered_values=0))
    frames = FrameMaker(context, Origin(0, 1, "host"))
    layout = Layout([])
    for step in range(3):
        context.recorder._queue(Call(0.0, step, layout, Values([1])), has_room=False)
    assert frames.compose().dropped == 3


@pytest.mark.ranks
def test_an_open_step_that_comes_too_late_for_the_hub_is_reported(caplog):
    def answer(*, ended):
        sender._wake.set()
        assert router.wait(60)
        ((envelope, data),) = router.receive(1)
        frame = messages.decode(data)
        taken = frame.sequence - 1 if ended else frame.sequence
        router.send(envelope, messages.Ack(taken, time.time(), ended=ended))
        return frame

    listener, (key, secret) = socket.create_server(("127.0.0.1", 0)), zmq.curve_keypair()
    endpoint = sockets.Endpoint("127.0.0.1", listener.getsockname()[1], key)
    router = sockets.Router(endpoint, listener.detach(), secret)
    context, link = RankContext(Config(sample_interval=None)), HubLink(lambda: endpoint, lambda: None, 2)
    recorder, sender = context.recorder, Sender(context, Identity(1, 2), link)
    recorder.record({"in time": 1}, 0, 1, "mean")
    sender.start()
    with router._socket:
        while not answer(ended=False).open:
            pass
        inside.until(lambda: sender._caught_up)
        recorder.record({"too late": 1}, 0, 1, "mean")
        answer(ended=True)
        inside.until(lambda: link.ended)
    sender.begin_close(time.monotonic() + 60)
    sender.end_close(time.monotonic() + 60)
    assert "1 values of rank 1 are lost" in caplog.text


@pytest.mark.parametrize("sent", [False, True])
@pytest.mark.parametrize(("steps", "lost"), [([1, 2], 2), ([0, 1, 2], 3)])
def test_a_step_that_the_hub_had_while_it_was_open_is_lost_only_if_it_grew(sent, steps, lost):
    context = RankContext(Config(sample_interval=None))
    frames = FrameMaker(context, Origin(1, 1, "host"))
    context.recorder.record({"loss": float("nan")}, 0, 1, "mean")
    while not (frame := frames.compose()).open:
        frames.acknowledge(messages.Ack(frame.sequence, time.time()), time.time())
    frames.delivered(frame.sequence)
    for step in steps:
        context.recorder.record({"loss": 1.0}, step, 1, "mean")
    frames.compose() if sent else frames.gather()
    assert (frames.discard(), frames.discard()) == (lost, 0)
