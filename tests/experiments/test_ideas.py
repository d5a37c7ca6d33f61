"""Each idea's own code, on settings of the tests'."""

import importlib
import inspect
import itertools
import math
import pkgutil
import runpy
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import ppo_mx
from atari import AtariConfig
from experiments import ideas, parts
from experiments.ideas import (
    adaptive_kl,
    curl,
    drac,
    dual_clip,
    ewma,
    icm,
    lagrangian,
    pcgrad,
    ppg,
    pqn,
    redo,
    rnd,
    sil,
)
from experiments.small_envs import Catch, Corridor, Speeding
from helpers import (
    FRAMES,
    ROOT,
    TINY,
    TINY_FLAGS,
    VECTORS,
    assert_same_run,
    column,
    flatten,
    learner,
    needs_bfloat16,
    new_agent,
    random_batch,
    stop_at,
    tiny,
    toy,
    weights,
)
from ppo_mx.algorithm.hooks import USER_FUNCTIONS
from ppo_mx.arrays import Fields
from ppo_mx.networks import autograd, nd
from ppo_mx.run_folder.folder import RunFolder
from two_workers import call_on_two_workers

IDEAS = [module.name for module in pkgutil.iter_modules(ideas.__path__)]
SMALL_FRAMES = {"frame_height": 16, "frame_width": 16, "precision": "float32"}
# An env that the idea can work on, and settings with which it acts within a few iterations.
SOON = {
    "curl": {"env_factory": Catch},
    "curriculum": {"env_factory": Corridor, "promotion": 0.1},
    "drac": {"env_factory": Catch},
    "impala": {"env_factory": Catch},
    "lagrangian": {"env_factory": Speeding, "cost_limit": -1, "horizon": 32},
    "ppg": {"phase_iterations": 3, "auxiliary_epochs": 1},
    "redo": {"recycle_interval": 1, "dormancy": 0.5},
    "squashed_gaussian": {"env": "Pendulum-v1"},
}
PLAIN_STEPS = {"optimizer": "sgd", "learning_rate": 1.0, "max_grad_norm": None, "epochs": 1, "hidden_sizes": [4]}


def add(name, config):
    return getattr(importlib.import_module(f"experiments.ideas.{name}"), name)(config)


def idea(name, **settings):
    return add(name, tiny(log_interval=1)).replace(**SOON.get(name, {}) | settings)


@pytest.fixture(scope="module")
def on_two_workers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ideas")
    call_on_two_workers(train_and_resume_all, cwd=folder)
    return folder


def train_and_resume_all():
    for name in IDEAS:
        config = idea(name, learning_rate=1e-3, total_steps=192)
        ppo_mx.train(config, f"{name}/calm")
        ppo_mx.resume(ppo_mx.train(config, f"{name}/resumed", callbacks=stop_at(96)))


@pytest.mark.slow
@pytest.mark.xdist_group("ideas")
@pytest.mark.parametrize("name", IDEAS)
def test_every_idea_is_exact_on_every_path(cli, on_two_workers, name):
    config = idea(name, optimizer="sgd", learning_rate=0.01, total_steps=96, precision="float32")
    fast, eager = (weights(ppo_mx.train(config.replace(eager=eager), str(eager))) for eager in (False, True))
    assert fast == pytest.approx(eager, abs=1e-4)

    calm, resumed = on_two_workers / name / "calm", on_two_workers / name / "resumed"
    assert [(start["workers"], start["step"] > 0) for start in RunFolder(resumed).starts()] == [(2, False), (2, True)]
    assert_same_run(resumed, calm)
    assert cli("export", calm, "--output=policy.onnx") == (0, "policy.onnx\n", "")


@pytest.mark.parametrize("name", IDEAS)
def test_every_idea_is_short(name):
    assert len((ROOT / f"experiments/ideas/{name}.py").read_text().splitlines()) <= 120


# An idea on a preset


@pytest.mark.parametrize("name", sorted(set(IDEAS) - {"impala", "squashed_gaussian"}))
def test_an_idea_keeps_the_class_the_network_and_the_value_head(name):
    network = {"conv_filters": [2], "conv_kernels": [4], "conv_strides": [4], "residual_blocks": 1, "hidden_sizes": [4]}
    preset = AtariConfig(**network, layer_norm=True, value_bins=21, scale_rewards=True, frame_skip=3)
    config = add(name, preset)
    assert isinstance(config, AtariConfig)
    assert (config.frame_skip, config.env_factory, config.label) == (3, preset.env_factory, None)
    plain, extended = (new_agent(each, FRAMES).model.trained.shapes for each in (preset, config))
    assert plain.items() <= extended.items()
    assert len(extended) - len(plain) in (0, 2)


@pytest.mark.slow
def test_two_ideas_on_atari_keep_their_flags_on_two_workers_and_resume(cli):
    Path("both.py").write_text(
        "from atari import AtariConfig\n"
        "from experiments.ideas.dual_clip import dual_clip\n"
        "from experiments.ideas.ewma import ewma\n"
        f"config = ewma(dual_clip(AtariConfig(**{TINY | SMALL_FRAMES})))"
    )
    flags = ["--dual-clip=2", "--proximal-decay=0.5", "--frame-skip=3", "--log-interval=1", "--total-steps=32"]
    assert cli("train", "both.py", *flags, "--workers=2", "--run-dir=run").status == 0
    assert cli("resume", "run", "--total-steps=64", "--workers=1").status == 0
    assert column("run", "dual_clip") == [2, 2]
    assert None not in column("run", "dual_clip_fraction")
    config = RunFolder("run").read_policy()["config"]
    assert (config["proximal_decay"], config["frame_skip"]) == (0.5, 3)


@pytest.mark.slow
def test_no_idea_replaces_the_code_of_another():
    def code_of(config):
        chosen = {name: getattr(config, name) for name in (*USER_FUNCTIONS, "network_factory", "distribution")}
        return {name: value for name, value in chosen.items() if callable(value)}

    alone = {name: add(name, tiny()) for name in IDEAS}
    for first, second in itertools.product(IDEAS, repeat=2):
        if code_of(alone[first]).keys() & code_of(alone[second]).keys():
            with pytest.raises(ppo_mx.InputError, match="would replace"):
                add(second, alone[first])
        else:
            assert code_of(add(second, alone[first])) == code_of(alone[first]) | code_of(alone[second])


@pytest.mark.parametrize(
    "name", [name for name in IDEAS if idea(name).update_function and not idea(name).loss_function]
)
def test_an_ideas_update_uses_the_runs_loss_or_refuses_it(name):
    config = add("dual_clip", idea(name, total_steps=32))
    if name in ("adaptive_kl", "drac"):
        with pytest.raises(ppo_mx.InputError, match="would ignore loss_function"):
            ppo_mx.train(config, "run")
    else:
        assert column(ppo_mx.train(config, "run"), "dual_clip_fraction") == [0]


def test_two_ideas_cannot_share_the_name_of_a_setting():
    @dataclass(frozen=True, kw_only=True)
    class Other(ppo_mx.Config):
        dual_clip: bool = True

    with pytest.raises(ppo_mx.InputError, match="both add a setting named dual_clip"):
        idea("dual_clip").extend(Other)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("drac", {"env_factory": None}, "needs an env whose observations hold one"),
        ("curl", {"env_factory": None}, "needs an env whose observations hold one"),
        ("impala", {"env_factory": None}, "needs an env whose observation is one image"),
        ("squashed_gaussian", {"env": "CartPole-v1"}, "distribution is for continuous actions"),
        ("curriculum", {"env_factory": None}, "have an attribute 'start'"),
        ("kickstart", {"env": "Acrobot-v1"}, "takes a batch"),
        ("lagrangian", {"env_factory": None}, "cost"),
        ("pcgrad", {"loss_function": pqn.q_loss}, "value_loss"),
        ("reward_head", {"env": "Pendulum-v1"}, "needs Discrete actions"),
        ("pqn", {"env": "Pendulum-v1"}, "[Dd]iscrete actions"),
    ],
)
def test_an_idea_says_where_it_cannot_work(name, settings, message):
    with pytest.raises(ppo_mx.InputError, match=message):
        ppo_mx.train(idea(name, **settings), "run")
    assert not Path("run").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "turned_off"),
    [
        ("curl", {"contrastive_weight": 0}),
        ("icm", {"curiosity_weight": 0}),
        ("ppg", {"phase_iterations": 9}),
        ("redo", {"recycle_interval": 0}),
        ("rnd", {"bonus_weight": 0}),
        ("sil", {"imitation_steps": 0}),
    ],
)
def test_an_idea_changes_the_policy_on_a_dict_with_memory_masks_and_gsde(name, turned_off):
    everything = {"drop_observations": "more.1", "action_masks": True, "memory": "gru", "gsde_interval": 2}
    small = {"memory_size": 4, "hidden_sizes": [8], "horizon": 6, "sequence_length": 2, "epochs": 1, "total_steps": 36}
    config = idea(name, env=toy("Everything"), env_factory=None, learning_rate=0.01, **everything, **small)
    runs = [ppo_mx.train(config, "on"), ppo_mx.train(config.replace(**turned_off), "off")]
    on, off = (RunFolder(run).read_policy()["weights"]["network.trunk.dense.0.weight"] for run in runs)
    assert np.abs(on - off).max() > 1e-5


def test_ppg_takes_the_place_of_a_presets_phase_and_fitted_baseline():
    config = add("ppg", tiny(auxiliary_interval=8, baseline="fitted"))
    assert (config.phase_iterations, config.auxiliary_interval, config.baseline) == (8, None, "critic")


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"vector_env": "gymnasium", "horizon": 64}, {"paths": 3}], ids=str)
def test_rnd_trains_where_some_rows_take_no_step(settings):
    def count_idle(rollout):
        return {"idle": (~rollout.valid).sum()}

    run = ppo_mx.train(idea("rnd", **settings, rollout_hook=count_idle, learning_rate=1e-3, total_steps=256), "run")
    assert min(column(run, "idle")) > 0
    assert column(run, "novelty")[-1] < column(run, "novelty")[0]


# Values worked by hand


def loss_and_gradients(loss, config, *names, **numbers):
    """Return a loss on one sample, and its gradient by each of `names`. What is not given is 0, but the clip."""
    zeros = ["log_probs", "old_log_probs", "entropy", "values", "value_targets", "entropy_weight", "value_weight"]
    numbers = dict.fromkeys([*zeros, "advantages"], 0) | {"clip_range": 0.2} | numbers
    data = Fields({name: nd.array([number]) for name, number in numbers.items()})
    for name in names:
        data[name].attach_grad()
    with autograd.record():
        found = loss(nd, data, config)["loss"]
    found.backward()
    return pytest.approx(np.hstack([found.asnumpy(), *(data[name].grad.asnumpy()[0] for name in names)]), abs=1e-5)


@pytest.fixture
def started():
    """Returns a learner within an update, and a batch of one minibatch."""

    def start(config, observations=VECTORS):
        agent = new_agent(config.replace(**PLAIN_STEPS), observations)
        found = learner(agent)
        found.begin_iteration(0, np.random.default_rng(0))
        updates.enter_context(found._gluon.lent())
        return found, random_batch(agent, 16)

    with ExitStack() as updates:
        yield start


def weights_of(block):
    return np.concatenate([parameter.data().asnumpy().ravel() for parameter in block.collect_params().values()])


@pytest.mark.parametrize(
    ("ratio", "advantage", "expected"), [(5, -2, [6, 0]), (2, -2, [4, 4]), (5, 2, [-2.4, 0]), (0.5, 2, [-1, -1])]
)
def test_dual_clip_by_hand(ratio, advantage, expected):
    numbers = {"log_probs": math.log(ratio), "advantages": advantage, "dual_clip": 3}
    assert expected == loss_and_gradients(dual_clip.dual_clip_loss, tiny(), "log_probs", **numbers)


@pytest.mark.parametrize(
    ("policy", "advantage", "expected"), [(0.6, 1, [-2.4, 0]), (0.6, -1, [3, 3]), (0.44, 1, [-2.2, -2.2])]
)
def test_ewma_clips_against_the_proximal_policy_and_weighs_by_the_behaviour(policy, advantage, expected):
    def loss(F, data, config):
        return ppo_mx.ppo_loss(F, ewma.decoupled(data, nd.log(nd.array([0.4]))), config)

    numbers = {"log_probs": math.log(policy), "old_log_probs": math.log(0.2), "advantages": advantage}
    assert expected == loss_and_gradients(loss, tiny(), "log_probs", **numbers)


def test_ewmas_mean_by_hand(started):
    learner, batch = started(idea("ewma", proximal_decay=0.5))
    history = [weights_of(learner.network)]
    for _ in range(2):
        ewma.update(learner, batch)
        history.append(weights_of(learner.network))
    assert np.abs(history[2] - history[1]).max() > 0.01
    expected = (history[0] + 2 * history[1] + 4 * history[2]) / 7
    assert weights_of(learner.copy_network("proximal")) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("other", "expected"), [([-1, 1], [0.5, 0.5]), ([1, 1], [1, 0]), ([0, 0], [1, 0])])
def test_pcgrads_projection_by_hand(other, expected):
    found = pcgrad.projected({"a": np.ones(1), "b": np.zeros(1)}, {"a": np.array(other[:1]), "b": np.array(other[1:])})
    assert flatten(found).tolist() == expected


def test_pcgrad_steps_along_the_sum_of_the_two_projections(started):
    def step(update, sign, **settings):
        config = tiny(shared_trunk=True, entropy_weight=0, standardize_advantages="none", **settings)
        learner, batch = started(config)
        before = flatten(learner.weights())
        update(learner, batch | {"advantages": 100 * sign * batch.advantages})
        return flatten(learner.weights()) - before

    policy, value = step(ppo_mx.ppo_update, 1, value_weight=0), step(ppo_mx.ppo_update, 0)
    sign = -np.sign(policy @ value)  # With these advantages the two conflict.
    policy = sign * policy
    correction = -(policy @ value) * (value / (value @ value) + policy / (policy @ policy))
    assert np.abs(correction).max() > 1e-3
    assert step(pcgrad.update, sign) == pytest.approx(policy + value + correction, abs=1e-4)


def test_curls_loss_by_hand():
    queries = nd.array([[math.log(3), 0], [0, 0]])
    queries.attach_grad()
    with autograd.record():
        losses = curl.contrastive_loss(queries, nd.eye(2) / 2, bilinear=lambda keys: 2 * keys)
    losses.backward()
    assert losses.asnumpy() == pytest.approx(-np.log([3 / 4, 1 / 2]), abs=1e-5)
    assert queries.grad.asnumpy() == pytest.approx(np.array([[-1 / 4, 1 / 4], [1 / 2, -1 / 2]]), abs=1e-5)


def test_curls_keys_follow_the_network(started):
    learner, batch = started(idea("curl", key_rate=0.25), Catch.observation_space)
    before = weights_of(learner.network)
    curl.update(learner, batch)
    moved = weights_of(learner.network) - before
    assert np.abs(moved).max() > 0.01
    assert weights_of(learner.copy_network("keys")) == pytest.approx(before + moved / 4, abs=1e-6)


def test_icms_losses_by_hand():
    # The features are the observations, the inverse model's logits are the two, and action 1 is thought to add 1.
    module = SimpleNamespace(choices=2, encoder=nd.identity, inverse_model=nd.identity)
    module.forward_model = lambda inputs: inputs[:, :1] + inputs[:, 2:]
    observations = nd.array([[3]])
    observations.attach_grad()
    with autograd.record():
        inverse, forward = icm.Curiosity.forward(module, observations, nd.array([[1]]), nd.array([[3]]))
        total = inverse + forward
    total.backward()
    assert (inverse.asscalar(), forward.asscalar()) == pytest.approx((math.log(2), 0.5), abs=1e-5)
    assert observations.grad.asscalar() == pytest.approx(0.5 + 1, abs=1e-5)


def test_icm_pays_for_the_error_that_it_learns_to_lower():
    config = idea("icm", curiosity_weight=3, epochs=1, minibatch_size=32, learning_rate=0.003, total_steps=256)
    run = ppo_mx.train(config, "run")
    assert column(run, "curiosity_reward") == pytest.approx(3 * np.array(column(run, "forward_loss")), rel=1e-4)
    assert column(run, "inverse_loss")[-1] < column(run, "inverse_loss")[0]


@pytest.mark.parametrize(("value", "expected"), [(1, [2 + 0.2, -2, -0.2]), (4, [0, 0, 0])])
def test_sils_loss_by_hand(value, expected):
    config = idea("sil", imitation_value_weight=0.1)
    assert expected == loss_and_gradients(
        sil.sil_loss, config, "log_probs", "values", log_probs=-1, returns=3, values=value
    )


def test_sil_keeps_the_good_steps_of_whole_episodes_in_the_envs_units():
    def steps(observations, rewards, values, ended):
        fields = {"observations": observations, "rewards": rewards, "value_targets": rewards, "old_values": values}
        return ppo_mx.Batch(
            {name: np.array(row) for name, row in (fields | {"ended": ended, "env_indices": [0, 1]}).items()}
        )

    learner = SimpleNamespace(state={}, config=idea("sil"), scheduled={"gamma": 0.5}, reward_scale=2)
    assert len(sil.store(learner, steps([10, 11], [1, 1], [1, 0], [False, False])).returns) == 0
    learner.reward_scale = 4
    buffer = sil.store(learner, steps([20, 21], [2, 2], [3, 0], [True, False]))
    # Env 0 was paid 2 and then 8. Its first step expected 2, and its second 12.
    assert (buffer.observations.tolist(), buffer.returns.tolist()) == ([10], [6])
    assert learner.state["waiting"].observations.tolist() == [11, 21]


def test_pqns_returns_by_hand():
    ends = np.array([[False], [False], [True], [False]])
    rollout = Fields(
        {
            "outputs": np.array([[[0, 1]], [[4, -1e9]], [[2, 0]], [[7, 0]]]),
            "rewards": np.ones((4, 1)),
            "terminated": ends,
            "ended": ends,
            "valid": np.ones((4, 1), bool),
            "next_observations": None,
        }
    )
    learner = SimpleNamespace(action_space=Corridor.action_space, scheduled={"gamma": 0.5, "gae_lambda": 0.25})
    found = pqn.lambda_returns(rollout, learner, lambda *_: SimpleNamespace(outputs=np.full((4, 1, 2), 10.0)))
    second = 1 + 0.5 * (0.75 * 2 + 0.25 * 1)
    assert found["value_targets"].ravel() == pytest.approx([1 + 0.5 * (0.75 * 4 + 0.25 * second), second, 1, 6])


def test_pqns_loss_by_hand():
    assert loss_and_gradients(pqn.q_loss, tiny(), "outputs", outputs=[9, 5], actions=[1], value_targets=2) == [
        4.5,
        0,
        3,
    ]


def test_the_lagrangian_advantage_by_hand():
    blank = {"values": np.zeros((1, 1)), "next_values": np.zeros((1, 1)), "observations": 0, "next_observations": 0}
    ends = np.ones((1, 1), bool)
    rollout = Fields(blank | {"rewards": 8 * ends, "terminated": ends, "ended": ends, "info": {"cost": 30 * ends}})
    rollout._step = 0
    prediction = SimpleNamespace(cost_values=np.ones((1, 1, 1)))
    scheduled = {"gamma": 1, "gae_lambda": 1}
    found = lagrangian.targets(rollout, idea("lagrangian"), {"multiplier": 3}, lambda *_: prediction, scheduled)
    assert (found["advantages"].item(), found["cost_targets"].item()) == pytest.approx(((8 - 3 * 2) / 4, 3))


def test_dracs_loss_by_hand():
    def loss(F, data, config):
        return drac.drac_loss(F, data, config, lambda _: SimpleNamespace(values=data.shifted_values, kl=0.5))

    numbers = {"values": 1, "shifted_values": 3, "augmented_observations": 0, "augmentation_weight": 0.1}
    assert loss_and_gradients(loss, tiny(), "values", "shifted_values", **numbers) == [0.25, 0, 0.2]


def test_ppgs_phase_gets_old_targets_in_todays_units(started, monkeypatch):
    learner, batch = started(idea("ppg", phase_iterations=2))
    fitted = []
    monkeypatch.setattr(learner, "fit", lambda loss, samples, *_, **__: fitted.append(samples.value_targets))
    for scale in (4, 20):
        monkeypatch.setattr(type(learner), "reward_scale", scale)
        ppg.update(learner, batch | {"value_targets": np.ones(16)})
    assert fitted[-1] == pytest.approx([0.2] * 16 + [1] * 16)


@pytest.mark.parametrize("memory", ["none", "gru"])
def test_redo_recycles_a_dead_filter_and_unit_and_keeps_the_outputs(started, memory):
    config = idea("redo", dormancy=0, conv_filters=[3], conv_kernels=[4], conv_strides=[4], normalize_pictures=False)
    learner, batch = started(config.replace(memory=memory, memory_size=2), Catch.observation_space)
    learner.set_weights({"network.trunk.0.bias": [9, -99, 9], "network.trunk.1.bias": [99, 99, -999, 99]})
    before = learner.predict(batch.observations).values
    layers = redo.hidden_layers(learner)
    dormant = redo.dormant_units(learner, batch, layers)
    assert {name: np.flatnonzero(units).tolist() for name, units in dormant.items()} == {
        "network.trunk.0": [1],
        "network.trunk.1": [2],
    }
    redo.recycle(learner, dormant, layers)
    assert learner.weights()["network.trunk.0.bias"].tolist() == [9, 0, 9]
    assert learner.predict(batch.observations).values == pytest.approx(before)


def test_rnds_advantages_pass_over_a_reset():
    valid = np.array([[True], [False], [True]])
    rewards, values, after = np.array([[[1], [99], [2]], [[1], [99], [4]], [[99], [99], [8]]])
    assert rnd.endless_gae(rewards, values, after, valid, 0.5, 0.5).ravel().tolist() == [2 + 2 / 4, 0, 2]


@pytest.mark.parametrize(("kl", "beta"), [(0.02, 8), (0.01, 4), (0.005, 2)])
def test_beta_follows_the_kl(kl, beta):
    assert adaptive_kl.next_beta(4, kl, 0.01) == beta


def test_beta_adapts_to_the_kl_after_the_update():
    # During a single step the KL is still 0.
    run = ppo_mx.train(idea("adaptive_kl", epochs=1, num_minibatches=1, learning_rate=0.05, kl_target=1e-4), "run")
    assert column(run, "beta")[:2] == [1, 2]


@pytest.mark.parametrize("precision", ["float32", pytest.param("bfloat16", marks=needs_bfloat16)])
def test_the_reward_head_learns_the_reward(precision):
    settings = {"env": toy("Cue"), "total_steps": 1600, "learning_rate": 0.01, "epsilon": 0.5, "precision": precision}
    first, *_, last = column(ppo_mx.train(idea("reward_head", **settings), "run"), "reward_error")
    assert last < 0.01 < 0.2 < first


@pytest.mark.slow
def test_curiosity_goes_further_than_chance():
    def note_furthest(rollout):
        return {"furthest": rollout.observations.argmax(axis=2).max()}

    settings = {"num_envs": 8, "horizon": 40, "minibatch_size": 160, "epochs": 4, "total_steps": 16_000}
    config = idea("rnd", **settings, learning_rate=2e-3, env_factory=Corridor, predictor_rate=4)
    furthest = column(ppo_mx.train(config.replace(rollout_hook=note_furthest), "run"), "furthest")
    assert max(furthest) >= 15 > 10 > furthest[0]


def test_rnds_deviation_by_hand():
    valid = np.array([[True], [False], [True]])
    assert rnd.return_deviation(np.array([[2], [99], [3]]), valid, 0.5, {}) == 1  # The sums are 2 and 4.


def test_a_shift_moves_the_whole_image():
    images = np.zeros((200, 2, 5, 5), np.uint8)
    images[:, :, 2, 2] = 9
    moved = parts.shifted(images, 1, np.random.default_rng(0))
    assert (moved.sum(axis=(2, 3)) == 9).all()
    assert (moved[:, 0] == moved[:, 1]).all()
    assert set(map(tuple, np.argwhere(moved[:, 0])[:, 1:])) == set(itertools.product((1, 2, 3), repeat=2))


@pytest.mark.slow
def test_an_idea_is_swept_over_its_own_setting(cli):
    flags = ["--seeds=1", "--grid", "dual-clip", "2", "3,2", "--sweep-dir=sweep"]
    Path("dual.py").write_text(inspect.getsource(dual_clip).replace("experiments.hyperparams", "frozen_presets"))
    assert cli("sweep", "dual.py", *TINY_FLAGS, *flags).status == 0
    assert [column(file.parent, "dual_clip")[0] for file in sorted(Path("sweep").glob("*seed*/config.json"))] == [2, 3]


def test_the_manuals_update_in_plain_gluon_is_the_default_one(train):
    section = (ROOT / "docs/ideas.md").read_text(encoding="utf-8").partition("## Plain Gluon")[2]
    Path("manual.py").write_text(section.split("```python")[1].split("```")[0])
    update = runpy.run_path("manual.py")["update"]
    plain, default = train("plain", update_function=update, total_steps=32), train("default", total_steps=32)
    assert weights(plain) == pytest.approx(weights(default), abs=1e-5)
