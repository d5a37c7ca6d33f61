"""PPO on CartPole in a Gluon loop of your own, from ppo_mx's block, `gae` and `ppo_loss`: python own_loop.py"""

from typing import Any

import gymnasium as gym
import numpy as np

import ppo_mx
from ppo_mx.networks import MlpActorCritic, autograd, nd

import mxnet as mx  # isort: skip  (after ppo_mx, which prepares its import)

CONFIG = ppo_mx.Config(num_envs=8, horizon=64, epochs=4, minibatch_size=256)


def collect(network: Any, envs: Any, observations: np.ndarray) -> tuple[dict[str, Any], np.ndarray, np.ndarray]:
    """Play `horizon` steps. Return the samples, the returns of the episodes that ended, and the next observations."""
    steps = []
    returns = []
    for _ in range(CONFIG.horizon):
        logits, values = network(nd.array(observations))
        actions, log_probs = nd.random.multinomial(nd.softmax(logits), get_prob=True)
        following, rewards, terminated, truncated, info = envs.step(actions.asnumpy())
        ended = terminated | truncated
        successors = following.copy()  # Where an episode has ended, `following` begins the next one.
        if ended.any():
            successors[ended] = np.stack(info["final_obs"][ended])
            returns += info["final_info"]["episode"]["r"][ended].tolist()
        next_values = network(nd.array(successors))[1]
        outputs = [array.asnumpy() for array in (actions, log_probs, values, next_values)]
        steps.append((observations, *outputs, 0.1 * rewards, terminated, ended))  # Values near 1 are learned sooner.
        observations = following

    seen, actions, log_probs, values, next_values, rewards, terminated, ended = map(np.array, zip(*steps, strict=True))
    advantages = ppo_mx.gae(rewards, values, next_values, terminated, ended, gamma=0.98, gae_lambda=0.9)
    samples = {"observations": seen, "actions": actions, "old_log_probs": log_probs}
    samples["value_targets"] = advantages + values
    samples["advantages"] = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    return {name: np.concatenate(array) for name, array in samples.items()}, np.array(returns), observations


def update(network: Any, trainer: Any, samples: dict[str, Any], rng: np.random.Generator) -> None:
    count = len(samples["actions"])
    for _ in range(CONFIG.epochs):
        for rows in rng.permutation(count).reshape(-1, CONFIG.minibatch_size):
            data = ppo_mx.LossData({name: nd.array(array[rows]) for name, array in samples.items()})
            data |= {"clip_range": 0.2, "value_weight": 0.5, "entropy_weight": 0.01}
            with autograd.record():
                logits, values = network(data.observations)
                log_probs = nd.log_softmax(logits)
                entropy = -nd.sum(nd.exp(log_probs) * log_probs, axis=1)
                data |= {"log_probs": nd.pick(log_probs, data.actions), "entropy": entropy, "values": values}
                loss = ppo_mx.ppo_loss(nd, data, CONFIG)["loss"].mean()
            loss.backward()
            trainer.step(1)


def train(iterations: int = 60, seed: int = 1) -> list[float]:
    """Train, and return the return of each episode."""
    mx.random.seed(seed)
    rng = np.random.default_rng(seed)
    make_envs = [lambda: gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1"))] * CONFIG.num_envs
    envs = gym.vector.SyncVectorEnv(make_envs, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)
    observations, _ = envs.reset(seed=seed)
    network = MlpActorCritic(num_outputs=2)
    network.initialize()
    network.hybridize()
    trainer = mx.gluon.Trainer(network.collect_params(), "adam", {"learning_rate": 2e-3})
    all_returns = []
    for _ in range(iterations):
        samples, returns, observations = collect(network, envs, observations)
        update(network, trainer, samples, rng)
        all_returns += returns.tolist()
    return all_returns


if __name__ == "__main__":
    print(f"The last 20 episodes have a mean return of {np.mean(train()[-20:]):.0f}.")
