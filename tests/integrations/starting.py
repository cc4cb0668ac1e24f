"""Ways to start a framework's job sooner. Most of such a job's time goes on importing the framework in each rank."""

import gc
import importlib
import os
import runpy
import socket
import sys

# A command that takes modules to import, a script and its arguments, and runs the script on two forked ranks.
FORK = [sys.executable, "-m", __spec__.name]
TRANSFORMERS = "transformers.trainer,torch._dynamo"


def run_forked(job, modules, program, env=None):
    """Like `job.run(program, 2)`, but these modules are imported once for both ranks."""
    job.wait([job.spawn([*FORK, modules, job.script(program)], env)], timeout=280)


def fork_ranks(check=True):
    """Forks two ranks, and returns its rank in each. In the parent it returns None, once both have exited."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    gc.freeze()  # Otherwise each rank would copy the imported modules' pages when it collects.
    children = []
    for rank in range(2):
        if child := os.fork():
            children.append(child)
            continue
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        if lightning := sys.modules.get("lightning.fabric.utilities.rank_zero"):
            lightning.rank_zero_only.rank = rank  # Lightning reads RANK when it is imported.
        return rank
    statuses = [os.waitpid(child, 0)[1] for child in children]
    assert not (check and any(statuses)), statuses
    return None


if __name__ == "__main__":
    for module in sys.argv[1].split(","):
        importlib.import_module(module)
    del sys.argv[:2]
    if fork_ranks() is not None:
        runpy.run_path(sys.argv[0], run_name="__main__")
