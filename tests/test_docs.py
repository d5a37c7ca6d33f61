"""The docs match the product, and their examples run."""

import pkgutil
import re
import sys
import sysconfig
from pathlib import Path

import pytest

from atari import AtariConfig
from helpers import ROOT, run_process
from ppo_mx import Config
from ppo_mx.config.kinds import as_typed
from ppo_mx.run_folder.folder import RunFolder

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def code_blocks(name):
    return re.findall(r"```(sh|python)\n(.*?)```", page(name), re.DOTALL)


def test_every_setting_is_listed_with_its_default():
    listed = set(re.findall(r"\| `(\w+)` \| `(\S*)` \|", page("settings.md")))
    assert listed == {(name, as_typed(value)) for kind in (Config, AtariConfig) for name, value in vars(kind()).items()}


def test_every_metric_is_explained(train):
    folder = RunFolder(train(value_clip_range=1, eval_interval=128))
    explained = re.findall(r"`(\w+)`", page("settings.md").partition("## Metrics")[2])
    assert {name for table in folder.tables for name in table.read()[0]} <= set(explained)


def test_every_equation_names_a_function():
    names = re.findall(r"`((?:nets|envs|data|training|schedules|networks)\.[\w.]+)`", page("algorithm.md"))
    assert len(names) > 20
    assert all(callable(pkgutil.resolve_name(f"ppo_mx.{name}")) for name in names)


@pytest.mark.parametrize("file", PAGES, ids=lambda file: file.name)
def test_links(file):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", file.read_text(encoding="utf-8")):
        target = file.parent / path if path else file
        assert target.exists()
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in target.read_text(encoding="utf-8").lower()


def test_the_python_example():
    Path("example.py").write_text(code_blocks("python.md")[0][1])
    assert re.fullmatch(r"\[[01]\] \[[\d.]+\]\n", run_process(sys.executable, "example.py", check=True).stdout)


def test_the_tutorial():
    for language, code in code_blocks("tutorial.md"):
        if language == "python":
            with Path("windy.py").open("a") as module:
                module.write(code.replace("40_000", "8_000"))
        else:
            result = run_process("bash", "-ec", f"PATH='{sysconfig.get_path('scripts')}':$PATH\n{code}")
            assert result.returncode == 0, result.stderr
    assert result.stdout == "windy.onnx\n[0 1]\n"
    assert len(list(Path("sweep").glob("*/score.json"))) == 6
    assert all(Path(name).stat().st_size for name in ("sweep/curves.png", "entropy.png", "windy.mp4"))
