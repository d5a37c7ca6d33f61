import gymnasium as gym
import numpy as np
import pytest

import atari
import ppo_mx
from experiments import play_onnx


def inverted(env):
    return gym.wrappers.TransformObservation(env, np.invert, env.observation_space)


def refusal(capsys, path):
    with pytest.raises(SystemExit, match="2"):
        play_onnx.play(path)
    return capsys.readouterr().err


def test_it_plays_only_an_exported_atari_agent(cli, train, capsys):
    assert "cannot be read" in refusal(capsys, "missing.onnx")
    assert cli("export", train(total_steps=32), "--output=cartpole.onnx").status == 0
    assert "no Atari agent" in refusal(capsys, "cartpole.onnx")


@pytest.mark.slow
def test_wrappers_are_named_by_the_export_and_kept_by_the_policys_config(cli, capsys):
    sizes = {"num_envs": 1, "horizon": 4, "total_steps": 4, "conv_filters": (2, 2, 2), "hidden_sizes": 2}
    config = atari.AtariConfig(env="Pong", backend="wrappers", env_wrappers=[inverted], eval_interval=0, **sizes)
    run = ppo_mx.train(config, "run", quiet=True)
    assert ppo_mx.load(run).config.env_wrappers == (inverted,)
    assert cli("export", run, "--output=pong.onnx").status == 0
    assert "inverted" in refusal(capsys, "pong.onnx")
