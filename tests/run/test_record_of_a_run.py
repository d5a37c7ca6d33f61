"""What counts as the same run: the rules of docs/run-folder.md."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import atari
import ppo_mx
from command import PRETRAINED
from helpers import TINY, TINY_FLAGS, column, run_process, stop_at
from ppo_mx.config.experiment import Experiment
from ppo_mx.config.syntax import source_digest
from ppo_mx.run import planning
from ppo_mx.run_folder.folder import RunFolder

ENV = """
import glob, json, numpy, toy_envs
{top}

class Paid(toy_envs.Toy):
    def __init__(self, split="train", path=None):
        {setup}

    def pay(self, action):
        return self.price
"""
MODULE = f"import ppo_mx, paid\nconfig = ppo_mx.Config(env_factory=paid.Paid, **{TINY})\n"
CACHE = """
_PRICES = None

def prices(split):
    global _PRICES
    if _PRICES is None:
        _PRICES = json.load(open(f"{split}.json"))
    return _PRICES
"""


def write_env(setup="self.price = 1", top=""):
    Path("paid.py").write_text(ENV.format(top=top, setup=setup))
    Path("idea.py").write_text(MODULE)


def write_splits():
    Path("train.json").write_text("[1]")
    Path("test.json").write_text("[100]")


def record(run):
    return RunFolder(run).read_record()


def planned(module="idea.py", **settings):
    return planning.plan_run(Experiment.of_file(Path(module)).replace(**settings)).record


def run_script(source):
    Path("script.py").write_text(source)
    result = run_process(sys.executable, "script.py")
    assert result.returncode == 0, result.stderr
    return result.stdout


# Constants


def test_an_evaluation_never_gets_the_cache_of_training(cli):
    write_env("self.price = prices(split)[0]", CACHE)
    write_splits()
    cli("train", "idea.py", "--run-dir=run")
    assert ppo_mx.evaluate("run", env_kwargs={"split": "test"})["mean_return"] == 100  # This process has the cache.
    assert json.loads(cli("evaluate", "run", "--set=env_kwargs=split=test", "--json").out)["mean_return"] == 100
    assert record("run").method["constants"] == {}


@pytest.mark.slow
def test_seeds_of_one_script_are_one_method_whatever_their_env_has_cached():
    write_env("self.price = prices(split)[0]; Paid.made += 1", CACHE)
    Path("paid.py").write_text(Path("paid.py").read_text() + "\n    made = 0\n")
    write_splits()
    run_script(f"{MODULE}for seed in (1, 2):\n    ppo_mx.train(config.replace(seed=seed), str(seed))")
    assert record("1").method == record("2").method
    assert (list(record("2").method["data"]), record("2").method["constants"]) == (["train.json"], {})


@pytest.mark.slow
def test_an_array_that_an_env_keeps_in_its_module_stops_no_other_process(cli):
    write_env("self.price = TABLES.setdefault('prices', numpy.ones(3))[0]", "TABLES = {'version': 1}")
    assert cli("train", "idea.py", "--env-workers=1", "--run-dir=run").status == 0
    assert cli("resume", "run", "--total-steps=160").status == 0
    assert ppo_mx.evaluate("run")["mean_return"] == 1


@pytest.mark.slow
def test_what_a_file_does_to_its_own_literal_is_no_constant():
    write_env("self.price = TABLE['price']", "TABLE = {'price': 1}\nTABLE['price'] = 7\nBONUS = 1")
    run_script(f"{MODULE}paid.BONUS = 2\nppo_mx.train(config, 'run')")
    assert record("run").method["constants"] == {"paid.BONUS": "2"}


# Data


@pytest.mark.slow
@pytest.mark.parametrize("imports", ["import ppo_mx, paid", "import paid, ppo_mx"])
def test_a_file_that_a_scripts_import_reads_is_data(imports):
    Path("paid.py").write_text(
        "import gymnasium\nPRICES = open('train.json').read()\ndef Paid():\n    return gymnasium.make('CartPole-v1')"
    )
    write_splits()
    run_script(f"{imports}\n{MODULE}open('test.json')\nppo_mx.train(config, 'run')")
    assert list(record("run").method["data"]) == ["train.json"]


def test_a_file_that_is_added_to_the_data_makes_another_method():
    write_env("self.price = sum(float(open(name).read()) for name in glob.glob('data/*.csv'))")
    Path("data").mkdir()
    Path("data/a.csv").write_text("1")
    first = planned()
    assert planned(seed=2).method == first.method
    Path("data/b.csv").write_text("99")
    assert list(first.differences(planned())) == ["data"]


def test_a_folder_in_a_setting_counts_whole_if_the_env_opens_a_file_in_it():
    write_env("self.price = float(open(f'{path}/0.txt').read())")
    Path("levels").mkdir()
    Path("train").mkdir()  # named by a setting, and never read
    for name in ("levels/0.txt", "levels/1.txt", "train/0.txt"):
        Path(name).write_text("1")
    first = planned(env_kwargs={"path": "levels", "split": "train"})
    shutil.copytree("levels", "moved")
    Path("train/0.txt").write_text("2")
    assert first.differences(planned(env_kwargs={"path": "moved/", "split": "train"})) == {}
    Path("moved/1.txt").write_text("2")
    assert list(first.differences(planned(env_kwargs={"path": "moved", "split": "train"}))) == ["data"]


def test_the_data_setting_names_what_is_opened_late():
    write_env()
    Path("late.csv").write_text("1")
    first = planned(data=("*.csv",))
    Path("late.csv").write_text("2")
    assert list(first.differences(planned(data=("*.csv",)))) == ["data"]
    with pytest.raises(ppo_mx.InputError, match="matches no file"):
        planned(data=("*.npy",))


def test_a_file_that_the_env_writes_is_no_data():
    write_env("self.price = 1; open(path, 'a').write('made')")
    assert planned(env_kwargs={"path": "log"}).method == planned(env_kwargs={"path": "log"}).method


def test_a_run_folder_in_a_setting_counts_by_its_weights(train):
    Path("idea.py").write_text("from experiments.ideas.kickstart import config")
    teacher = train("teacher", total_steps=32)
    first = planned(teacher="teacher")
    shutil.copytree(teacher, "copy")
    assert planned(teacher="copy/").method == first.method
    ppo_mx.resume(teacher, total_steps=64)
    assert list(first.differences(planned(teacher="teacher"))) == ["data"]


# Code


@pytest.mark.parametrize(
    "edit",
    [
        lambda source: f"# a comment\n{source}",
        lambda source: source.replace("\n", "\r\n"),
        lambda source: f'"""A docstring."""\n{source}\nif __name__ == "__main__":\n    print(1)\n',
        lambda source: source.replace("x = (1, 2)", "x = (\n    1,\n    2,\n)"),
    ],
)
def test_code_is_compared_by_what_it_does(edit):
    source = "x = (1, 2)\ndef f():\n    return 0\n"
    assert source_digest(edit(source).encode()) == source_digest(source.encode())
    for other in (source.replace("0", "0.0"), source.replace("0", "None"), source.replace("1, 2", "2, 1")):
        assert source_digest(other.encode()) != source_digest(source.encode())


def test_a_module_that_only_sets_values_is_not_code():
    write_env()
    first = planned()
    Path("idea.py").write_text(f"{MODULE}config = config.replace(seed=5)\nUNUSED = 1")
    assert (planned().method, list(first.method["code"])) == (first.method, ["paid", "toy_envs"])


@pytest.mark.parametrize(
    ("file", "old", "new"), [("paid.py", "price = 1", "price = 100"), ("idea.py", "steps=5", "steps=6")]
)
@pytest.mark.filterwarnings("ignore:.*Overriding environment")
def test_the_files_of_a_registered_env_are_code(file, old, new):
    write_env()
    Path("idea.py").write_text(
        "import gymnasium, ppo_mx\ngymnasium.register('Priced-v0', 'paid:Paid', max_episode_steps=5)\n"
        "config = ppo_mx.Config(env='Priced-v0')"
    )
    first = planned()
    Path(file).write_text(Path(file).read_text().replace(old, new))
    assert list(first.differences(planned())) == ["code"]


def test_each_object_that_no_file_holds_is_a_method_of_its_own(train):
    def hook_that_adds(bonus):
        return lambda rollout: {"bonus": bonus}

    one, other = hook_that_adds(1), hook_that_adds(100)
    runs = [
        train(str(seed), seed=seed, total_steps=32, rollout_hook=hook) for seed, hook in enumerate([one, one, other])
    ]
    assert record(runs[0]).method == record(runs[1]).method != record(runs[2]).method


# The library and the task


def test_an_edit_of_our_wrappers_is_another_library(tmp_path):
    ours = Path(atari.__file__).parent
    same, edited = (Path(shutil.copytree(ours, tmp_path / name)) for name in ("same", "edited"))
    for folder, line in ((same, "# a comment"), (edited, "Resize = None")):
        (folder / "wrappers.py").write_text(f"{(ours / 'wrappers.py').read_text()}\n{line}\n")
    recorded = planning.plan_run(Experiment(atari.AtariConfig(env="Pong"))).record
    assert recorded.library == planning.library_digest(same) != planning.library_digest(edited)
    assert (recorded.task["env"], recorded.task["package"].split()[0]) == ("Pong", "ale_py")


def test_a_newer_package_or_library_is_recorded_and_blocks_no_resume(train, monkeypatch):
    first = record(train("first"))
    run = train(callbacks=stop_at(64))
    version = planning.metadata.version
    monkeypatch.setattr(planning.metadata, "version", lambda name: "99" if name == "gymnasium" else version(name))
    monkeypatch.setattr(planning, "library_digest", lambda folder: "new")
    assert record(train("second")).task["package"] == "gymnasium 99" != first.task["package"]
    resumed = record(ppo_mx.resume(run))
    assert (resumed.method, resumed.library) == (first.method, f"{first.library}+new")
    assert resumed.task["package"] == f"{first.task['package']}+gymnasium 99"


# Status and changes


def fail(error):
    def callback(iteration):
        raise error

    return [callback]


def test_a_run_records_how_it_ended(train, tmp_path):
    seen = []
    assert record(train(callbacks=[lambda it: seen.append(record(it.run_dir).status)])).status == "finished"
    assert set(seen) == {"running"}
    for name, error, expected in [
        ("stopped", KeyboardInterrupt(), None),
        ("failed", ZeroDivisionError("oops"), "ZeroDivisionError: oops"),
    ]:
        with pytest.raises(type(error)):
            train(name, callbacks=fail(error))
        assert (record(tmp_path / name).status, record(tmp_path / name).error) == (name, expected)


def test_an_extension_that_is_aborted_and_set_back_leaves_no_trace(cli, train):
    run = train()
    before = record(run)
    with pytest.raises(KeyboardInterrupt):
        ppo_mx.resume(run, total_steps=256, callbacks=fail(KeyboardInterrupt()))
    assert record(run).status == "stopped"
    assert "is finished" in cli("resume", run, "--total-steps=128").err
    assert (record(run).status, record(run).method) == ("finished", before.method)
    assert "unfinished" not in cli("report", run).out


@pytest.mark.slow
def test_current_code_takes_a_value_that_was_edited_in_the_module(cli):
    Path("idea.py").write_text(f"import ppo_mx\nconfig = ppo_mx.Config(entropy_weight=0.01, gamma=0.9, **{TINY})")
    cli("train", "idea.py", "--gamma=0.5", "--run-dir=run")
    Path("idea.py").write_text(Path("idea.py").read_text().replace("0.01", "0.25"))
    assert "entropy_weight 0.25, not 0.01" in cli("resume", "run", "--current-code", "--total-steps=160").err
    assert (column("run", "entropy_weight")[-1], record("run").method["gamma"]) == (0.25, 0.5)
    assert record("run").method["changes"][0]["values"] == {"total_steps": 160, "entropy_weight": 0.25}


@pytest.mark.slow
def test_a_resume_runs_its_own_copy_and_leaves_the_loaded_module_alone():
    write_env()
    printed = run_script(
        f"{MODULE}import importlib, pathlib\nppo_mx.train(config, 'run')\nfile = pathlib.Path('paid.py')\n"
        "file.write_text(file.read_text().replace('price = 1', 'price = 100'))\nedited = importlib.reload(paid).Paid\n"
        "ppo_mx.resume('run', total_steps=160)\nimport paid\nprint(paid.Paid is edited, paid.Paid().price)"
    )
    assert (printed, column("run", "return_mean")[-1], record("run").step) == ("True 100\n", 1, 160)


def test_reading_the_commit_takes_no_lock_on_the_users_checkout(train):
    Path("tracked").touch()
    for command in ("init -q", "add tracked", "-c user.name=a -c user.email=a@example.com commit -qm first"):
        subprocess.run(["git", *command.split()], check=True)
    Path("tracked").touch()  # A call that may lock would now write the index again.
    index = Path(".git/index").stat()
    assert len(record(train()).starts[0]["working_folder_git_commit"]) == 40
    assert Path(".git/index").stat().st_ino == index.st_ino


# Scores


def test_an_evaluation_with_an_epsilon_of_one_is_random_play():
    score = ppo_mx.evaluate(PRETRAINED / "cartpole", episodes=50, epsilon=1)
    assert 15 < score["mean_return"] < 35
    assert score["changed_settings"] == {"eval_epsilon": 1}


def test_an_epsilon_for_continuous_actions_is_refused(cli):
    assert "is for discrete actions" in cli("train", "continuous", *TINY_FLAGS, "--eval-epsilon=0.1").err


def test_a_shipped_agent_stays_as_it_is_wherever_it_lies():
    agent = Path(shutil.copytree(PRETRAINED / "cartpole", "agent"))
    files = sorted(agent.rglob("*"))
    assert ppo_mx.evaluate(agent, episodes=1)["mean_return"] == 500
    assert sorted(agent.rglob("*")) == files


def test_a_run_that_is_cut_short_is_not_pooled_with_whole_ones(train, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(callbacks=[lambda iteration: iteration.step > 64 and fail(KeyboardInterrupt())[0](iteration)])
    short = record(ppo_mx.resume(tmp_path / "run", total_steps=32))
    assert (short.status, short.step, short.method["total_steps"]) == ("finished", 64, 32)
    assert short.method["changes"] == [{"step": 64, "values": {"total_steps": 32}, "before": {"total_steps": 128}}]


def test_what_only_the_main_block_imports_is_not_code():
    write_env(top="if __name__ == '__main__':\n    import plots")
    Path("plots.py").touch()
    assert list(planned().method["code"]) == ["paid", "toy_envs"]


def test_chained_names_and_sets_are_constants():
    write_env(top="LOW = HIGH = 1\nLEVELS = {'a'}")
    Path("idea.py").write_text(f"{MODULE}paid.HIGH = 2\npaid.LEVELS = set('dcba')")
    assert planned().method["constants"] == {"paid.HIGH": "2", "paid.LEVELS": "{'a', 'b', 'c', 'd'}"}
