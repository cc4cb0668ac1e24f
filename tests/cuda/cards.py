"""What a program on simulated cards can do to its current card, and learn from it."""

import ctypes
import functools
import os
from collections import Counter, defaultdict


def are_simulated():
    return "SIMULATED_SLOWDOWNS" in os.environ


@functools.cache
def _simulator():
    library = ctypes.CDLL("libsimulator.so")
    library.sim_counts.restype = ctypes.c_char_p
    return library


def _stream():
    import torch

    return ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)


def occupy(seconds):
    """Queues a kernel that takes this long."""
    import torch

    torch.cuda._sleep(round(seconds * 1e9))


def slow(factor):
    """Kernels that are launched from now on take so many times as long."""
    _simulator().sim_slow(ctypes.c_double(factor))


def set_transfer_time(seconds):
    """How long each of this rank's operations takes once its last member has arrived."""
    _simulator().sim_set_transfer_time(ctypes.c_double(seconds))


def stop(until=""):
    """Queues a kernel that runs for ever, or until a file of that name exists."""
    _simulator().sim_stop(_stream(), os.fsencode(until))


def fail():
    """Queues a kernel that reads an illegal address. Once it has run, every CUDA call of the process fails."""
    _simulator().sim_fail(_stream())


def block_driver(until=""):
    """Every CUDA call of the process, on any thread, blocks for ever, or until a file of that name exists."""
    _simulator().sim_block_driver(os.fsencode(until))


def launch_as_inductor(kernels):
    """Launches through Inductor's own launcher, which holds Python's lock while the launch queue is full."""
    import torch

    stream = torch.cuda.current_stream().cuda_stream
    for _ in range(kernels):
        torch._C._StaticCudaLauncher._launch_kernel(1, 1, 1, 1, 1, 0, "", (), stream)


def calls():
    """This process's calls so far, by the thread's native id and the function.

    A call that waits for a card also counts as a "synchronisation". Waiting for room in the launch queue does not.
    """
    found = defaultdict(Counter)
    for line in _simulator().sim_counts().decode().splitlines():
        thread, name, count = line.split()
        if not name.startswith("sim_"):
            found[int(thread)][name] += int(count)
    return found


def serves_nccl2():
    """Whether torch's newer backend serves NCCL, as it does by default from 2.15 on."""
    import torch

    return torch.__version__ >= (2, 15)
