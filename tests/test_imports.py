"""Imports go one way."""

import ast
import re
import sys
from graphlib import TopologicalSorter

import pytest

from helpers import ROOT, run_process

# Each may import those before it.
LAYERS = [
    *("errors", "seeds", "arrays", "trees", "parallel", "config", "envs", "runtime"),
    *("networks", "distributions", "algorithm", "policy", "run_folder", "analysis", "run", "export", "api", "", "cli"),
]
MODULES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
    for package in ("ppo_mx", "atari", "experiments")
    for file in (ROOT / package).rglob("*.py")
}


def imports_of(module):
    """Of our own modules, wherever the statement stands."""
    names = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            inner = (f"{node.module}.{alias.name}" for alias in node.names)
            names |= {name if name in MODULES else node.module for name in inner}
    return names & MODULES.keys()


def test_there_is_no_cycle():
    assert len(list(TopologicalSorter({module: imports_of(module) for module in MODULES}).static_order())) > 60


def test_every_package_has_its_layer():
    def layer(module):
        return LAYERS.index("".join(module.split(".")[1:2])) if module.startswith("ppo_mx") else len(LAYERS)

    assert [(module, other) for module in MODULES for other in imports_of(module) if layer(other) > layer(module)] == []


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("atari", r"experiments|mxnet|ppo_mx\.(algorithm|runtime)"),
        ("experiments", "benchmarks"),
        ("experiments/ideas", r"ppo_mx\.(?!networks|distributions)\w+"),
        ("ppo_mx/algorithm", r"ppo_mx\.runtime\.compiled"),
        ("ppo_mx/runtime", r"ppo_mx\.envs"),
        ("ppo_mx/run_folder", r"ppo_mx\.(algorithm|runtime|envs)"),
        ("ppo_mx/analysis", r"ppo_mx\.(algorithm|runtime)"),
    ],
)
def test_what_a_package_has_no_business_with(folder, forbidden):
    pattern = re.compile(rf"^\s*(from|import) ({forbidden})\b", re.MULTILINE)
    assert [file for file in (ROOT / folder).rglob("*.py") if pattern.search(file.read_text())] == []


def test_help_plots_and_env_workers_do_not_load_mxnet():
    program = (
        "import atexit, sys, experiments.cli, ppo_mx.analysis.figure, ppo_mx.envs.open;"
        "atexit.register(lambda: print('mxnet' in sys.modules));"
        "experiments.cli.main(['train', 'breakout', '--help'])"
    )
    output = run_process(sys.executable, "-c", program).stdout
    assert "--frame-stack" in output
    assert output.endswith("False\n")


@pytest.mark.slow
def test_the_parts_of_mxnet_that_a_run_does_not_use_load_on_demand():
    program = (
        "import sys; from ppo_mx.runtime.engine import mx; print({'onnx', 'scipy.stats'} & sys.modules.keys());"
        "from mxnet.test_utils import same; print(same is mx.test_utils.same, mx.contrib.quant.quantize_net.__name__)"
    )
    assert run_process(sys.executable, "-c", program).stdout == "set()\nTrue quantize_net\n"


@pytest.mark.slow
def test_openmp_is_loaded_with_a_short_spin(monkeypatch):
    monkeypatch.delenv("GOMP_SPINCOUNT")
    monkeypatch.setenv("OMP_DISPLAY_ENV", "verbose")
    assert "GOMP_SPINCOUNT = '1000'" in run_process(sys.executable, "-c", "import ppo_mx.runtime.engine").stderr
