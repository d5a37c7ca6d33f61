"""Making envs and stepping them. Nothing here knows of MXNet."""
