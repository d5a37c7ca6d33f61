"""Memory, masks, parts with an image, and mixed actions, through every way of using a run."""

import imageio_ffmpeg
import numpy as np
import onnxruntime
import pytest

import ppo_mx
from helpers import assert_same_run, stop_at, tiny, toy, weights
from toy_envs import Everything
from two_workers import calm_and_resumed

SETTINGS = {
    "env": toy("Everything"),
    "drop_observations": ["more.1"],
    "action_masks": True,
    "memory": "lstm",
    "memory_size": 16,
    "hidden_sizes": 16,
    "epsilon": 0.1,
    "normalize_observations": True,
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    longer = {"num_envs": 16, "horizon": 12, "minibatch_size": 96, "epochs": 4, "total_steps": 8000}
    config = tiny(**SETTINGS, **longer, learning_rate=ppo_mx.Schedule(0.01, 0), initial_log_std=-1)
    return ppo_mx.train(config, tmp_path_factory.mktemp("everything") / "run", quiet=True)


@pytest.mark.slow
def test_it_learns_the_best_play(trained):
    assert ppo_mx.evaluate(trained, episodes=40)["mean_return"] > 0.95


def test_it_is_filmed(cli, trained):
    assert cli("record", trained, "--output=film.mp4", "--episodes=2").status == 0
    assert len(list(imageio_ffmpeg.read_frames("film.mp4"))) == 1 + 2 * 4


def test_the_policy_and_its_export_agree_over_whole_episodes(cli, trained):
    assert cli("export", trained, "--output=policy.onnx").status == 0
    policy, session, env = ppo_mx.load(trained), onnxruntime.InferenceSession("policy.onnx"), Everything()
    for seed in range(4):
        (observation, _), states, exported_states, is_over = env.reset(seed=seed), None, np.zeros((1, 32), "f"), False
        while not is_over:
            (action,), states = policy.act_with_memory(
                [observation], states, deterministic=True, masks=[env.action_masks()]
            )
            feeds = {
                "observations.view": observation["view"][None],
                "observations.more.0": np.eye(4, dtype="f")[[observation["more"][0]]],
                "action_masks": env.action_masks()["choice"][None].astype(bool),
                "states": exported_states,
            }
            choice, force, exported_states = session.run(["actions.choice", "actions.force", "next_states"], feeds)
            assert (choice[0], force[0]) == (action["choice"], pytest.approx(action["force"], abs=1e-4))
            observation, reward, is_over, _, _ = env.step(action)
        assert reward > 0.9


def test_a_policy_that_had_masks_asks_for_them(trained):
    with pytest.raises(ppo_mx.InputError, match="Pass masks="):
        ppo_mx.load(trained).act_with_memory([Everything().reset()[0]])


@pytest.mark.slow
@pytest.mark.parametrize("where", [{}, {"workers": 2}, {"env_workers": 2}], ids=str)
def test_it_resumes_exactly(where):
    assert_same_run(*calm_and_resumed(64, **SETTINGS, **where))


def test_eager_agrees(train):
    settings = SETTINGS | {"optimizer": "sgd", "learning_rate": 0.1, "callbacks": stop_at(64)}
    assert weights(train(**settings)) == pytest.approx(weights(train("eager", eager=True, **settings)), abs=1e-4)
