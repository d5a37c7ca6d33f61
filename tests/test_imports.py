"""Imports go one way."""

import re
import sys

import pytest

from helpers import ROOT, run_process


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("ppo_mx", "atari|experiments|benchmarks"),
        ("atari", r"experiments|mxnet|ppo_mx\.(algorithm|backend)"),
        ("experiments", "benchmarks"),
        ("experiments/ideas", r"ppo_mx\.(?!networks)\w+"),
        ("ppo_mx/algorithm", r"ppo_mx\.(run|run_folder|cli|analysis|backend\.compiled)"),
        ("ppo_mx/backend", r"ppo_mx\.(algorithm|envs|run|run_folder|cli)"),
        ("ppo_mx/config", r"ppo_mx\.(algorithm|backend|envs|run|run_folder|cli)"),
        ("ppo_mx/envs", r"ppo_mx\.(algorithm|backend|run|run_folder|cli)"),
        ("ppo_mx/run_folder", r"ppo_mx\.(algorithm|backend|envs|run|cli)"),
        ("ppo_mx/analysis", r"ppo_mx\.(algorithm|backend|run|cli)"),
    ],
)
def test_layers(folder, forbidden):
    pattern = re.compile(rf"^\s*(from|import) ({forbidden})\b", re.MULTILINE)
    assert [file for file in (ROOT / folder).rglob("*.py") if pattern.search(file.read_text())] == []


def test_help_plots_and_env_workers_do_not_load_mxnet():
    program = (
        "import atexit, sys, experiments.cli, ppo_mx.analysis.figure, ppo_mx.envs.subprocesses;"
        "atexit.register(lambda: print('mxnet' in sys.modules));"
        "experiments.cli.main(['train', 'breakout', '--help'])"
    )
    output = run_process(sys.executable, "-c", program).stdout
    assert "--frame-stack" in output
    assert output.endswith("False\n")


def test_the_parts_of_mxnet_that_a_run_does_not_use_load_on_demand():
    program = (
        "import sys; from ppo_mx.backend.engine import mx; print({'onnx', 'scipy.stats'} & sys.modules.keys());"
        "from mxnet.test_utils import same; print(same is mx.test_utils.same, mx.contrib.quant.quantize_net.__name__)"
    )
    assert run_process(sys.executable, "-c", program).stdout == "set()\nTrue quantize_net\n"
