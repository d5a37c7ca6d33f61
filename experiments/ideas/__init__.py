"""Research ideas, each in one hyperparameter module: ppo-mx train experiments/ideas/dual_clip.py"""
