import ast
import shlex
import sys
from importlib import metadata

import pytest

from helpers import ROOT, TINY_FLAGS, run_process, saved_steps, started
from ppo_mx import errors
from ppo_mx.cli.program import COMMANDS

LONG_GRID = ("epochs", "horizon", "num-envs")
MODULE_WITH_A_SETTING = '''
from dataclasses import dataclass
from ppo_mx import Config

@dataclass(frozen=True, kw_only=True)
class Mine(Config):
    bonus: int = 3
    """Paid in 10% of the steps."""

config = Mine(gamma=0.5)
'''


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "Name a command"),
        ("trian", "Did you mean train?"),
        ("train", "Name a preset"),
        ("train cartpol", "Did you mean cartpole?"),
        ("train gone.py", "no file gone.py"),
        ("train cartpole --learnig-rate 1", "Did you mean --learning-rate?"),
        ("train cartpole --gamma 2", "--gamma"),
        ("train cartpole --gamma", "--gamma needs a value"),
        ("train cartpole --gam 0.9", "Did you mean --gamma?"),
        ("train cartpole 0.9", "'0.9' does not follow a flag"),
        ("train cartpole --no-scale-rewards true", "'true' does not follow a flag"),
        ("train cartpole --no-gamma", "no flag --no-gamma"),
        ("evaluate", "required: RUN"),
        ("evaluate run --episods 2", "Did you mean --episodes?"),
        ("evaluate run --sticky-actions 0.25", "use --set NAME=VALUE"),
        ("evaluate run --set gamma", "--set takes NAME=VALUE"),
        ("sweep cartpole --grid clone-weight 1 2", "it needs auxiliary_interval"),
        ("train cartpole --total-steps many", "--total-steps"),
        ("train cartpole --epsilon-rule best", "--epsilon-rule"),
        ("train cartpole --num-minibatches 999", "only 256 samples"),
        ("train cartpole --env CartPol-v1", "CartPole"),
        ("train cartpole --env nowhere:Env-v0", "module nowhere"),
        ("train cartpole --env Pendulum-v1", "epsilon is for discrete actions"),
        ("train cartpole --device gpu", "CUDA build"),
        ("train cartpole --watch", "needs a display"),
        ("train atari --horizon 1e9", "num_envs 16 x horizon 1,000,000,000"),
        ("train atari --env Brekout", "Did you mean Breakout?"),
        ("train atari --env combat", "two players"),
        ("train atari --frame-stack 0", "--frame-stack"),
        ("train atari --crop 50,50,0,0", "leaves nothing"),
        ("train atari --frame-stack 1e9", "frame_stack can be at most 256"),
        ("train atari --mode 99", "no mode 99"),
        ("train cartpole --threads 100000", "the limit is 256"),
        ("train cartpole --hidden-sizes 65000,65000,65000", "weights needs about"),
        ("train cartpole --num-envs 200000", "the limit is 65,536"),
        ("train cartpole --workers 6 --num-envs 2", "cannot share 2 envs"),
        ("train cartpole --learning-rate 1e300", "to fit in float32"),
        ("train cartpole --env ./my_env.py:Foo-v0", "--env my_env:Foo-v0"),
        ("train cartpole --n-steps 5", "called --horizon"),
        ("sweep cartpole --seeds 1-1000000000", "takes up to 10,000"),
        (
            "sweep cartpole" + "".join(f" --grid {name} {' '.join(map(str, range(1, 101)))}" for name in LONG_GRID),
            "up to 10,000",
        ),
        ("train pretrained:cartpol", "Did you mean pretrained:cartpole?"),
        ("train cartpole --init-from pretrained:cartpol", "Did you mean pretrained:cartpole?"),
        ("report gone", "does not exist"),
        ("resume gone", "gone is not a run folder"),
        ("evaluate .", "no config.json"),
        ("record gone --output a.mp4", "does not exist"),
        ("record gone --output a.avi", ".mp4 or .gif"),
        ("export gone --output a.onnx", "does not exist"),
        ("plot gone --output a.png", "does not exist"),
        ("sweep cartpole --grid gama 0.9 0.99", "Did you mean gamma?"),
        ("sweep cartpole --grid gamma 0.9,0.99", "with spaces between them"),
        ("sweep cartpole --seeds x", "--seeds takes"),
        ("sweep cartpole --env Nothing-v0", "Nothing-v0"),
    ],
)
def test_wrong_input_is_refused_before_any_work(cli, tmp_path, monkeypatch, command, message):
    for variable in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"):
        monkeypatch.delenv(variable, raising=False)
    outcome = cli(*shlex.split(command))
    assert (outcome.status, outcome.out) == (2, "")
    assert message in outcome.err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("command", "extra"),
    [
        ("train cartpole --tensorboard", "tensorboard"),
        ("train cartpole --workers 2", "mpi"),
        ("record run --output a.gif", "video"),
        ("export run --output a.onnx", "onnx"),
        ("plot run --output a.png", "plot"),
        ("sweep cartpole", "plot"),
        ("tune cartpole", "tune"),
    ],
)
def test_a_missing_extra_is_named(cli, tmp_path, monkeypatch, command, extra):
    monkeypatch.setitem(errors.EXTRAS, extra, ["not_installed"])
    outcome = cli(*command.split())
    assert outcome.status == 2
    assert f"pip install '.[{extra}]'" in outcome.err
    assert not list(tmp_path.iterdir())


def test_atari_trains_without_the_mpi_extra(cli, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setitem(errors.EXTRAS, "mpi", ["not_installed"])
    assert "workers 1" in cli("train", "atari", *TINY_FLAGS, "--total-steps=32").err


@pytest.mark.parametrize("command", COMMANDS)
def test_help(cli, command):
    outcome = cli(command, "--help")
    assert outcome.status == 0
    assert f"ppo-mx {command}" in outcome.out


def test_the_version(cli):
    assert cli("--version") == (0, f"ppo-mx {metadata.version('ppo-mx')}\n", "")


def test_help_shows_each_setting_by_topic_with_the_modules_value(cli, tmp_path):
    (tmp_path / "mine.py").write_text(MODULE_WITH_A_SETTING)
    text = " ".join(cli("train", "mine.py", "--help").out.split())
    assert "Targets: --advantage-function" in text
    everyday = text.partition("Everyday settings:")[2].partition("The run:")[0]
    assert (everyday.count("(default: "), "--learning-rate" in everyday) == (12, True)
    assert "--gamma X|SCHEDULE The discount factor. (default: 0.5)" in text
    assert text.endswith("Your settings: --bonus N Paid in 10% of the steps. (default: 3)")


@pytest.mark.parametrize("command", ["presets", "sweep --help"], ids=["short output", "long output"])
def test_a_reader_that_leaves_early_causes_no_traceback(command):
    with started(*command.split()) as process:
        process.stdout.close()
        assert "BrokenPipeError" not in process.stderr.read()
        assert process.wait() == 141


def test_every_preset_is_listed(cli):
    presets, agents = cli("presets").out.split("\n\n")
    files = sorted(ROOT.glob("tests/support/frozen_presets/[!_]*.py"))
    described = [
        [file.stem.replace("_", "-"), ast.get_docstring(ast.parse(file.read_text())).splitlines()[0]] for file in files
    ]
    assert [line.split(maxsplit=1) for line in presets.splitlines()] == described
    listed = [line.split()[0] for line in agents.splitlines()[1:]]
    assert sorted(listed) == sorted(f"pretrained:{path.name}" for path in ROOT.glob("experiments/pretrained/*"))


@pytest.mark.slow
@pytest.mark.parametrize("script", [[ROOT / "experiments/pendulum.py"], ["-m", "experiments.cartpole"]], ids=str)
def test_a_script_prints_its_new_folder(script):
    result = run_process(sys.executable, *script, *TINY_FLAGS, "--paths=none", "--target-return=none")
    assert result.stdout.startswith("runs/")
    assert saved_steps(result.stdout.strip()) == [128]
    assert "step 32/128" in result.stderr
    assert "\x1b" not in result.stderr
