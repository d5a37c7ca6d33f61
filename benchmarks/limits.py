"""What no trainer on these libraries could pass: the env alone, and the network's arithmetic at full rate."""

import functools
import itertools
import multiprocessing
from collections.abc import Callable
from contextlib import closing
from statistics import fmean
from threading import Barrier
from time import perf_counter

import numpy as np

from benchmarks.measure import print_table
from ppo_mx import Config
from ppo_mx.algorithm.agent import Agent
from ppo_mx.algorithm.collector import plan_envs
from ppo_mx.config.experiment import Experiment
from ppo_mx.envs.open import open_envs
from ppo_mx.parallel.hardware import core_count, cpu_flags, limited_threads
from ppo_mx.runtime.engine import mx
from ppo_mx.runtime.frames import BFLOAT16
from ppo_mx.runtime.graph import Graph
from ppo_mx.runtime.workload import multiply_adds

SIDE = 1024
REPEATS = 8
SECONDS = 0.3
DTYPES = {"float32": "float32", "bfloat16": BFLOAT16}


def operations_per_step(agent: Agent) -> float:
    """Count the operations of acting once, and for each epoch of a pass forward and two back."""
    graph = Graph(agent.model.symbol)
    layers = graph.layers()
    after_a_layer = graph.dependents(layers)
    total = 0.0
    for layer in layers:
        forward = 2 * multiply_adds(agent.model, graph, [layer])
        passes = 3
        if layer.inputs[0][0] not in after_a_layer:  # A first layer has no input to pass back to.
            passes = 2
        total += forward * (1 + agent.config.epochs * passes)
    return total


def _rate(work: Callable[[], object], start_together: Barrier) -> float:
    """Return the calls a second, in the fastest of several repeats."""
    rates = []
    for _ in range(REPEATS):
        start_together.wait()
        began = perf_counter()
        calls = 0
        while perf_counter() - began < SECONDS:
            work()
            calls += 1
        rates.append(calls / (perf_counter() - began))
    return max(rates)


def _operations_per_second(precision: str, start_together: Barrier) -> float:
    """Measure the rate of a large matrix product."""
    matrix = mx.nd.amp_cast(mx.nd.ones((SIDE, SIDE)), dtype=DTYPES[precision])
    product = functools.partial(mx.nd.FullyConnected, matrix, matrix, no_bias=True, num_hidden=SIDE)
    with mx.autograd.train_mode():
        return 2 * SIDE**3 * _rate(lambda: product().wait_to_read(), start_together)


def _seconds_per_step(config: Config, start_together: Barrier) -> dict[str, float]:
    """Measure a step on one core: the env's time, and the arithmetic's in each precision."""
    with limited_threads(1), closing(open_envs(Experiment(config), plan_envs(config))) as envs:
        actions = envs.spaces.actions
        everyone = range(config.num_envs)
        envs.reset()
        bounds = list(actions.sizes) + [2] * actions.real_count
        samples = np.random.default_rng(0).integers(bounds, size=(100, config.num_envs, actions.width))
        rows = itertools.cycle(samples.astype(np.float32))
        env_seconds = 1 / (config.num_envs * _rate(lambda: envs.step(next(rows), everyone), start_together))
        operations = operations_per_step(Agent(config, envs.spaces))
        precisions = ["float32"]
        if "avx512_bf16" in cpu_flags():
            precisions.append("bfloat16")
        rates = {name: _operations_per_second(name, start_together) for name in precisions}
    return {"env": env_seconds} | {name: operations / rate for name, rate in rates.items()}


def print_limits(config: Config) -> None:
    """Print the limits on one core and on all at once, since cores may share their arithmetic units."""
    rows = []
    processes = multiprocessing.get_context("spawn")
    for cores in sorted({1, core_count()}):
        with processes.Manager() as manager, processes.Pool(cores) as pool:
            each = pool.starmap(_seconds_per_step, [(config, manager.Barrier(cores))] * cores, chunksize=1)
        seconds = {}
        for name in each[0]:
            seconds[name] = fmean(times[name] for times in each)
        env = seconds.pop("env")
        rows += [
            [f"{name}, {cores} busy", f"{1e6 * env:.0f}", f"{1e6 * time:.0f}", f"{cores / (env + time):,.0f}"]
            for name, time in seconds.items()
        ]
    print_table(["Precision and cores", "The env, us a step", "Arithmetic, us a step", "Most steps/s"], rows)
