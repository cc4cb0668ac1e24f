"""Past a limit, training goes on, detail goes before merged curves, and the loss is counted."""

import contextlib
import os
import time

import msgspec
import numpy as np
import pytest
import zmq
from hypothesis import given, seed, settings
from hypothesis import strategies as st

import trackmerge
from tests.support import inside
from tests.support.simulation import Simulation, replayed
from trackmerge.journal.attempt import Attempt
from trackmerge.model.config import Config
from trackmerge.model.frames import Cells, Frame, Origin
from trackmerge.model.manifest import Manifest
from trackmerge.model.records import CELL, MAX_KEYS_PER_RANK, Key
from trackmerge.probes import stat
from trackmerge.wire import messages, sockets
from trackmerge.wire.launch import HubProcess


def test_a_full_rank_buffer_drops_samples_first(tmp_path, caplog):
    job = Simulation(tmp_path, 1, max_buffered_values=1_000)
    (rank,) = job.ranks
    for step in range(1_200):  # The hub is out of reach meanwhile.
        job.now += 1
        rank.log({"loss": step}, step)
        rank.sample({stat("host/cpu_percent"): 1})
        rank.frames.gather()
    run = job.close()
    kept = [len(run.points[key]) for key in ("loss", "rate/steps_per_second", "host/cpu_percent/mean")]
    assert kept[0] > 3 * kept[2] > 0
    assert sum(kept) + run.values("health/dropped_values")[-1] == 1_200 + 1_199 + 1_200
    assert caplog.text.count("is dropping values") == 1


@pytest.mark.parametrize("trouble", ["cannot be made", "fills up"])
def test_a_bad_disk_stops_neither_training_nor_the_tracker(job, trouble):
    def program(rank, trouble):
        import resource

        import psutil

        folder = "/dev/null/journal" if trouble == "cannot be made" else ".trackmerge"
        with trackmerge.wrap(inside.FileSink(), dir=folder, flush_interval=0.1) as tracker:
            if rank == 0 and trouble == "fills up":
                psutil.Process(inside.hub_pid()).rlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
            inside.tell(f"ready-{rank}")
            inside.hear("ready-0")
            for step in range(1_500):
                tracker.log({"loss": step + rank}, step=step)

    job.run(program, 2, trouble=trouble)
    assert job.sink().history("loss") == [(step, step + 0.5) for step in range(1_500)]
    assert job.sink().values("health/dropped_values")[-1] > 0
    assert sum("cannot be written" in line and "TRACKMERGE_DIR" in line for line in job.warnings()) == 1


def test_keys_past_the_limit_are_counted(tmp_path):
    job = Simulation(tmp_path, 1)
    job.ranks[0].log({f"k{index}": 1 for index in range(MAX_KEYS_PER_RANK + 500)})
    run = job.close()
    assert len(run.keys) - 1 + run.values("health/dropped_values")[-1] == MAX_KEYS_PER_RANK + 500
    assert len(run.keys) - 1 == 20_000


def frame(sequence=1, keys=(Key("loss"),), rank=0, **changes):  # noqa: B008
    cell = Cells.pack(np.array([(0, 0, 0, sequence, sequence, 5.0, 1.0, time.time())], CELL))
    whole = Frame(Origin(rank, 1, "host"), sequence, messages.encode(list(keys)), cell)
    return messages.encode(msgspec.structs.replace(whole, **changes))


@pytest.mark.ranks
def test_the_hub_refuses_bad_frames_and_lives_on(tmp_path, capfd):
    hub = HubProcess(Config(), 1)
    (folder := tmp_path / "1").mkdir()
    hub.start(str(folder), Manifest(1, time.time(), Config(), []))
    with contextlib.ExitStack() as stack:
        stack.callback(hub.stop, 0)
        wrong_key = msgspec.structs.replace(hub.endpoint, key=zmq.curve_keypair()[0])
        stranger, large, rank = (
            stack.enter_context(sockets.connect(e)) for e in (wrong_key, *[hub.endpoint] * 2)
        )
        plain = stack.enter_context(rank.context.socket(zmq.DEALER))
        plain.linger = 0
        plain.connect(f"tcp://{hub.endpoint}")
        for socket in (stranger, plain):
            socket.send(frame(2))
        large.send(frame(3, open=Cells.pack(np.zeros(3_500_000, CELL))))
        for bad in (
            b"",
            os.urandom(100),
            b"\x91" * 100_000,
            frame(4, finished=Cells(b"short")),
            frame(6, keys=[Key("k" * 2_000)]),
            frame(7, keys=[Key(str(index)) for index in range(MAX_KEYS_PER_RANK + 1)]),
            frame(8, rank=1),
            frame(9, closed=True),
        ):
            rank.send(bad)
        assert rank.poll(60_000) and messages.decode_reply(rank.recv()).sequence == 9
        line = stack.enter_context(contextlib.closing(sockets.HubClient(hub.endpoint)))
        drain = messages.Drain(0.0, time.monotonic() + 60, "finished")
        inside.until(lambda: hub.ended() or getattr(line.ask(drain, 1), "done", False))
        assert hub.stop(60)
        assert not any(socket.poll(0) for socket in (stranger, plain, large))
    run = replayed(Attempt(folder))
    assert (run.keys, run.history("loss")) == ({"loss"}, [(9, 5)])
    assert "the hub refused a frame" in capfd.readouterr().err


@seed(2026)
@settings(max_examples=300, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 999), st.integers(0, 255)), max_size=4), st.integers(0, 999))
def test_no_altered_frame_crashes_the_hub(tmp_path_factory, changes, length):
    job = Simulation(tmp_path_factory.mktemp("frames"), 2)
    for step in range(2):
        job.ranks[1].log({"loss": 1.0}, step)
        job.ranks[1].sample({stat("host/cpu_percent"): 1})
    data = bytearray(job.ranks[1].frame())
    for place, byte in changes:
        data[place % len(data)] = byte
    with contextlib.suppress(messages.Refused):
        job.receive(bytes(data[:length]))
    job.ranks.pop()
    job.ranks[0].log({"other": 2.0})
    job.advance(2)
    assert job.close().history("other") == [(0, 2)]
