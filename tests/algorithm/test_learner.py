"""A user's advantage function and update function, and what the learner does for them."""

import random
from collections import Counter as Tally
from collections import defaultdict, deque

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import ppo_mx
from helpers import FRAMES, assert_same_run, column, stop_at, toy, weights
from ppo_mx import Batch, InputError, RunError, gae, gae_targets, ppo_loss, ppo_update, trees
from ppo_mx.algorithm.minibatches import find_sequences
from ppo_mx.arrays import Parts
from ppo_mx.networks import MlpActorCritic
from ppo_mx.run_folder.folder import RunFolder
from toy_envs import Dial
from two_workers import calm_and_resumed


def value_loss(F, data, config):
    return {"loss": F.square(data.values - data.value_targets)}


def cloning(F, data, config):
    return {"loss": -data.log_probs}


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"workers": 2, "memory": "gru", "paths": 3}], ids=str)
def test_our_defaults_are_the_public_functions(train, settings):
    named = {"advantage_function": "ppo_mx:gae_targets", "update_function": "ppo_mx:ppo_update"}
    assert_same_run(train("named", scale_rewards=True, **named, **settings), train(scale_rewards=True, **settings))


def test_rewards_and_values_share_their_units(train):
    def advantages_of(rollout, config):
        steps = rollout.rewards, rollout.values, rollout.next_values, rollout.terminated, rollout.ended
        return gae(*steps, config.gamma, config.gae_lambda)

    def hook(rollout, config, predict):
        assert predict(rollout.observations).values == pytest.approx(rollout.values, rel=1e-4, abs=1e-4)
        return {"in_hook": advantages_of(rollout, config).mean()}

    def update(learner, batch):
        assert learner.predict(batch.observations).values == pytest.approx(batch.old_values, abs=1e-4)
        ppo_update(learner, batch)
        return {"in_update": batch.advantages.mean() / batch.rewards.mean()}  # Every raw reward is 1.

    settings = {"env": toy("Counter"), "learning_rate": 0.02, "log_interval": 1, "scale_rewards": True}
    run = train(rollout_hook=hook, update_function=update, **settings)
    assert column(run, "in_hook")[1:] == pytest.approx(column(run, "in_update")[1:], abs=1e-3)  # once a scale is known


def test_the_reward_scale_gives_the_envs_units(train):
    def update(learner, batch):
        return {"reward": batch.rewards.mean() * learner.reward_scale, "scale": learner.reward_scale}

    run = train(env=toy("Counter"), update_function=update, scale_rewards=True, gamma=1)
    assert column(run, "reward") == pytest.approx([1, 1])
    assert column(run, "scale") == pytest.approx([np.std([1, 2, 3, 4])] * 2)


def test_a_learner_lets_go_of_the_rollout_after_the_update(train):
    learners = []
    train(update_function=lambda learner, batch: learners.append(learner))
    with pytest.raises(InputError, match="only during an update"):
        learners[0].refresh_targets()


def test_the_steps_of_every_fit_are_counted_whichever_is_returned(train):
    def update(learner, batch):
        ppo_update(learner, batch)
        return ppo_update(learner, batch)

    assert column(train(update_function=update), "gradient_steps") == [8, 8]


def test_it_clones_a_data_set_as_the_env_gives_it(train):
    def update(learner, batch):
        learner.fit(cloning, {"observations": [-1, 0, 1] * 8, "actions": [2, 1, 0] * 8}, 10, learning_rate=0.02)

    run = train(env=toy("Offset"), update_function=update, normalize_observations=True)
    assert ppo_mx.evaluate(run)["mean_return"] == 1
    assert column(run, "gradient_steps") == [20, 20]


@pytest.mark.parametrize("optimizer", [None, "soap", "mxnet.optimizer:Adam"])
def test_a_fit_can_be_limited_to_some_weights(train, optimizer):
    def update(learner, batch):
        ppo_update(learner, batch)
        before = learner.weights()
        learner.fit(ppo_loss, batch, weights="network.value_head", optimizer=optimizer, learning_rate=0.1)
        moved = [name for name, array in learner.weights().items() if (array != before[name]).any()]
        return {"right": moved == ["network.value_head.weight", "network.value_head.bias"]}

    run = train(update_function=update, weight_decay=0.1, callbacks=stop_at(64))
    assert_same_run(ppo_mx.resume(run), train("calm", update_function=update, weight_decay=0.1))
    assert set(column(run, "right")) == {1}


@pytest.mark.parametrize("eager", [False, True])
def test_one_loss_leaves_no_gradient_for_the_next(train, eager):
    def update(learner, batch):
        ppo_update(learner, batch)
        before = learner.weights()["network.policy_head.weight"]
        learner.fit(value_loss, batch)
        return {"moved": np.abs(learner.weights()["network.policy_head.weight"] - before).max()}

    assert column(train(update_function=update, optimizer="sgd", eager=eager), "moved") == [0, 0]


def test_refreshed_targets_have_the_present_values(train):
    def counting(rollout, config, state):
        state["calls"] = state.get("calls", 0) + 1
        return gae_targets(rollout, config)

    def update(learner, batch):
        learner.set_weights({"network.value_head.weight": np.zeros((1, 64)), "network.value_head.bias": [2]})
        fresh = learner.refresh_targets()
        assert np.array_equal(fresh.old_log_probs, batch.old_log_probs)
        return {"target": fresh.value_targets.mean(), "calls": learner.state["calls"]}

    run = train(env=toy("Counter"), gamma=0.5, gae_lambda=0, advantage_function=counting, update_function=update)
    assert (column(run, "target"), column(run, "calls")) == ([(2 + 2 + 2 + 1) / 4] * 2, [1, 4])


def test_fresh_advantages_are_made_before_each_further_epoch(train):
    def update(learner, batch):
        for epoch in range(3):
            learner.fit(ppo_loss, learner.refresh_targets() if epoch else batch, 1)

    fresh, by_hand = train("fresh", fresh_advantages=True, epochs=3), train("by-hand", update_function=update)
    assert trees.same(weights(fresh), weights(by_hand))
    assert not trees.same(weights(fresh), weights(train("stale", epochs=3)))
    for name in ("gradient_steps", "value_loss"):
        assert column(fresh, name) == pytest.approx(column(by_hand, name))


def test_a_refresh_finds_the_advantage_functions_state_as_it_first_was(train):
    def counting(rollout, config, state):
        state["visits"] = state.get("visits", 0) + 1
        return gae_targets(rollout, config) | {"bonus": 1 + 1 / state["visits"], "factor": state.get("factor", 0)}

    def update(learner, batch):
        learner.state["factor"] = learner.step + 1  # What the update itself changes is seen.
        refreshed = [learner.refresh_targets() for _ in range(2)][-1]
        return {"first": batch.bonus[0], "later": refreshed.bonus[0], "factor": refreshed.factor[0]}

    run = train(advantage_function=counting, update_function=update, total_steps=64, log_interval=1)
    assert column(run, "first") == column(run, "later") == [2, 1.5]
    assert column(run, "factor") == [1, 33]


def test_advantages_are_standardised_once_over_the_rollout(train):
    def update(learner, batch):
        assert (batch.advantages.mean(), batch.advantages.std()) == pytest.approx((0, 1))
        better = batch.take(batch.advantages > np.median(batch.advantages))
        seen = learner.fit(lambda F, data, config: {"loss": data.advantages + 0 * data.values}, better, 1)["loss"]
        return {"error": seen - better.advantages.mean(), "expected": better.advantages.mean()}

    run = train(standardize_advantages="rollout", update_function=update, total_steps=32)
    assert column(run, "expected")[0] > 0.5
    assert column(run, "error") == pytest.approx([0], abs=1e-6)


def test_gamma_and_the_lambdas_follow_their_schedules(train):
    def targets(rollout, config, scheduled):
        steps = rollout.rewards, rollout.values, rollout.next_values, rollout.terminated, rollout.ended
        found = gae_targets(rollout, config)
        assert found["advantages"] == pytest.approx(gae(*steps, scheduled["gamma"], scheduled["gae_lambda"]))
        errors = gae(*steps, scheduled["gamma"], scheduled["value_lambda"])
        assert found["value_targets"] == pytest.approx(rollout.values + errors)
        return found

    def update(learner, batch):
        return {"scale": learner.reward_scale}

    rising = ppo_mx.Schedule(0.0, 1.0)
    settings = {"gamma": rising, "gae_lambda": ppo_mx.Schedule(0.9, 0.1), "value_lambda": rising, "log_interval": 1}
    settings |= {"env": toy("Counter"), "scale_rewards": True, "total_steps": 64}
    run = train(advantage_function=targets, update_function=update, **settings)
    assert column(run, "gamma") == [0, 0.5]
    assert column(run, "scale") == pytest.approx([0.1, np.std([1, 1, 1, 1, 1, 1.5, 1.75, 1.875])])


def test_policy_kl_sees_what_epsilon_hides_and_value_std_a_dead_network(train):
    def update(learner, batch):
        weights = {name: 0 * array for name, array in learner.weights().items()}
        learner.set_weights(weights | {"network.policy_head.bias": [0, np.log(3) * (learner.step > 0)]})

    run = train(update_function=update, epsilon=1.0, total_steps=64, log_interval=1)
    assert column(run, "policy_kl")[1] == pytest.approx(0.5 * np.log(0.5 / 0.25) + 0.5 * np.log(0.5 / 0.75))
    assert column(run, "value_std")[0] > 0
    assert column(run, "value_std")[1] == 0


@pytest.mark.parametrize("eager", [False, True])
def test_a_second_pass_on_a_field_that_is_not_normalised_is_refused(train, eager):
    def hook(rollout):
        rollout.next_obs = rollout.next_observations

    def loss(F, data, config, network):
        noisy = network(data.observations + 0.1 * data.next_obs)  # This begins with what is normalised.
        return {"loss": noisy.values + network(1 * data.next_obs).values}

    with pytest.raises(InputError, match="given next_obs, which is not normalised"):
        train(rollout_hook=hook, loss_function=loss, normalize_observations=True, eager=eager)


@pytest.mark.parametrize(("target_kl", "steps", "reached"), [(1e-5, 1, 1), (100, 3, 0)])
def test_target_kl_ends_all_epochs_of_fresh_advantages(train, target_kl, steps, reached):
    run = train(fresh_advantages=True, epochs=3, num_minibatches=1, learning_rate=0.02, target_kl=target_kl)
    assert (column(run, "gradient_steps")[0], column(run, "reached_target_kl")[0]) == (steps, reached)


@pytest.mark.parametrize("eager", [False, True])
def test_a_python_number_that_changes_reaches_the_loss(train, eager):
    level = [0]

    def hook(rollout, step):
        level[0] = step // 32

    def loss(F, data, config):
        return ppo_loss(F, data, config) | {"level": F.ones_like(data.values) * level[0]}

    assert column(train(rollout_hook=hook, loss_function=loss, eager=eager, log_interval=1), "level") == [0, 1, 2, 3]


def test_a_python_number_that_changes_in_the_network_is_found_out(train):
    gain = [1]

    class Scaled(MlpActorCritic):
        def hybrid_forward(self, F, observations):
            return super().hybrid_forward(F, observations * gain[0])

    with pytest.raises(InputError, match="Python value that has changed"):
        train(network_factory=lambda num_outputs: Scaled(num_outputs), rollout_hook=lambda rollout: gain.insert(0, 2))


@pytest.mark.parametrize("settings", [{"normalize_pictures": True}, {"memory": "lstm", "memory_size": 4}], ids=str)
def test_a_second_pass_on_the_same_images_gives_the_same_outputs(train_on, settings):
    def loss(F, data, config, network):
        gaps = [F.abs(network(images).values - data.values) for images in (data.observations, data.same_observations)]
        return ppo_loss(F, data, config) | {"gap": gaps[0] + gaps[1]}

    def update(learner, batch):
        return learner.fit(loss, batch | {"same_observations": batch.observations})

    assert column(train_on(FRAMES, update_function=update, precision="float32", **settings), "gap")[0] < 1e-4


class Noisy(MlpActorCritic):
    def hybrid_forward(self, F, observations):
        logits, values = super().hybrid_forward(F, observations)
        return logits, values, {"noise": F.random.normal_like(F.stop_gradient(values))}


def noisy_hook(rollout, predict):
    rollout.rewards += predict(rollout.observations).noise + np.random.normal() + random.random()


def test_randomness_resumes(train):
    def loss(F, data, config):
        return {"loss": ppo_loss(F, data, config)["loss"] + data.noise * data.values}

    settings = {
        "network_factory": lambda num_outputs: Noisy(num_outputs),
        "rollout_hook": noisy_hook,
        "loss_function": loss,
    }
    assert_same_run(ppo_mx.resume(train(callbacks=stop_at(64), **settings)), train("calm", **settings))


def dials(num_envs):
    return gym.vector.SyncVectorEnv([Dial] * num_envs, autoreset_mode="SameStep") if num_envs else Dial()


def turning(learner, batch):
    learner.set_env_attr("dial", 10 + learner.step)
    return ppo_update(learner, batch)


PLACES = [{"env_factory": Dial}, {"env_factory": Dial, "env_workers": 2}, {"env_factory": Dial, "workers": 2}]


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [*PLACES, {"env_factory": dials}], ids=["local", "env workers", "workers", "vector"]
)
def test_an_attribute_reaches_every_env_from_its_next_episode_on(settings):
    calm, resumed = calm_and_resumed(12, update_function=turning, horizon=6, total_steps=36, **settings)
    assert column(calm, "return", "episodes") == [4, 4, 4, 4, 40, 40, 40, 40]
    assert ppo_mx.evaluate(calm)["mean_return"] == 4
    if settings["env_factory"] is Dial:
        assert_same_run(resumed, calm)
    assert column(resumed, "return", "episodes")[2:4] == ([4, 4] if settings["env_factory"] is Dial else [40, 40])


def reading_infos(rollout):
    assert rollout.info["pair"].shape == (16, 2, 2)
    assert np.array_equal(rollout.info["pair"][..., 0], rollout.times + 1)
    return {"gaps": np.isnan(rollout.info["last"]).mean()}


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [*PLACES, {"env_factory": dials}], ids=["local", "env workers", "workers", "vector"]
)
def test_each_steps_info_arrives(train, settings):
    assert column(
        train(step_info_keys="pair,last", rollout_hook=reading_infos, total_steps=32, **settings), "gaps"
    ) == [0.75]


def storing(rollout, state):
    state["from_hook"] = state.get("from_hook", 0) + 1


def keeping(learner, batch):
    kept = learner.state.setdefault("kept", deque(maxlen=2))
    kept.append(batch)
    assert len(kept) == 1 or not np.array_equal(kept[0].observations, batch.observations)
    learner.fit(ppo_loss, Batch.join(kept))
    return {
        "from_hook": learner.state["from_hook"],
        "samples": learner.average(len(batch.actions)),
        "own": len(batch.actions),
    }


@pytest.mark.slow
def test_each_worker_keeps_its_own_buffer_and_sees_the_hooks_state():
    settings = {"rollout_hook": storing, "update_function": keeping, "workers": 2, "num_envs": 3}
    calm, resumed = calm_and_resumed(96, total_steps=192, **settings)
    assert_same_run(resumed, calm)
    assert [column(resumed, name)[-1] for name in ("from_hook", "samples", "own")] == [4, 24, 24]
    with pytest.raises(InputError, match="Resume with --workers 2"):
        ppo_mx.resume(resumed, total_steps=288, workers=1)


def setting_own_weights(learner, batch):
    learner.set_weights({"network.value_head.bias": [batch.observations.sum()]})


def fitting_if_large(learner, batch):
    return ppo_update(learner, batch) if len(batch.actions) > 16 else None


def failing_if_small(learner, batch):
    return ppo_update(learner, batch) if len(batch.actions) > 16 else batch.typo


@pytest.mark.slow
@pytest.mark.parametrize(
    ("update", "error", "message"),
    [
        (setting_own_weights, InputError, "gave learner.set_weights different arguments"),
        (fitting_if_large, InputError, r"learner.fit\(ppo_loss\) and the function's end"),
        (failing_if_small, RunError, "batch.typo"),
    ],
)
def test_workers_that_part_ways_are_stopped(train, tmp_path, update, error, message):
    with pytest.raises(error, match=message):
        train(update_function=update, workers=2, num_envs=3)
    assert not (tmp_path / "run").exists()


def fitting(**changes):
    return {"update_function": lambda learner, batch: learner.fit(ppo_loss, batch | changes)}


def calling(method, *arguments, **options):
    return {"update_function": lambda learner, batch: getattr(learner, method)(*arguments, **options)}


def targets(**changes):
    return {"advantage_function": lambda rollout, config: gae_targets(rollout, config) | changes}


def with_term(term):
    return {"loss_function": lambda F, data, config: {"loss": ppo_loss(F, data, config)["loss"] + term(F, data)}}


ONE = {"observations": np.zeros((1, 4))}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (targets(advantages=np.zeros(32)), r"advantages must be numbers whose shape is \(T, N\)"),
        (targets(value_targets=np.zeros((16, 2, 1))), r"value_targets must be numbers whose shape is \(T, N\)"),
        (targets(bonus=np.full((16, 2), np.nan)), "advantage function left a NaN or infinite number in bonus"),
        (targets(log_probs=np.zeros((16, 2))), "'log_probs' cannot be set"),
        ({"advantage_function": lambda rollout: rollout.rewards}, "must return a dict"),
        ({"step_info_keys": "cost", "rollout_hook": lambda r: setattr(r, "c", r.info["cost"])}, r"no info\['cost'\]"),
        (fitting(mine=np.zeros(5)), r"mine must be numbers of shape \(32,\)"),
        (fitting(advantages=np.zeros((32, 1))), r"advantages must be numbers of shape \(32,\)"),
        (fitting(mine=np.full(32, np.inf)), "mine hold a NaN or infinite"),
        (fitting(actions=np.full(32, 2)), "must be 0-based indices"),
        (fitting(values=np.zeros(32)), "cannot have an entry 'values'"),
        (fitting(observations=np.zeros((32, 5))), r"with rows of \(4,\)"),
        (calling("fit", value_loss, {"value_targets": [1]}), 'has "observations"'),
        (calling("fit", value_loss, {"observations": np.zeros((0, 4)), "value_targets": []}), "no samples"),
        (calling("fit", value_loss, ONE, weights="network.head"), "No trained weight or layer is named"),
        (calling("fit", value_loss, ONE, optimizer="adamw"), "expected adam"),
        (calling("set_weights", {"network.value_head.bais": [1]}), "Did you mean network.value_head.bias"),
        (calling("set_weights", {"network.value_head.bias": [1, 2]}), r"has the shape \(1,\)"),
        (calling("set_weights", {"network.value_head.bias": [np.nan]}), "NaN"),
        (calling("set_env_attr", "gravety", 1), "have an attribute 'gravety'"),
        (calling("set_env_attr", "gravity", object()), "cannot hold the object"),
        (calling("weights"), "single numbers to log"),
        ({"update_function": lambda learner, batch: learner.state.update(f=print)}, "cannot hold the builtin"),
        (with_term(lambda F, data: data.values * np.random.normal()), "Draw with F.random"),
        (with_term(lambda F, data: F.make_loss(data.values)), "produces its own gradient"),
        (with_term(lambda F, data: F.log(-F.abs(data.values))), "became NaN"),
        (
            with_term(lambda F, data: data.entropy_weight * F.broadcast_sub(data.values, F.mean(data.values)))
            | {"entropy_weight": ppo_mx.Schedule(0, 1)},
            "mixes the samples",
        ),
    ],
)
def test_misuse_is_named_before_the_folder_is_made(train, tmp_path, settings, message):
    with pytest.raises((InputError, RunError), match=message):
        train(**settings)
    assert not (tmp_path / "run").exists()


def test_a_policy_predicts_for_the_envs_observations_and_for_a_rollouts(train):
    policy = ppo_mx.load(train(env=toy("Offset"), scale_rewards=True))
    plain, encoded = policy.predict([-1, 0, 1]), policy.predict(np.eye(3, dtype="f")[None])
    assert (plain.outputs.tolist(), encoded.outputs.shape) == (encoded.outputs[0].tolist(), (1, 3, 3))
    assert plain.values == pytest.approx(policy.value([-1, 0, 1]))
    assert policy.predict([0], masks=[[0, 1, 0]]).outputs.argmax() == 1


def test_a_cube_of_pixels_is_not_guessed_at(train_on):
    policy = ppo_mx.load(train_on(spaces.Box(0, 255, (4, 4, 4), np.uint8), picture_layout="channels_last"))
    images = np.arange(64, dtype=np.uint8).reshape(1, 4, 4, 4)
    with pytest.raises(InputError, match="from_rollout"):
        policy.predict(images)
    assert policy.predict(images, from_rollout=False).values == policy.value(images)
    assert policy.predict(images.transpose(0, 3, 1, 2), from_rollout=True).values == policy.value(images)


def test_sequences_are_found_in_any_selection_of_rows():
    sequences, starts = find_sequences(np.array([5, 0, 4, 1, 3, 4]), np.zeros(6), 4)
    assert sequences.tolist() == [[1, 3, 4, -1], [2, -1, -1, -1], [5, 0, -1, -1]]
    assert starts.tolist() == [False, True, True, False, True, True]


def test_containers_come_back_as_they_were():
    parts = Parts({"a": np.ones(2)})
    tree = [deque([1], 3), Tally(a=2), defaultdict(list, {1: [2]}), Batch(observations=parts), (np.float32(1), {3})]
    assert repr(trees.copied(tree)) == repr(tree)
    assert trees.copied(tree)[3].observations["a"].tolist() == [1, 1]


@pytest.mark.parametrize("settings", [{"distribution": "beta"}, {"state_dependent_std": True}], ids=str)
def test_other_distributions_learn_load_and_export(cli, train, settings):
    longer = {"num_envs": 16, "horizon": 8, "minibatch_size": 64, "epochs": 4, "total_steps": 5000}
    run = train(env=toy("Target"), learning_rate=ppo_mx.Schedule(0.004, 0), entropy_weight=0.2, **longer, **settings)
    assert ppo_mx.load(run).act([[0], [1]], deterministic=True).ravel() == pytest.approx([3, 4], abs=0.15)
    assert cli("export", run, "--output=policy.onnx").status == 0
    assert (RunFolder(run).read_policy()["sampler"] is None) == ("distribution" not in settings)
    assert np.isfinite(weights(run)).all()
