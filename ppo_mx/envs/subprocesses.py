"""Envs that are stepped in subprocesses, several to a process.

Gymnasium's AsyncVectorEnv cannot pause an env, and it needs a process for each one.
The subprocesses are new interpreters, so they load neither MXNet nor the caller's script.
"""

import dataclasses
import signal
import subprocess
import traceback
from collections.abc import Sequence
from contextlib import closing, suppress
from itertools import chain
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from ppo_mx.arrays import Arrays, concatenate
from ppo_mx.config.experiment import Experiment
from ppo_mx.envs.in_process import open_in_process
from ppo_mx.envs.interface import EnvPlan, Restored, Steps, join_steps
from ppo_mx.envs.spaces import Spaces
from ppo_mx.errors import InputError, RunError
from ppo_mx.parallel.children import STOP_SIGNALS, python_command, start_child
from ppo_mx.parallel.ranks import split_evenly


class _Subprocess:
    def __init__(self, positions: range) -> None:
        self.positions = positions
        self._connection, theirs = Pipe()
        with theirs:
            command = python_command(f"from {__name__} import serve; serve({theirs.fileno()})")
            self._process = start_child(command, pass_fds=[theirs.fileno()])

    def send(self, *request: Any) -> None:
        with suppress(ConnectionError):  # `receive` reports a dead process.
            self._connection.send(request)

    def receive(self) -> Any:
        try:
            reply = self._connection.recv()
        except (EOFError, ConnectionError):
            raise RunError(f"An env worker died with exit status {self._process.wait()}.") from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    def close(self) -> None:
        self._connection.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=2)
        self._process.kill()
        self._process.wait()


class SubprocessEnvs:
    def __init__(self, experiment: Experiment, plan: EnvPlan) -> None:
        self.indices = plan.indices
        count, message = min(experiment.config.env_workers, len(plan.indices)), experiment.for_child()
        self._processes = [_Subprocess(positions) for positions in split_evenly(len(plan.indices), count)]
        try:
            for process in self._processes:
                indices = plan.indices[process.positions.start : process.positions.stop]
                process.send(message, dataclasses.replace(plan, indices=indices))
            self.spaces: Spaces = [process.receive() for process in self._processes][0]  # noqa: RUF015
        except BaseException:
            self.close()
            raise

    def _ask_all(self, *request: Any) -> list[Any]:
        for process in self._processes:
            process.send(*request)
        return [process.receive() for process in self._processes]

    def reset(self) -> Arrays:
        return concatenate(self._ask_all("reset"))

    def set_attribute(self, name: str, value: Any) -> None:
        self._ask_all("set_attribute", name, value)

    def state(self) -> list[dict[str, Any]]:
        return [state for states in self._ask_all("state") for state in states]

    def step(self, samples: np.ndarray, active: Sequence[int]) -> Steps:
        asked, rows = [], samples.reshape(len(active), self.spaces.rows_per_env, -1)
        for process in self._processes:
            if chosen := [index for index, position in enumerate(active) if position in process.positions]:
                positions = [active[index] - process.positions.start for index in chosen]
                process.send("step", np.concatenate(rows[chosen]), positions)
                asked.append(process)
        parts = [process.receive() for process in asked]
        endings = [
            ending._replace(env=process.positions[ending.env])
            for process, part in zip(asked, parts, strict=True)
            for ending in part.episodes
        ]
        return join_steps(parts)._replace(episodes=endings)

    def restore(self, states: list[dict[str, Any]]) -> Restored:
        for process in self._processes:
            process.send("restore", [states[position] for position in process.positions])
        observations, times, reasons = zip(*(process.receive() for process in self._processes), strict=True)
        return Restored(concatenate(observations), list(chain(*times)), list(chain(*reasons)))

    def close(self) -> None:
        for process in self._processes:
            process.close()


def serve(descriptor: int) -> None:
    """A subprocess's life. It ends when its pipe closes."""
    for number in STOP_SIGNALS:  # A scheduler signals every process, and the trainer saves first.
        signal.signal(number, signal.SIG_IGN)
    connection = Connection(descriptor)
    with suppress(EOFError, ConnectionError):
        try:
            message, plan = connection.recv()
            with (
                Experiment.from_parent(message) as experiment,
                closing(open_in_process(experiment, plan)) as envs,
            ):
                connection.send(envs.spaces)
                while True:
                    method, *arguments = connection.recv()
                    connection.send(getattr(envs, method)(*arguments))
        except (InputError, RunError) as error:
            connection.send(error)
        except Exception:
            # As text, since the user's exception may not survive a pickle.
            connection.send(RunError(f"An env failed in a worker process:\n{traceback.format_exc().rstrip()}"))
