import re
import shutil
import struct
import sys

import pytest
from tensorboardX.proto.event_pb2 import Event

import ppo_mx
from helpers import column, run_process
from ppo_mx.run_folder.folder import RunFolder


def read_events(path):
    data = path.read_bytes()
    while data:  # Each record is a length, its checksum, the event and its checksum.
        (length,) = struct.unpack_from("<Q", data)
        yield Event.FromString(data[12 : 12 + length])
        data = data[16 + length :]


def test_events_mirror_the_log_after_a_resume(train):
    run = train(tensorboard=True, log_interval=1, checkpoint_interval=64)
    shutil.rmtree(RunFolder(run).checkpoints.path(128))
    (file,) = ppo_mx.resume(run).glob("events.out.tfevents.*")
    values = [(event.step, value) for event in read_events(file) for value in event.summary.value]
    steps, losses = zip(
        *((step, value.simple_value) for step, value in values if value.tag == "train/loss"), strict=True
    )
    assert steps == (32, 64, 96, 128)
    assert losses == pytest.approx(column(run, "loss"))
    assert any(b"gae_lambda" in value.metadata.plugin_data.content for _, value in values)


@pytest.mark.slow
def test_a_failed_write_is_named_and_does_not_hang(tmp_path):
    rows = "".join(f"{step},1,2,3,4,5,6,7,8,9\n" for step in range(2000))
    (tmp_path / "metrics.csv").write_text("step,a,b,c,d,e,f,g,h,i\n" + rows)
    program = f"""
import resource
from ppo_mx.run_folder.folder import RunFolder
from ppo_mx.run_folder.trackers import Trackers
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
Trackers(["tensorboard"], RunFolder({str(tmp_path)!r}), {{}}).close({{}})
"""
    result = run_process(sys.executable, "-c", program)
    assert result.returncode == 0
    assert re.search("The tracker tensorboard failed.*File too large", result.stderr)  # Its thread prints too.
