"""LunarLander-v3. Needs the box2d extra."""

from experiments.hyperparams.discrete import config as discrete

config = discrete.replace(
    env="LunarLander-v3",
    total_steps=999_424,  # the last whole rollout within a million steps
    num_envs=16,
    horizon=128,
    minibatch_size=256,
    # The landing bonus comes hundreds of steps late. With a shorter view the lander learns to hover.
    gamma=0.999,
    gae_lambda=0.98,
    log_interval=10_000,
    eval_interval=200_000,
)
