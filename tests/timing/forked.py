"""Starts a job's ranks by forking one process that has imported torch.

Importing torch, and torch._dynamo with the first optimizer, takes about five seconds of a core. This way a job pays
once, and not for each rank. trackmerge is imported only after the fork, so each rank is an ordinary process to it.
"""

import gc
import json
import os
import runpy
import sys

from tests.support import inside


def start(job, program, ranks, *, env=lambda rank: {}, optimizers=True, **arguments):
    """Returns the ranks' parent, which fails if a rank does. `job.hear` gives their "pids" and "exit codes"."""
    from tests.support.jobs import free_port

    shared = {"WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    variables = [{**shared, "RANK": rank, "LOCAL_RANK": rank, **env(rank)} for rank in range(ranks)]
    module = "torch._dynamo" if optimizers else "torch"
    command = [
        sys.executable,
        "-m",
        __name__,
        module,
        job.script(program, **arguments),
        json.dumps(variables),
    ]
    return job.spawn(command, env(0))


def run(job, program, ranks, **options):
    job.wait([start(job, program, ranks, **options)])


def main(module, script, variables):
    __import__(module)
    gc.freeze()  # Otherwise the first collection in each rank would copy all of the parent's memory.
    pids = []
    for own in json.loads(variables):
        if pid := os.fork():
            pids.append(pid)
            continue
        os.environ.update({name: str(value) for name, value in own.items() if value is not None})
        sys.argv = [script]
        runpy.run_path(script, run_name="__main__")
        return
    inside.tell("pids", pids)
    statuses = dict(os.wait() for _ in pids)
    codes = [os.waitstatus_to_exitcode(statuses[pid]) for pid in pids]
    inside.tell("exit codes", codes)
    sys.exit(1 if any(codes) else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
