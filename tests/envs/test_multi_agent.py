import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces

import ppo_mx
from helpers import assert_same_run, column, stop_at
from toy_teams import Relay, RelayWithState
from two_workers import calm_and_resumed

RELAY = {"env_factory": Relay, "action_masks": True, "memory": "gru", "memory_size": 16}


@pytest.mark.parametrize("env", [Relay, RelayWithState])
def test_a_row_is_an_agent_and_is_valid_while_it_plays(train, env):
    def hook(rollout, predict):
        early, late, never = rollout.valid[:, :3].T.astype(int).tolist()
        assert (early, late, never) == ([1, 1, 0, 0] * 2, [0, 1, 1, 1] * 2, [0] * 8)
        assert rollout.times[:4, :2][rollout.valid[:4, :2]].tolist() == [0, 1, 0, 1, 2]
        assert np.argwhere(rollout.terminated[:4, :3]).tolist() == [[1, 0]]
        assert np.argwhere(rollout.ended[:4, :3]).tolist() == [[1, 0], [3, 1]]
        assert rollout.info["time"][:4, 1].tolist() == [0, 2, 3, 4]
        assert not rollout.states[rollout.times == 0][rollout.valid[rollout.times == 0]].any()

        *state, is_early, is_late, _ = rollout.next_global_state[3, 1]  # from before the reset
        assert (state[-1 if env is RelayWithState else 6], is_early, is_late) == (4, 0, 1)
        after = predict(rollout.next_observations, rollout.next_states, rollout.next_global_state)
        assert rollout.next_values[3, 1] == pytest.approx(after.values[3, 1], abs=1e-5)
        alone = predict(rollout.next_observations, rollout.next_states)
        assert ("values" in alone.keys(), alone.outputs.tolist()) == (False, after.outputs.tolist())  # noqa: SIM118
        return {"score": rollout.rewards.sum() / 8}  # four episodes of two agents

    keys = {"step_info_keys": "time", "info_keys": "time", "flatten_observations": True}
    run = train(
        **RELAY | {"env_factory": env}, **keys, central_critic=True, rollout_hook=hook, horizon=8, total_steps=1
    )
    assert (column(run, "step"), column(run, "length_mean"), column(run, "time_mean")) == ([20], [4], [4])
    assert column(run, "return_mean") == column(run, "score")


@pytest.mark.slow
@pytest.mark.parametrize("central_critic", [False, True])
def test_agents_learn_with_memory_and_masks_and_are_filmed_and_exported(cli, train, central_critic):
    longer = {"num_envs": 8, "minibatch_size": 80, "epochs": 4, "total_steps": 3200, "learning_rate": 0.01}
    run = train(**RELAY | {"env_factory": RelayWithState}, **longer, central_critic=central_critic)
    assert ppo_mx.evaluate(run, episodes=20)["mean_return"] == 1
    assert cli("record", run, "--output=play.gif").status == 0
    assert cli("export", run, "--output=policy.onnx").status == 0
    outputs = [output.name for output in onnxruntime.InferenceSession("policy.onnx").get_outputs()]
    assert ("values" in outputs) != central_critic
    seen = Relay().reset(seed=0)[0]["early"]
    assert ppo_mx.load(run).act_with_memory([seen], masks=[[0, 1, 0]])[0].tolist() == [1]


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"workers": 2}, {"env_workers": 2, "paths": 5}], ids=str)
def test_a_resume_is_exact(settings):
    settings = RELAY | settings | {"central_critic": True, "normalize_observations": True, "scale_rewards": True}
    assert_same_run(*calm_and_resumed(40, num_envs=3, horizon=7, **settings))


def test_a_real_env(cli, train):
    settings = {"env_factory": "mpe2.simple_spread_v4:parallel_env", "central_critic": True, "total_steps": 288}
    run = train(**settings, callbacks=stop_at(100))
    assert cli("resume", run).err.splitlines()[1].startswith("step ")  # It has no doubt to tell.
    assert_same_run(run, train("calm", **settings))
    assert column(run, "length", "episodes") == [25, 25]
    assert cli("record", run, "--output=play.gif", "--max-steps=2").status == 0


class Uneven(Relay):
    def action_space(self, agent):
        return spaces.Discrete(len(agent))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env_factory": Uneven}, "'late' has Discrete.4.. Give them the same spaces"),
        ({"env_factory": "mpe2.simple_spread_v4:env"}, "turn-based env"),
        ({"central_critic": True}, "needs a PettingZoo ParallelEnv"),
    ],
)
def test_what_cannot_work_is_refused_with_its_fix(train, tmp_path, settings, message):
    with pytest.raises(ppo_mx.InputError, match=message):
        train(**settings)
    assert not (tmp_path / "run").exists()
