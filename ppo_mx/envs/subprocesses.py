"""Envs that are stepped in worker processes, several to a process.

Gymnasium's AsyncVectorEnv cannot pause an env, and it needs a process for each one.
Workers are new interpreters, so they load neither MXNet nor the caller's script.
"""

import dataclasses
import signal
import subprocess
import sys
import traceback
from collections.abc import Sequence
from contextlib import closing, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from ppo_mx.config.experiment import Recipe
from ppo_mx.envs.interface import EnvPlan, Step
from ppo_mx.envs.local import LocalEnvs
from ppo_mx.envs.spaces import Spaces
from ppo_mx.errors import InputError, RunError
from ppo_mx.parallel.hardware import child_environment
from ppo_mx.parallel.ranks import split_evenly


class _Worker:
    def __init__(self, positions: range) -> None:
        self.positions = positions
        self._connection, theirs = Pipe()
        with theirs:
            # In a session of its own, Ctrl-C reaches only us. The worker ends when its pipe closes.
            self._process = subprocess.Popen(
                [sys.executable, "-c", f"import {__name__} as w; w.serve({theirs.fileno()})"],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env=child_environment(),
                start_new_session=True,
            )

    def send(self, *request: Any) -> None:
        with suppress(ConnectionError):  # `receive` reports a dead worker.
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


class WorkerEnvs:
    def __init__(self, recipe: Recipe, plan: EnvPlan) -> None:
        self.indices = plan.indices
        count = min(recipe.config.env_workers, len(plan.indices))
        self._workers = [_Worker(positions) for positions in split_evenly(len(plan.indices), count)]
        try:
            for worker in self._workers:
                indices = plan.indices[worker.positions.start : worker.positions.stop]
                worker.send(recipe.for_child(), dataclasses.replace(plan, indices=indices))
            self.spaces: Spaces = self._replies()[0]
        except BaseException:
            self.close()
            raise

    def _replies(self) -> list[Any]:
        return [item for worker in self._workers for item in worker.receive()]

    def _ask_all(self, method: str) -> list[Any]:
        for worker in self._workers:
            worker.send(method)
        return self._replies()

    def reset(self) -> list[np.ndarray]:
        return self._ask_all("reset")

    def state(self) -> list[dict[str, Any]]:
        return self._ask_all("state")

    def step(self, actions: np.ndarray, active: Sequence[int]) -> list[Step]:
        for worker in self._workers:
            rows = [row for row, position in enumerate(active) if position in worker.positions]
            worker.send("step", actions[rows], [active[row] - worker.positions.start for row in rows])
        return self._replies()

    def restore(self, states: list[dict[str, Any]]) -> list[tuple[np.ndarray, str | None]]:
        for worker in self._workers:
            worker.send("restore", [states[position] for position in worker.positions])
        return self._replies()

    def close(self) -> None:
        for worker in self._workers:
            worker.close()


def serve(descriptor: int) -> None:
    """A worker's life."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A scheduler signals every process; the trainer saves first.
    connection = Connection(descriptor)
    with suppress(EOFError, ConnectionError):
        try:
            recipe, plan = connection.recv()
            with closing(LocalEnvs(Recipe.from_data(recipe), plan)) as envs:
                connection.send([envs.spaces])
                while True:
                    method, *arguments = connection.recv()
                    connection.send(getattr(envs, method)(*arguments))
        except InputError as error:
            connection.send(error)
        except Exception:
            # As text, since the user's exception may not survive a pickle.
            connection.send(RunError(f"An env failed in a worker process:\n{traceback.format_exc().rstrip()}"))
