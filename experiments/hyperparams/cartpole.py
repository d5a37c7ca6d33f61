"""CartPole-v1 to a return of 500, in under a minute."""

from ppo_mx import Config, Schedule

# The RL Baselines3 Zoo's CartPole settings, with annealed epsilon and a clipped value loss added.
# It looks further ahead than theirs, so that the cart never drifts off the track.
config = Config(
    env="CartPole-v1",
    total_steps=99_840,  # the last whole rollout within 100,000 steps
    num_envs=8,
    horizon=32,
    epochs=20,
    minibatch_size=256,
    gamma=0.99,
    gae_lambda=0.9,
    entropy_weight=0.0,
    learning_rate=Schedule(1e-3, 0.0),
    clip_range=Schedule(0.2, 0.0),
    epsilon=Schedule(1.0, 0.0, 20_000),
    value_clip_range=4.0,  # values climb to 100, so the ratio's 0.2 would hold them back
    log_interval=5_000,
    eval_interval=25_000,
    eval_episodes=50,
    checkpoint_interval=25_000,
)
