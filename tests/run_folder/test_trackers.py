"""What trackers are given, that none can end a run, and the real W&B client in offline mode."""

import json
import shutil
import struct
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

import ppo_mx
from helpers import TINY_FLAGS, column
from ppo_mx.run_folder import trackers
from ppo_mx.run_folder.folder import RunFolder

BLOCK_BYTES = 32_768


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb-home"))


@pytest.fixture
def tracker_class(monkeypatch):
    """A stand-in for the class of the wandb tracker."""
    stand_in = Mock()
    monkeypatch.setattr(trackers, "stand_in", stand_in, raising=False)
    monkeypatch.setitem(trackers.TRACKERS, "wandb", f"{trackers.__name__}:stand_in")
    return stand_in


def test_a_resume_gives_the_whole_history_with_each_step_once(train, tracker_class):
    run = train(track="wandb", log_interval=96, eval_interval=64, eval_episodes=1, checkpoint_interval=64)
    tracker = tracker_class.return_value
    first_start = [call.args for call in tracker.log.call_args_list]
    tracker.reset_mock()
    shutil.rmtree(RunFolder(run).checkpoints.path(128))
    ppo_mx.resume(run, quiet=True)

    second_start = [call.args for call in tracker.log.call_args_list]
    assert [step for step, _ in first_start] == [step for step, _ in second_start] == [32, 64, 96, 128]
    assert second_start[:2] == first_start[:2]
    final_score = column(run, "mean_return", "evaluations")[-1]
    assert second_start[-1][1]["evaluation/mean_return"] == final_score
    assert second_start[-1][1]["train/loss"] == column(run, "loss")[-1]
    tracker.close.assert_called_once_with({"status": "finished", "final_score": final_score})


@pytest.mark.parametrize("call", ["open", "log", "close"])
def test_a_tracker_that_fails_is_named_once_and_the_run_finishes(train, tracker_class, capsys, call):
    failing = tracker_class if call == "open" else getattr(tracker_class.return_value, call)
    failing.side_effect = ConnectionError("no network")
    run = train(track="wandb", log_interval=1)
    assert RunFolder(run).read_record().status == "finished"
    assert capsys.readouterr().err.count("ConnectionError: no network") == 1


def read_offline_run(folder):
    """Return the records of W&B's log, which has a header of 7 bytes and then LevelDB's blocks."""
    from wandb.proto.wandb_internal_pb2 import Record

    (file,) = folder.glob("*.wandb")
    data = file.read_bytes()
    records = []
    pieces = b""
    position = 7
    while position < len(data):
        if -position % BLOCK_BYTES < 7:
            position += -position % BLOCK_BYTES
        _, length, kind = struct.unpack_from("<IHB", data, position)
        pieces += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # a whole record, or the last piece of one
            records.append(Record.FromString(pieces))
            pieces = b""
    return records


def values_of(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


@pytest.mark.slow
def test_wandb_has_one_run_across_a_resume_with_two_workers(cli):
    flags = ["--track=wandb", "--log-interval=1", "--eval-interval=1000", "--eval-episodes=2", "--label=mine"]
    assert cli("train", "discrete", *TINY_FLAGS, *flags, "--run-dir=run").status == 0
    sys.modules["wandb"].teardown()
    assert cli("resume", "run", "--total-steps=192", "--workers=2").status == 0

    first, second = map(read_offline_run, sorted(Path("run/wandb").glob("offline-run-*")))
    runs = [next(record.run for record in records if record.HasField("run")) for records in (first, second)]
    assert runs[0].run_id == runs[1].run_id
    assert (runs[1].project, runs[1].display_name, runs[1].run_group) == ("ppo_mx", "run", "mine")
    assert values_of(runs[1].config.update)["total_steps"] == 192
    history = [values_of(record.history.item) for record in second if record.HasField("history")]
    assert [row["_step"] for row in history] == column("run", "step") == [32, 64, 96, 128, 160, 192]
    assert [row["train/loss"] for row in history] == column("run", "loss")
    summary = values_of(item for record in second for item in record.summary.update)
    assert (summary["status"], summary["final_score"]) == ("finished", column("run", "mean_return", "evaluations")[-1])


@pytest.mark.slow
def test_wandb_gets_only_the_steps_that_its_server_lacks(train, monkeypatch):
    from ppo_mx.run_folder import wandb_tracker

    client = Mock()
    client.setup().settings = SimpleNamespace(
        mode="online", project=None, run_name=None, run_group=None, login_timeout=None, finish_timeout=0
    )
    client.init().step = 65
    monkeypatch.setattr(wandb_tracker, "wandb", client)
    train(track="wandb", log_interval=1)
    assert client.init.call_args.kwargs["resume"] == "allow"
    assert [call.kwargs["step"] for call in client.init().log.call_args_list] == [96, 128]
