import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.utils import turn_based_aec_to_parallel

import ppo_mx
from helpers import assert_same_run, column, needs_python_3_11, stop_at
from ppo_mx.config.references import resolve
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
    longer = {"num_envs": 8, "minibatch_size": 80, "epochs": 4, "total_steps": 4800, "learning_rate": 0.005}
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


@needs_python_3_11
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


class Pays(Relay):
    """It pays one agent 10 at one step, whether that is in play or not."""

    def __init__(self, agent, time):
        super().__init__()
        self.paid = (agent, time)

    def step(self, actions):
        observations, rewards, *rest = super().step(actions)
        rewards = {agent: 10.0 * ((agent, self.time) == self.paid) for agent in self.possible_agents}
        return observations, rewards, *rest


def paying(agent, time):
    return {"env_factory": Pays, "env_kwargs": {"agent": agent, "time": time}, "action_masks": True}


@pytest.mark.parametrize("paid", [("late", 1), ("early", 2)], ids=["as it joins", "as it leaves"])
def test_an_agent_may_be_paid_at_either_end_of_its_play(train, paid):
    assert set(column(train(**paying(*paid), total_steps=1), "return", "episodes")) == {5}


def test_a_late_reward_to_an_agent_that_has_left_stops_the_run(train):
    with pytest.raises(ppo_mx.InputError, match="rewarded the agent 'early' while it was inactive"):
        train(**paying("early", 4))


class NoSpaces(ParallelEnv):
    possible_agents = ("only",)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env_factory": Uneven}, "'late' has Discrete.4.. Give them the same spaces"),
        pytest.param({"env_factory": "mpe2.simple_spread_v4:env"}, "turn-based env", marks=needs_python_3_11),
        pytest.param(
            {"env_factory": lambda: turn_based_aec_to_parallel(resolve("mpe2.simple_spread_v4:env")())},
            "ignores all actions but one",
            marks=needs_python_3_11,
        ),
        ({"env_factory": ParallelEnv}, "no possible_agents"),
        pytest.param({"env_factory": NoSpaces}, "needs the methods", marks=pytest.mark.filterwarnings("ignore:Your")),
        (paying("early", 3), "rewarded the agent 'early' while it was inactive"),
        (paying("never", 1), "rewarded the agent 'never' while it was inactive"),
        ({"central_critic": True}, "needs a PettingZoo ParallelEnv"),
    ],
)
def test_what_cannot_work_is_refused_with_its_fix(train, tmp_path, settings, message):
    with pytest.raises(ppo_mx.InputError, match=message):
        train(**settings)
    assert not (tmp_path / "run").exists()
