"""Nothing is lost."""

import json
import resource

import numpy as np
import pytest

import ppo_mx
from command import PPO_MX
from helpers import TINY_FLAGS, assert_same_run, column, run_process, saved_steps
from ppo_mx.run_folder.checkpoints import (
    FORMAT,
    read_archive,
    write_archive,
)
from ppo_mx.run_folder.folder import RunFolder


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_new_run_never_overwrites(cli, train):
    run = train()
    before = contents(run)
    outcome = cli("train", "cartpole", "--run-dir", run)
    assert (outcome.status, contents(run)) == (2, before)
    assert "already holds a run" in outcome.err


def test_two_trainers_cannot_share_a_folder(train, tmp_path):
    with pytest.raises(ppo_mx.InputError, match="Another process is training"):
        train(callbacks=[lambda _: ppo_mx.resume(tmp_path / "run")])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["policy", "training"])
@pytest.mark.parametrize("damage", [lambda data: data[:100], lambda data: data[:-1] + bytes([data[-1] ^ 1])])
def test_a_damaged_checkpoint_is_never_scored_and_a_resume_takes_the_one_before(cli, train, name, damage):
    run = train(checkpoint_interval=64)
    file = RunFolder(run).checkpoints.path(128) / f"{name}.safetensors"
    file.write_bytes(damage(file.read_bytes()))
    outcome, older = cli("evaluate", run), RunFolder(run).checkpoints.path(64) / "policy.safetensors"
    assert (outcome.status, f"name its file: {older}" in outcome.err) == ((2, True) if name == "policy" else (0, False))
    assert cli("evaluate", older).out.startswith("Step 64,")
    assert f"{file} is damaged" in cli("resume", run).err
    assert_same_run(run, train("calm"))


def test_a_newer_format_is_refused(cli, train):
    config = train() / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"format": 99}))
    for command in ("resume", "evaluate"):
        outcome = cli(command, config.parent)
        assert outcome.status == 2
        assert "has format 99" in outcome.err


@pytest.mark.slow
def test_a_full_disk_leaves_the_last_checkpoint(train):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    run = train()
    result = run_process(*PPO_MX, "resume", run, "--total-steps=256", preexec_fn=limit_file_size)
    assert result.returncode == 1
    assert "Cannot write" in result.stderr
    assert "Traceback" not in result.stderr
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["step-0000000128"]
    assert_same_run(ppo_mx.resume(run, total_steps=256), train("calm", total_steps=256))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(train, encoding):
    config = train() / "config.json"
    config.write_text(
        config.read_text().replace('"total_steps": 128', '"total_steps": 1.6e2'), encoding, newline="\r\n"
    )
    assert saved_steps(ppo_mx.resume(config.parent))[-1] == 160


def test_awkward_paths(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    outcome = cli("train", "cartpole", *TINY_FLAGS, "--run-dir=~/my runs/größe [1]")
    assert outcome.out == f"{tmp_path}/my runs/größe [1]\n"
    assert cli("evaluate", "~/my runs/größe [1]").status == 0


def test_an_archive_keeps_arrays_of_any_order(tmp_path):
    array = np.arange(6.0).reshape(2, 3).T
    write_archive(tmp_path / "file", {"nested": [{"array": array}, None]})
    first, second = read_archive(tmp_path / "file")["nested"]
    assert (first["array"].tolist(), second) == (array.tolist(), None)


def test_an_archive_keeps_tuples_sets_and_any_keys(tmp_path):
    tree = {"counts": {(1, 2.5): 3, "$array": {4}}, "a/b": np.float32(1), "a": {"b": np.int8(2)}}
    write_archive(tmp_path / "file", tree)
    assert read_archive(tmp_path / "file") == tree | {"format": FORMAT}


def test_a_last_row_with_no_newline_is_kept(train):
    run = train(eval_interval=64)
    (run / "evaluations.csv").write_text((run / "evaluations.csv").read_text().rstrip())
    assert column(ppo_mx.resume(run, total_steps=160), "step", "evaluations") == [64, 128, 160]


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("run.json", "", None),
        ("run.json", '"starts": [', '"starts": null, "x": ['),
        ("config.json", '"module_files": {}', '"module_files": null'),
        ("evaluations.csv", "mean_return", "score"),
    ],
)
def test_a_damaged_record_is_named_and_the_run_goes_on(cli, train, name, old, new):
    file = train(eval_interval=64) / name
    file.write_text(file.read_text().replace(old, new) if new else "")
    outcome = cli("resume", file.parent, "--total-steps=160")
    assert (outcome.status, name in outcome.err, saved_steps(file.parent)[-1]) == (0, True, 160)


@pytest.mark.slow
def test_a_video_that_does_not_fit_replaces_nothing(cli, train, tmp_path, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    (tmp_path / "film.mp4").write_text("the old film")
    result = run_process("bash", "-c", 'ulimit -f 2; exec "$@"', "-", *PPO_MX, "record", train(), "--output=film.mp4")
    assert (result.returncode, (tmp_path / "film.mp4").read_text()) == (1, "the old film")
    assert "Traceback" not in result.stderr


def test_an_archive_is_as_readable_as_any_file(tmp_path):
    write_archive(tmp_path / "archive", {})
    (tmp_path / "other").touch()
    assert (tmp_path / "archive").stat().st_mode == (tmp_path / "other").stat().st_mode
