"""The docs match the product, and their examples run."""

import pkgutil
import re
import runpy
import shlex
import sys
import sysconfig
from pathlib import Path

import pytest

from atari import AtariConfig
from command import PPO_MX
from helpers import ROOT, run_process
from ppo_mx.run_folder.folder import RunFolder

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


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
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in target.read_text(encoding="utf-8").lower()


def test_the_python_example():
    Path("example.py").write_text(with_frozen_presets(code_blocks("python.md")[0][1]))
    assert re.fullmatch(r"\[[01]\] \[[\d.]+\]\n", run_process(sys.executable, "example.py", check=True).stdout)


def follow(name, module):
    """Run a page's examples, on fewer steps. Return the last command's result."""
    command = f'ppo-mx() {{ {shlex.join(PPO_MX)} "$@"; }}; PATH={shlex.quote(sysconfig.get_path("scripts"))}:$PATH'
    for language, code in code_blocks(name):
        if language == "python":
            with Path(module).open("a") as file:
                file.write(with_frozen_presets(code).replace("40_000", "8_000").replace("50_000", "512"))
        else:
            result = run_process("bash", "-ec", f"{command}\n{code.replace('1-5', '1')}")
            assert result.returncode == 0, result.stderr
    return result


def test_the_walk_through_an_idea():
    assert "probability of beating PPO" in follow("ideas.md", "dual.py").stdout
    assert Path("dual-clip.png").stat().st_size


def test_the_tutorial():
    result = follow("tutorial.md", "windy.py")
    assert result.stdout == "windy.onnx\n[0 1]\n"
    assert len(list(Path("sweep").glob("*/score.json"))) == 6
    assert all(Path(name).stat().st_size for name in ("sweep/curves.png", "entropy.png", "windy.mp4"))


def test_the_atari_tables_come_from_the_report(cli, monkeypatch):
    monkeypatch.chdir(ROOT)
    tables = re.findall(r"```sh\nppo-mx (report .*)\n```\n\n((?:\|.*\n)+)", page("results.md"))
    assert len(tables) == 4
    for command, table in tables:
        assert cli(*command.split()).out == table
