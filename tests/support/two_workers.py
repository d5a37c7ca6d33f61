"""Several runs in one MPI job, since starting a job takes longer than a tiny run does."""

import sys
from functools import partial
from pathlib import Path

import cloudpickle

import ppo_mx
from helpers import run_process, tiny

ON_TWO_WORKERS = [Path(sys.executable).with_name("mpiexec.gforker"), "-n", 2]


def call_on_two_workers(function, **options):
    program = f"import cloudpickle; cloudpickle.loads({cloudpickle.dumps(function)!r})()"
    result = run_process(*ON_TWO_WORKERS, sys.executable, "-c", program, **options)
    assert result.returncode == 0, result.stderr


def _train_both(config, halfway):
    ppo_mx.train(config, "calm", quiet=True)
    resumed = ppo_mx.train(config.replace(total_steps=halfway), "resumed", quiet=True)
    ppo_mx.resume(resumed, total_steps=config.total_steps)


def calm_and_resumed(halfway, **settings):
    """Two tiny runs with the same settings. The second ends at step `halfway`, and is then resumed."""
    train_both = partial(_train_both, tiny(**settings), halfway)
    if settings.get("workers") == 2:
        call_on_two_workers(train_both)
    else:
        train_both()
    return Path("calm"), Path("resumed")
