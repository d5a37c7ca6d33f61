"""Running Gluon blocks: weights, gradients and optimisers. Nothing here knows PPO."""
