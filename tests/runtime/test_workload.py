"""Threads and precision follow the size of the work."""

import json

import numpy as np
import pytest
from gymnasium import spaces
from threadpoolctl import threadpool_limits

import ppo_mx
from helpers import needs_bfloat16, new_agent, stop_at, tiny
from ppo_mx.parallel import hardware
from ppo_mx.runtime import compiled, workload
from ppo_mx.runtime.engine import C_API, row_products

WIDE = {"hidden_sizes": (400, 400)}


def starts(run, name):
    return [start[name] for start in json.loads((run / "run.json").read_text())["starts"]]


def test_multiply_adds_by_hand():
    agent = new_agent(tiny(hidden_sizes=(512,)), spaces.Box(0, 255, (4, 84, 84), np.uint8))
    convolutions = 20 * 20 * 32 * 256 + 9 * 9 * 64 * 512 + 7 * 7 * 64 * 576
    assert workload.all_multiply_adds(agent.model) == convolutions + 3136 * 512 + 512 * 3


@pytest.mark.parametrize(
    ("settings", "threads"), [({}, 1), (WIDE | {"minibatch_size": 8}, 1), (WIDE | {"minibatch_size": 32}, 2)]
)
def test_a_larger_minibatch_or_network_gets_more_threads(train, monkeypatch, settings, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    assert starts(train(total_steps=32, **settings), "threads") == [threads]


def test_a_few_rows_run_on_one_thread_and_the_limit_comes_back(monkeypatch):
    agent = new_agent(tiny(**WIDE))
    seen = []
    run = compiled._Executor.run
    monkeypatch.setattr(
        compiled._Executor, "run", lambda *a, **k: seen.append(C_API.omp_get_max_threads()) or run(*a, **k)
    )
    with threadpool_limits(2, "openmp"):
        for rows in (1, 100, 1):
            agent.runtime.outputs(agent.blank_inputs(rows), ["outputs"])
        assert (seen, C_API.omp_get_max_threads()) == ([1, 2, 1], 2)


@needs_bfloat16
@pytest.mark.parametrize(
    ("settings", "has_it", "expected"),
    [
        ({}, [True, True], ["float32", "float32"]),
        (WIDE, [False, True], ["float32", "float32"]),
        (WIDE, [True, False, True], ["bfloat16", "float32", "bfloat16"]),
    ],
)
def test_a_wide_network_gets_bfloat16_and_a_run_keeps_its_precision(monkeypatch, settings, has_it, expected):
    for number, has_bfloat16 in enumerate(has_it, 1):
        monkeypatch.setattr(hardware, "cpu_flags", lambda has=has_bfloat16: {"avx512_bf16"} if has else set())
        if number == 1:
            run = ppo_mx.train(tiny(**settings), "run", quiet=True, callbacks=stop_at(32))
        else:
            ppo_mx.resume(run, quiet=True, callbacks=stop_at(32 * number))
    assert starts(run, "precision") == expected


@pytest.mark.parametrize("rows", [3, 300])
def test_row_products_on_either_library(rows):
    left, right = np.random.default_rng(0).standard_normal((2, 200, rows), np.float32).transpose(0, 2, 1)
    assert row_products(left, right) == pytest.approx(left @ right.T, abs=1e-3)
