"""Opening a set of envs: in this process, or in env workers that each step several.

Gymnasium's AsyncVectorEnv cannot pause an env, and it needs a process for each one. Our env workers are new
interpreters, so they load neither MXNet nor the caller's script.
"""

import dataclasses
import os
import signal
import subprocess
from collections.abc import Sequence
from contextlib import closing, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from ppo_mx.arrays import Arrays, concatenate
from ppo_mx.config import Config
from ppo_mx.config.experiment import Experiment
from ppo_mx.envs.adapters import MultiAgentAdapter, SingleEnvAdapter
from ppo_mx.envs.interface import Adapter, EnvPlan, Envs, Restored, Steps
from ppo_mx.envs.make import is_pettingzoo, make_env, make_rendering_env, refuse_misleading_wrappers
from ppo_mx.envs.runner import EnvRunner
from ppo_mx.envs.spaces import Spaces
from ppo_mx.envs.vector import PausableVectorAdapter, VectorAdapter
from ppo_mx.errors import InputError, RunError, require_extra
from ppo_mx.parallel.children import STOP_SIGNALS, Child, ChildDied
from ppo_mx.parallel.ranks import split_evenly
from ppo_mx.seeds import Stream

EXIT_SECONDS = 2
"""How long an env worker may take to exit before it is killed."""
STOPPED = "stopped"
"""An env worker's last message."""


def prefers_vector_env(config: Config) -> bool:
    """Return whether a factory that can build either type of env is asked for a vector env.

    A vector env cannot be wrapped as one env is, or render, and most cannot pause the envs that are done.
    """
    return not (config.env_workers or config.env_wrappers or config.watch or config.paths)


def evaluates_natively(config: Config) -> bool:
    """Return whether an evaluation plays on the suite's own vector env."""
    return prefers_vector_env(config) and config._suite.has_pausable_envs()


def open_envs(experiment: Experiment, plan: EnvPlan) -> Envs:
    """Make the envs of a plan, in env workers if the config asks for them."""
    if experiment.config.env_workers:
        return WorkerEnvs(experiment, plan)
    return open_in_process(experiment, plan)


def open_in_process(experiment: Experiment, plan: EnvPlan, first: Any = None) -> Envs:
    """Make the envs of a plan in this process. `first` is an env that has been made already."""
    if first is None:
        first = _make_first_env(experiment, plan)
    adapter = _make_adapter(experiment, plan, first)
    if plan.is_new_run:  # A stored run can still be scored.
        refuse_misleading_wrappers(first)
        adapter.spaces.actions.refuse_stand_in_bounds()
    return EnvRunner(adapter, plan)


def _make_first_env(experiment: Experiment, plan: EnvPlan) -> Any:
    """Make the plan's first env, which may be a vector env that holds all of them."""
    is_watched = experiment.config.watch and plan.stream == Stream.TRAINING and 0 in plan.indices
    if not is_watched:
        return make_env(experiment, len(plan.indices), plan.threads, plan.prefers_vector)
    require_extra("video", "watch")
    if not any(os.environ.get(name) for name in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER")):
        raise InputError("watch needs a display, and there is none. Use `ppo-mx record` to make a video.")
    env = make_rendering_env(experiment)
    if not isinstance(env, gym.Env):
        raise InputError("watch needs a single Gymnasium env. Use `ppo-mx record` to make a video.")
    return gym.wrappers.HumanRendering(env)


def _make_adapter(experiment: Experiment, plan: EnvPlan, first: Any) -> Adapter:
    """Return the adapter for the type of the first env, with any further envs that it needs."""
    config = experiment.config
    if isinstance(first, VectorEnv) and hasattr(first, "step_some"):
        return PausableVectorAdapter(first, config, plan)
    if isinstance(first, VectorEnv):
        return VectorAdapter(first, config, plan)
    envs = [first] + [make_env(experiment) for _ in plan.indices[1:]]
    if is_pettingzoo(first):
        return MultiAgentAdapter(envs, config, plan)
    return SingleEnvAdapter(envs, config, plan)


class WorkerEnvs:
    """`Envs` that are spread over env workers. Each call goes to all workers before any reply is awaited."""

    releases_gil = False

    def __init__(self, experiment: Experiment, plan: EnvPlan) -> None:
        self.indices = plan.indices
        self._workers: list[_EnvWorker] = []
        count = min(experiment.config.env_workers, len(plan.indices))
        try:
            for positions in split_evenly(len(plan.indices), count):
                self._workers.append(_EnvWorker(experiment, plan, positions))
            all_spaces = [worker.receive() for worker in self._workers]
        except BaseException:
            self.close()
            raise
        self.spaces: Spaces = all_spaces[0]

    def _call_all(self, method: str, *arguments: Any) -> list[Any]:
        for worker in self._workers:
            worker.send(method, *arguments)
        return [worker.receive() for worker in self._workers]

    def reset(self) -> Arrays:
        return concatenate(self._call_all("reset"))

    def step(self, samples: np.ndarray, active: Sequence[int]) -> Steps:
        asked = []
        first_row = 0
        for worker in self._workers:
            own = [position - worker.positions.start for position in active if position in worker.positions]
            if own:
                end_row = first_row + len(own) * self.spaces.rows_per_env
                worker.send("step", samples[first_row:end_row], own)
                asked.append(worker)
                first_row = end_row
        parts = [worker.receive() for worker in asked]
        return _join_steps(parts, [worker.positions for worker in asked])

    def set_attribute(self, name: str, value: Any) -> None:
        self._call_all("set_attribute", name, value)

    def state(self) -> list[dict[str, Any]]:
        states = []
        for part in self._call_all("state"):
            states.extend(part)
        return states

    def restore(self, states: list[dict[str, Any]]) -> Restored:
        for worker in self._workers:
            worker.send("restore", [states[position] for position in worker.positions])
        parts = [worker.receive() for worker in self._workers]
        restored = Restored(concatenate([part.observations for part in parts]), times=[], reasons=[])
        for part in parts:
            restored.times.extend(part.times)
            restored.reasons.extend(part.reasons)
        return restored

    def close(self) -> None:
        for worker in self._workers:
            with suppress(InputError, RunError):  # The envs' work is done, or another error is on its way.
                worker.stop()


def _join_steps(parts: list[Steps], positions: list[range]) -> Steps:
    """Put the workers' steps one after another. `positions` are those of each worker's envs."""
    rewards = np.concatenate([part.rewards for part in parts])
    valid = None
    last_observations = {}
    episodes = []
    infos = []
    first_row = 0
    for part, own_positions in zip(parts, positions, strict=True):
        if part.valid is not None:
            if valid is None:
                valid = np.ones(len(rewards), bool)
            valid[first_row : first_row + len(part.valid)] = part.valid
        for row, observation in part.last_observations.items():
            last_observations[first_row + row] = observation
        for episode in part.episodes:
            episodes.append(episode._replace(env=own_positions[episode.env]))
        infos.extend(part.infos)
        first_row += len(part.rewards)
    observations = concatenate([part.observations for part in parts])
    terminated = np.concatenate([part.terminated for part in parts])
    return Steps(observations, rewards, terminated, valid, last_observations, episodes, infos)


class _EnvWorker:
    """A child process that holds the envs at some positions, and the pipe to it. Its first reply is their spaces."""

    def __init__(self, experiment: Experiment, plan: EnvPlan, positions: range) -> None:
        self.positions = positions
        own_plan = dataclasses.replace(plan, indices=plan.indices[positions.start : positions.stop])
        self._connection, childs_end = Pipe()
        with childs_end:
            descriptor = childs_end.fileno()
            self._child = Child(_run_env_worker, experiment, own_plan, descriptor, pass_fds=[descriptor])

    def send(self, method: str, *arguments: Any) -> None:
        """Ask for a call of a method of `Envs`."""
        with suppress(ConnectionError):  # `receive` reports a dead process.
            self._connection.send((method, arguments))

    def receive(self) -> Any:
        """Return the next reply, or raise the error with which the worker ended."""
        try:
            reply = self._connection.recv()
        except (EOFError, ConnectionError):
            reply = STOPPED
        if isinstance(reply, str):
            self.stop()
            raise RunError("An env worker has stopped.")
        return reply

    def stop(self) -> None:
        """End the process, and raise its error if it has one."""
        if self._connection.closed:
            return
        self._connection.close()
        with suppress(subprocess.TimeoutExpired):
            self._child.process.wait(timeout=EXIT_SECONDS)
        self._child.process.kill()
        try:
            self._child.result()
        except ChildDied as death:
            raise RunError(f"An env worker died with exit status {death.status}.") from None


def _run_env_worker(experiment: Experiment, plan: EnvPlan, descriptor: int) -> None:
    """Open the envs, and answer calls until the pipe closes."""
    for number in STOP_SIGNALS:  # A scheduler signals every process, and the trainer must save first.
        signal.signal(number, signal.SIG_IGN)
    connection = Connection(descriptor)
    try:
        with experiment.code.in_use(), closing(open_in_process(experiment, plan)) as envs:
            reply: Any = envs.spaces
            while True:
                try:
                    connection.send(reply)
                    method, arguments = connection.recv()
                except (EOFError, ConnectionError):
                    return
                reply = getattr(envs, method)(*arguments)
    finally:
        # Closing the pipe is not enough, since an env's own processes may hold it open.
        with suppress(ConnectionError):
            connection.send(STOPPED)
