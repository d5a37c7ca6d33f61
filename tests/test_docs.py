"""The docs match the product, and their examples run."""

import csv
import inspect
import pkgutil
import re
import runpy
import shlex
import sys
from pathlib import Path

import gymnasium as gym
import pytest
from markdown.extensions.toc import slugify

import ppo_mx
from atari import AtariConfig
from helpers import ROOT, TINY_FLAGS, run_process
from ppo_mx.run_folder.folder import RunFolder

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
SHORT = [*TINY_FLAGS, "--workers=1"]
FEW_STEPS = ["--episodes=1", "--max-steps=9"]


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
            assert anchor in [slugify(heading, "-") for heading in headings]


@pytest.mark.slow
def test_the_python_example():
    Path("example.py").write_text(with_frozen_presets(code_blocks("python.md")[0][1]))
    assert re.fullmatch(r"\[[01]\] \[[\d.]+\]\n", run_process(sys.executable, "example.py", check=True).stdout)


def test_the_readmes_idea(cli):
    Path("dual.py").write_text(with_frozen_presets(code_blocks("../README.md")[1][1]))
    assert cli("train", "dual.py", *SHORT).status == 0


def follow(cli, guide, training_flags=SHORT):
    """Save a guide's files and run its commands, with the tests' presets. Return what the commands print."""
    added_flags = {"train": training_flags, "sweep": training_flags, "evaluate": FEW_STEPS, "record": FEW_STEPS}
    printed = ""
    for language, code in code_blocks(f"guides/{guide}.md"):
        code = re.sub("atari[-_]fast", "atari", with_frozen_presets(code))
        if language == "python":
            Path(code.split()[1]).write_text(code)  # Its first line is a comment with the file's name.
            continue
        for command in re.split(r"\n(?=ppo-mx |python )", code):
            printed += run_command(cli, shlex.split(command.replace("1-5", "1")), added_flags)
    return printed


def run_command(cli, words, added_flags):
    program, *arguments = words
    if program == "python":
        return run_process(sys.executable, *arguments, check=True).stdout
    if ">" in arguments:
        arguments = arguments[: arguments.index(">")]
    outcome = cli(*arguments, *added_flags.get(arguments[0], []))
    assert outcome.status == 0, outcome.err
    return outcome.out


@pytest.mark.slow
def test_the_guide_to_reproducing(cli):
    follow(cli, "reproduce")
    assert all(Path(name).stat().st_size for name in ("bricks.png", "bricks.mp4"))


@pytest.mark.slow
def test_the_guide_to_an_atari_game(cli):
    follow(cli, "atari-game")
    assert len(list(Path("runs/pacman/scores").iterdir())) == 2
    assert Path("pacman.mp4").stat().st_size


@pytest.mark.slow
def test_the_guide_to_a_hyperparameter_module(cli):
    assert "learning_rate=0.001" in follow(cli, "hyperparameters")
    assert RunFolder("runs/edited").read_settings()["epsilon"] == [1, 0, 5000]
    assert RunFolder("runs/tuned").read_settings()["epsilon"] == 0.01


@pytest.mark.slow
def test_the_guide_to_a_method(cli):
    assert "probability of beating PPO" in follow(cli, "method")
    assert Path("dual-clip.png").stat().st_size


@pytest.mark.slow
def test_the_guide_to_ones_own_env(cli):
    assert follow(cli, "own-env", training_flags=[]).count("[1 0]\n") == 2


@pytest.mark.slow
def test_the_guide_to_the_table_and_the_figure(cli):
    assert "\\toprule" in follow(cli, "table-and-figure", [*SHORT, "--max-frames=80"])
    assert Path("curves.pdf").stat().st_size


def test_the_asymmetric_critic_hides_a_part_from_the_policy(train, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    example = next(code for _, code in code_blocks("ideas.md") if "Asymmetric" in code)
    Path("asymmetric.py").write_text(example)
    settings = {"env_wrappers": [in_parts], "flatten_observations": False}
    policy = ppo_mx.load(train(env="CartPole-v1", network_factory="asymmetric:Asymmetric", **settings))
    prediction = policy.predict([{"cart": [cart, 0], "pole": [0.1, 0]} for cart in (-1, 1)])
    assert prediction.outputs[0] == pytest.approx(prediction.outputs[1])
    assert prediction.values[0] != pytest.approx(prediction.values[1])


def in_parts(env):
    two = gym.spaces.Box(-10, 10, (2,))
    space = gym.spaces.Dict(cart=two, pole=two)
    return gym.wrappers.TransformObservation(env, lambda state: {"cart": state[:2], "pole": state[2:]}, space)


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
