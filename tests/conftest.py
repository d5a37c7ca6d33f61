import os
import sys
from typing import NamedTuple

import pytest

# Tests run side by side, and threads that wait for each other would spin on shared cores.
os.environ["OMP_NUM_THREADS"] = os.environ["MPIR_CVAR_ENABLE_HEAVY_YIELD"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
pytest.register_assert_rewrite("helpers", "two_workers")

import ppo_mx  # noqa: E402
import toy_envs  # noqa: E402
from command import main  # noqa: E402
from helpers import VECTORS, tiny  # noqa: E402
from ppo_mx.config import constants  # noqa: E402
from ppo_mx.run import planning  # noqa: E402
from toy_envs import Configurable  # noqa: E402


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def forget_modules_in(folder):
    """As a new process would not have them."""
    for name, module in list(sys.modules.items()):
        namespace = object.__getattribute__(module, "__dict__") if module else {}
        if str(namespace.get("__file__")).startswith(f"{folder}/"):
            del sys.modules[name]
            sys.modules.pop(name.partition(".")[0], None)  # Its package may have no file.


def is_bare_folder(name, module, folder):
    """Whether it is a test's package without an __init__.py. One whose folder has gone has no path."""
    namespace = object.__getattribute__(module, "__dict__") if module else {}
    if "." in name or namespace.get("__file__") or "__path__" not in namespace:
        return False
    return all(str(path).startswith(f"{folder}/") for path in namespace["__path__"])


def forget_the_toys_past():
    """Otherwise one test's state or data would send all later evaluations to a child process."""
    planning._files_that_read_data.clear()
    toys = constants.loaded_module(toy_envs)
    constants.set_constants(toy_envs, {name: change.before for name, change in toys.state_changes.items()})
    toys.state_changes.clear()


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    earlier_modules = set(sys.modules)
    yield
    forget_modules_in(tmp_path)
    for name in sys.modules.keys() - earlier_modules:
        if is_bare_folder(name, sys.modules[name], tmp_path):
            del sys.modules[name]
    forget_the_toys_past()


@pytest.fixture
def cli(capsys, tmp_path):
    """ppo-mx in this process."""

    def call(*arguments):
        capsys.readouterr()
        forget_modules_in(tmp_path)
        try:
            main([str(argument) for argument in arguments])
            status = 0
        except SystemExit as ending:
            status = ending.code or 0
        return Outcome(status, *capsys.readouterr())

    return call


@pytest.fixture
def train(tmp_path):
    """Train a tiny run, by default on CartPole."""

    def call(name="run", callbacks=(), **settings):
        return ppo_mx.train(tiny(**settings), tmp_path / name, callbacks=callbacks, quiet=True)

    return call


@pytest.fixture
def train_on(train, monkeypatch):
    """Train one iteration on random observations, in the given spaces."""

    def call(observations=VECTORS, actions=Configurable.action_space, **settings):
        monkeypatch.setattr(Configurable, "observation_space", observations)
        monkeypatch.setattr(Configurable, "action_space", actions)
        return train(env_factory=Configurable, total_steps=32, **settings)

    return call
