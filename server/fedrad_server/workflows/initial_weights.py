"""Creates a run's initial weights.

They require torch and MONAI, which would double the server's memory for the rest of the run, and
which it otherwise needs only under DP and RFLM. A child process therefore creates the weights. It
imports those libraries while the sites are joining.
"""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path

from fedrad_common.errors import UserError
from fedrad_common.models.directory import build_network
from fedrad_common.planning.plan import Plan
from fedrad_server.run.directory import RunDirectory


@contextmanager
def start_weight_initializer(run: RunDirectory) -> Iterator[Callable[[Plan], None]]:
    """Yield a function, to be called once, that saves a plan's seeded network as round 0.

    The function raises `UserError` if the child process fails. There is no child process if torch
    is already imported.
    """
    if "torch" in sys.modules:
        yield partial(_save_initial_weights, run)
        return
    command = [sys.executable, "-P", "-m", __name__, str(run.path)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:

        def save_in_child_process(plan: Plan) -> None:
            _, stderr = process.communicate(plan.model_dump_json().encode())
            if process.returncode:
                last_line = stderr.decode(errors="replace").strip().rpartition("\n")[2]
                raise UserError(
                    f"The initial weights of {plan.network.name} could not be created "
                    f"({last_line or 'out of memory?'}). Fix that, and start again."
                )

        try:
            yield save_in_child_process
        finally:
            process.kill()


def _save_initial_weights(run: RunDirectory, plan: Plan) -> None:
    import torch

    from fedrad_common.networks.weights import get_weights

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(run.study.seed)
        run.save_weights(0, get_weights(build_network(run.study, plan)))


if __name__ == "__main__":
    import_module("monai")
    _save_initial_weights(
        RunDirectory(Path(sys.argv[1])), Plan.model_validate_json(sys.stdin.buffer.read())
    )
    os._exit(0)  # skips torch's teardown, which takes a second; no output is buffered
