import gymnasium as gym

import ppo_mx

BONUS = 1


def make_env():
    return gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: BONUS * reward)


config = ppo_mx.Config(env_factory=make_env, auxiliary_interval=3, scale_rewards=True, hidden_sizes=(8,))
