"""Envs, collection and evaluation. These take a policy callable and know nothing of MXNet."""
