import imageio_ffmpeg
import pytest
from PIL import Image, ImageSequence

from helpers import TINY_FLAGS, toy


@pytest.fixture(autouse=True)
def no_display(monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")


def test_an_mp4_decodes_to_changing_frames(cli, train):
    assert cli("record", train(), "--max-steps=6", "--episodes=2", "--output=my film.mp4").status == 0
    details, *frames = imageio_ffmpeg.read_frames("my film.mp4")
    assert (details["fps"], details["size"], len(frames)) == (50, (600, 400), 14)
    assert len(set(frames)) > 5


def test_an_atari_gif_has_the_games_colours_size_and_speed(cli):
    cli("train", "atari", *TINY_FLAGS, "--total-steps=32", "--run-dir=run")
    assert cli("record", "run", "--max-steps=44", "--output=film.gif").status == 0
    with Image.open("film.gif") as film:
        assert sum(frame.info["duration"] for frame in ImageSequence.Iterator(film)) == pytest.approx(3000, abs=60)
        assert (film.size, film.n_frames > 20) == ((160, 210), True)
        assert (200, 72, 72) in [colour for _, colour in film.convert("RGB").getcolors()]


@pytest.mark.filterwarnings("ignore:.*render_mode")
def test_an_env_that_cannot_render_is_named(cli, train, tmp_path):
    outcome = cli("record", train(env=toy("Counter")), "--output=film.gif")
    assert (outcome.status, "does not render" in outcome.err) == (2, True)
    assert not (tmp_path / "film.gif").exists()
