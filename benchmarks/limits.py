"""What no trainer on these libraries could pass: the env alone, and the network's arithmetic at full rate."""

import math
import timeit
from contextlib import closing

import numpy as np

from ppo_mx import Config
from ppo_mx.algorithm.agent import Agent
from ppo_mx.backend.compiled.frames import BFLOAT16
from ppo_mx.backend.engine import mx
from ppo_mx.backend.graph import Graph
from ppo_mx.config.experiment import Experiment
from ppo_mx.envs.open import open_envs
from ppo_mx.parallel.hardware import cpu_flags, limited_threads
from ppo_mx.run.trainer import plan_envs

SIDE = 1024


def operations_per_step(agent: Agent) -> float:
    """Acting once, and for each epoch a pass forward and two back. The first layers have no input to pass back to."""
    model, graph = agent.model, Graph(agent.model.symbol)
    rows = {name: (1, *shape) for name, shape in model.input_shapes.items()}
    shapes = graph.shapes(rows | {name: weight.host.shape for name, weight in model.weights.items()})
    layers = [node for node in graph.nodes() if node.op in ("Convolution", "FullyConnected")]
    after_a_layer, total = graph.dependents(layers), 0.0
    for layer in layers:
        forward = 2 * math.prod(shapes[layer, 0]) * math.prod(shapes[layer.inputs[1]][1:])
        total += forward * (1 + agent.config.epochs * (2 + (layer.inputs[0][0] in after_a_layer)))
    return total


def operations_per_second(bfloat16: bool) -> float:
    """Of a large matrix product on one core."""
    matrix = mx.nd.amp_cast(mx.nd.ones((SIDE, SIDE)), dtype=BFLOAT16 if bfloat16 else "float32")

    def product() -> None:
        with mx.autograd.train_mode():
            mx.nd.FullyConnected(matrix, matrix, no_bias=True, num_hidden=SIDE).wait_to_read()

    with limited_threads(1):
        return 2 * SIDE**3 / min(timeit.repeat(product, number=1, repeat=20))


def describe_limits(config: Config) -> str:
    with closing(open_envs(Experiment(config), plan_envs(config))) as envs:
        rng, actions, everyone = np.random.default_rng(0), envs.spaces.actions, range(config.num_envs)
        envs.reset()
        samples = rng.integers([*actions.sizes, *[2] * actions.real_count], size=(100, config.num_envs, actions.width))
        seconds = min(
            timeit.repeat(lambda: [envs.step(row, everyone) for row in samples.astype("f")], number=1, repeat=3)
        )
        operations = operations_per_step(Agent(config, envs.spaces))
    env_seconds = seconds / samples[..., 0].size
    narrow = ["bfloat16"] * ("avx512_bf16" in cpu_flags() and bool(envs.spaces.observations.pictures))
    times = {name: operations / operations_per_second(name == "bfloat16") for name in ["float32", *narrow]}
    limits = (
        f"{1e6 * time:.1f} us in {name}, so {1 / (env_seconds + time):,.0f} steps/s" for name, time in times.items()
    )
    return f"On one core, a step of the env takes {1e6 * env_seconds:.1f} us. Its arithmetic takes {'; '.join(limits)}."
