"""A user's own hyperparameter module, env and block."""

import json
import shutil
import sys

import pytest

import ppo_mx
from command import PPO_MX
from helpers import TINY, TINY_FLAGS, run_process, saved_steps

MODULE = f"""
import gymnasium as gym
from frozen_presets.discrete import config as preset
from sizes import WIDTH
from ppo_mx.networks import MlpActorCritic

class Narrow(MlpActorCritic):
    def __init__(self, num_outputs):
        super().__init__(num_outputs, hidden_sizes=[WIDTH])

def short_cartpole():
    return gym.make("CartPole-v1", max_episode_steps=5)

config = preset.replace(env_factory=short_cartpole, network_factory=Narrow, **{TINY})

if __name__ == "__main__":
    import ppo_mx
    ppo_mx.train(config, "run")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        [*PPO_MX, "train", "my code/my agent.py", "--run-dir=run", "--env-workers=1"],
        [*PPO_MX, "train", "my code/my agent.py", "--run-dir=run", "--workers=2"],
        [sys.executable, "my code/my agent.py"],
    ],
    ids=["env workers", "mpi", "script"],
)
def test_a_run_outlives_the_users_files(tmp_path, command):
    code = tmp_path / "my code"
    code.mkdir()
    (code / "my agent.py").write_text(MODULE, encoding="utf-8-sig", newline="\r\n")
    (code / "sizes.py").write_text("WIDTH = 5")
    assert run_process(*command, check=True).returncode == 0
    shutil.rmtree(code)
    (tmp_path / "run").rename("moved")
    run_process(*PPO_MX, "resume", "moved", "--total-steps=160", "--workers=1", check=True)
    result = json.loads(run_process(*PPO_MX, "evaluate", "moved", "--json", check=True).stdout)
    assert (result["step"], result["mean_return"]) == (160, 5)


def test_runs_keep_the_version_of_the_module_that_they_had(cli, tmp_path):
    for width in (3, 4):
        (tmp_path / "edited.py").write_text(MODULE.replace("from sizes import WIDTH", f"WIDTH = {width}"))
        cli("train", "edited.py", f"--run-dir=width{width}")
    for width in (3, 4, 3):
        sys.modules.pop("edited", None)  # As in a new process.
        block = ppo_mx.load(f"width{width}").to_gluon()  # This imports the run's copy, and builds its block.
        assert (width, 4) in [parameter.shape for parameter in block.collect_params().values()]


@pytest.mark.slow
def test_a_module_named_in_capitals_is_kept_with_its_run(cli, tmp_path):
    (tmp_path / "LOUD.PY").write_text(MODULE.replace("from sizes import WIDTH", "WIDTH = 3"))
    cli("train", "LOUD.PY", "--run-dir=run")
    (tmp_path / "LOUD.PY").unlink()
    assert json.loads(run_process(*PPO_MX, "evaluate", "run", "--json", check=True).stdout)["mean_return"] == 5


def test_a_lambda_in_a_module(cli, tmp_path):
    (tmp_path / "terse.py").write_text(
        "import gymnasium, ppo_mx\nconfig = ppo_mx.Config(env_factory=lambda: gymnasium.make('Acrobot-v1'))"
    )
    cli("train", "terse.py", *TINY_FLAGS, "--run-dir=run")
    assert saved_steps(ppo_mx.resume("run", total_steps=160)) == [128, 160]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("settings = 1", "must define `config`"),
        ("import ppo_mx\nconfig = ppo_mx.Config(gama=1)", "Did you mean gamma?"),
        ("import ppo_mx\nppo_mx.train(ppo_mx.Config())", "starts training when it is imported"),
        ("import ppo_mx\nconfig = ppo_mx.Config(env_factory=lambda: 3)", "must return a gymnasium.Env"),
    ],
)
def test_a_wrong_module(cli, tmp_path, source, message):
    (tmp_path / "wrong.py").write_text(source)
    outcome = cli("train", "wrong.py")
    assert outcome.status == 2
    assert message in outcome.err


def test_a_fault_in_a_module_is_shown_in_its_own_words(cli, tmp_path):
    (tmp_path / "broken.py").write_text("import their_missing_package")
    with pytest.raises(ModuleNotFoundError, match="their_missing_package"):
        cli("train", "broken.py")
