"""The docs match the product, and their examples run."""

import csv
import inspect
import pkgutil
import re
import runpy
import shlex
import sys
import sysconfig
from pathlib import Path

import pytest

from atari import AtariConfig
from command import PPO_MX, main
from helpers import ROOT, TINY_FLAGS, run_process
from ppo_mx.run_folder.folder import RunFolder

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SHORT = [*TINY_FLAGS, "--total-steps=32", "--workers=1"]


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def code_blocks(name):
    return re.findall(r"```(sh|python)\n(.*?)```", page(name), re.DOTALL)


def with_frozen_presets(code):
    return code.replace("experiments.hyperparams", "frozen_presets")


def test_the_table_of_settings_is_up_to_date():
    assert runpy.run_path(ROOT / "docs/settings_table.py")["updated"](page("settings.md")) == page("settings.md")
    assert set(re.findall(r"\| `(\w+)` \| `\S*` \|", page("settings.md"))) == set(vars(AtariConfig()))


def test_every_metric_is_explained(train):
    folder = RunFolder(train(value_clip_range=1, eval_interval=128))
    explained = re.findall(r"`(\w+)`", page("settings.md").partition("## Metrics")[2])
    assert {name for table in folder.tables for name in table.header()} <= set(explained)


def test_every_equation_names_a_function():
    names = re.findall(r"`((?:algorithm|envs|runtime|config|networks|distributions)\.[\w.]+)`", page("algorithm.md"))
    assert len(names) > 20
    assert all(callable(pkgutil.resolve_name(f"ppo_mx.{name}")) for name in names)


@pytest.mark.parametrize("file", PAGES, ids=lambda file: file.name)
def test_links(file):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", file.read_text(encoding="utf-8")):
        target = file.parent / path if path else file
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


@pytest.mark.slow
def test_the_python_example():
    Path("example.py").write_text(with_frozen_presets(code_blocks("python.md")[0][1]))
    assert re.fullmatch(r"\[[01]\] \[[\d.]+\]\n", run_process(sys.executable, "example.py", check=True).stdout)


def test_the_readmes_idea(cli):
    Path("dual.py").write_text(with_frozen_presets(code_blocks("../README.md")[1][1]))
    assert cli("train", "dual.py", *SHORT).status == 0


def follow(blocks, module):
    """Run a page's examples, on fewer steps. Return the last command's result."""
    command = f'ppo-mx() {{ {shlex.join(PPO_MX)} "$@"; }}; PATH={shlex.quote(sysconfig.get_path("scripts"))}:$PATH'
    for language, code in blocks:
        if language == "python":
            with Path(module).open("a") as file:
                file.write(with_frozen_presets(code).replace("40_000", "8_000").replace("50_000", "512"))
        else:
            result = run_process("bash", "-ec", f"{command}\n{code.replace('1-5', '1')}")
            assert result.returncode == 0, result.stderr
    return result


def follow_in_process(blocks, trained):
    """Run examples on a few steps. The tests' preset has a smaller network, so its `trained` run is the agent."""
    few_steps = ["--episodes=1", "--max-steps=9"]
    for language, code in blocks:
        if language == "python":
            Path(code.split()[1]).write_text(with_frozen_presets(code))
            continue
        for line in code.splitlines():
            command, *words = line.replace("1-5", "1").replace("pretrained:breakout", trained).split()[1:]
            shorter = {"evaluate": few_steps, "record": few_steps, "train": SHORT, "sweep": SHORT}.get(command, [])
            main([command, *words, *shorter])


@pytest.mark.slow
def test_the_walk_through_an_idea():
    assert "probability of beating PPO" in follow(code_blocks("ideas.md"), "dual.py").stdout
    assert Path("dual-clip.png").stat().st_size


@pytest.mark.slow
def test_the_recipes():
    Path("experiments/ideas").mkdir(parents=True)
    for idea in ROOT.glob("experiments/ideas/[!_]*.py"):
        Path("experiments/ideas", idea.name).write_text(with_frozen_presets(idea.read_text()))
    follow_in_process(code_blocks("recipes.md"), trained="bricks")
    assert len(list(Path("runs").iterdir())) == 6


def test_the_table_of_tensor_calls():
    from ppo_mx.runtime.engine import mx

    calls = re.findall(
        r"`((?:F\.|table\.reshape)[^`]*\))`", page("ideas.md").partition("| PyTorch |")[2].partition("\n\n")[0]
    )
    shapes = {"x": (3,), "y": (3,), "index": (3,), "table": (3, 2)}
    assert len(calls) > 15
    for call in calls:
        symbol = eval(call, {"F": mx.sym, **{name: mx.sym.var(name, shape=shape) for name, shape in shapes.items()}})
        assert symbol.infer_shape()[1][0][0] == 3


@pytest.mark.parametrize("package", ["ppo_mx", "ppo_mx.networks", "ppo_mx.distributions", "atari"])
def test_every_public_name_is_in_the_reference_with_its_arguments(package):
    module = pkgutil.resolve_name(package)
    for name in module.__all__:
        item = getattr(module, name)
        if inspect.ismodule(item):  # MXNet's own
            continue
        assert f"::: {package}.{name}\n" in page("reference.md")
        members = {name: item}
        if name in ("Policy", "Learner", "Batch", "Iteration"):
            members = vars(item)
        for key, member in members.items():
            if inspect.isfunction(member) and is_in_the_reference(f"{package}.{name}", key):
                arguments = set(inspect.signature(member).parameters) - {"self"}
                assert arguments <= set(re.findall(r"\w+", member.__doc__)), member


def is_in_the_reference(entry, member):
    """Return whether a member is public, and not hidden by one of its entry's filters."""
    options = page("reference.md").partition(f"::: {entry}\n")[2].partition(":::")[0]
    hidden = ["^_", *re.findall(r'"!(.*?)"', options)]
    return not any(re.search(pattern, member) for pattern in hidden)


@pytest.mark.slow
def test_the_tutorial():
    blocks = code_blocks("tutorial.md")
    on_breakout = [block for block in blocks if "breakout" in block[1]]
    follow_in_process(on_breakout, trained="trial")
    assert RunFolder("tuned").read_settings()["epsilon"] == 0.01
    result = follow([block for block in blocks if block not in on_breakout], "windy.py")
    assert result.stdout == "windy.onnx\n[0 1]\n"
    assert len(list(Path("sweep").glob("*/score.json"))) == 6
    assert all(Path(name).stat().st_size for name in ("sweep/curves.png", "entropy.png", "windy.mp4", "tuned.mp4"))


def test_the_atari_tables_come_from_the_report(cli, monkeypatch):
    monkeypatch.chdir(ROOT)
    tables = re.findall(r"```sh\nppo-mx (report .*)\n```\n\n((?:\|.*\n)+)", page("results.md"))
    assert len(tables) == 2
    for command, table in tables:
        assert cli(*command.split()).out == table


@pytest.mark.parametrize(("agent", "scores"), [("`atari-fast`", "score"), ("`atari-fast`, sampled", "score-sampled")])
def test_our_rows_beside_dopamines_come_from_the_report(cli, monkeypatch, agent, scores):
    monkeypatch.chdir(ROOT)
    runs = ("experiments/pretrained/breakout-sticky", "benchmarks/atari-fast")
    report = csv.DictReader(cli("report", *runs, f"--scores={scores}.json", "--format=csv").out.splitlines())
    reported = {row["env"] or row["measure"].partition(":")[0]: float(row["value"]) for row in report}
    names, cells = (
        re.search(rf"\| {start} \| (.*) \|", page("results.md"))[1].split(" | ")
        for start in (r"Agent \| Steps", rf"{agent} \| 6M")
    )
    for name, cell in zip(names, cells, strict=True):
        decimals = len(cell.partition(".")[2])
        assert cell.replace("\N{MINUS SIGN}", "-") == f"{reported[name]:,.{decimals}f}"
