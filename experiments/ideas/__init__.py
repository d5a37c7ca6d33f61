"""Research ideas. Each module has a function of its own name, which puts the idea on any config:

    from experiments.hyperparams.atari_fast import config as atari_fast
    from experiments.ideas.ewma import ewma

    config = ewma(atari_fast)

Each also has a `config` of its own, on a small task: ppo-mx train experiments/ideas/ewma.py
"""
