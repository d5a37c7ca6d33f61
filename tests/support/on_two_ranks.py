"""Run under mpiexec by test_mpi.py. An assertion that fails aborts the job."""

import numpy as np
from numpy.testing import assert_allclose

import ppo_mx
from helpers import flatten, learner, new_agent, random_batch, tiny, update
from ppo_mx.algorithm.minibatches import minibatches
from ppo_mx.algorithm.normalization import FittedBaseline, RunningMoments
from ppo_mx.algorithm.ppo import PPO
from ppo_mx.parallel.ranks import ALONE, Ranks
from ppo_mx.runtime.optimizers import merged

ranks = Ranks.of_mpi_job()


def results(group, rows, **settings):
    agent = new_agent(tiny(epochs=3, num_minibatches=1, **settings))
    batch = random_batch(agent, 20).take(rows)
    ppo = learner(agent, ranks=group)
    metrics = update(ppo, batch)
    means = merged(group.gather(ppo.optimizers[""].state())).get("means", {"": np.zeros(1)})
    moments, baseline = RunningMoments((3,)), FittedBaseline(3, 1.0)
    moments.update(batch["observations"], group)
    baseline.fit(batch["observations"], np.arange(20)[rows], batch["value_targets"], group)
    arrays = flatten(agent.model.state()), flatten(means), moments.variance
    return np.concatenate([*arrays, baseline.coefficients, list(metrics.values())])


for boundary in (13, 19):
    own = slice(boundary) if ranks.is_leader else slice(boundary, 20)
    for settings in (
        {},
        {"standardize_advantages": "rollout"},
        {"target_kl": 1e-7},
        {"optimizer": "mxnet.optimizer:Adamax"},
    ):
        assert_allclose(results(ranks, own, **settings), results(ALONE, slice(20), **settings), atol=1e-5)


class Unshuffled:
    def permutation(self, count):
        return np.arange(count)


def after_two_minibatches(group, rows):
    agent = new_agent(tiny(epochs=2, num_minibatches=2))
    batch = random_batch(agent, 20).take(rows)
    update(learner(agent, ranks=group), batch, rng=Unshuffled())
    return flatten(agent.model.state())


# Each half of the samples is one minibatch, of which the first rank has seven.
own = (np.arange(20) % 10 < 7) == ranks.is_leader
assert_allclose(after_two_minibatches(ranks, own), after_two_minibatches(ALONE, slice(20)), atol=1e-5)

# Unequal shares never make a minibatch too large.
rows = np.arange(5 if ranks.is_leader else 7)[:, None]
assert [size for _, size in minibatches(rows, 1, 3, np.random.default_rng(0), ranks)] == [4] * 3

# A state that two ranks saved goes on in one process.
for optimizer in ("soap", "mxnet.optimizer:Adam"):
    agent = new_agent(tiny(epochs=3, num_minibatches=1, optimizer=optimizer))
    ppo, batch, alone = learner(agent, ranks=ranks), random_batch(agent, 20), new_agent(agent.config)
    half = batch.take(ranks.share(20))
    update(ppo, half)
    alone.restore(agent.state())
    resumed = learner(alone)
    resumed.optimizers[""].restore(merged(ranks.gather(ppo.optimizers[""].state())))
    update(ppo, half)
    update(resumed, batch)
    assert_allclose(flatten(agent.model.state()), flatten(alone.model.state()), atol=1e-4)

iterate = PPO.iterate


def iterate_and_compare(self):
    result = iterate(self)
    assert len(set(ranks.gather(flatten(self.agent.model.state()).tobytes()))) == 1
    return result


PPO.iterate = iterate_and_compare
# With minibatches of one sample, the rank that has fewer gets empty ones.
config = tiny(num_envs=3, paths=5, minibatch_size=1, total_steps=10_000, eval_interval=10_000, eval_episodes=1)
ppo_mx.train(config, "run", callbacks=[lambda iteration: iteration.step > 300 and iteration.stop()])
