import gymnasium as gym
import imageio_ffmpeg
import numpy as np
import pytest
from PIL import Image, ImageSequence

from helpers import TINY_FLAGS, toy


@pytest.fixture(autouse=True)
def no_display(monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")


class Walker(gym.Env):
    """A white pixel walks along the top row. The observation's second channel stays black."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 25}  # noqa: RUF012
    observation_space = gym.spaces.Box(0, 255, (2, 5, 5), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        self.column = -1
        return self.step(0)[0], {}

    def step(self, action):
        self.column += 1
        self.image = np.zeros((2, 5, 5), np.uint8)
        self.image[0, 0, self.column] = 255
        return self.image, 0.0, self.column == 2, False, {}

    def render(self):
        return self.image[0]


def test_what_the_agent_sees_stands_beside_the_same_moment(cli, train, caplog):
    run = train(env_factory=Walker, total_steps=32)
    assert cli("record", run, "--observations", "--episodes=2", "--output=film.gif").status == 0
    with Image.open("film.gif") as film:
        frames = [np.asarray(frame.convert("L")) for frame in ImageSequence.Iterator(film)]
    assert frames[0].shape == (9, 5 + 16)
    white = [np.argwhere(frame == 255).tolist() for frame in frames]
    in_game_and_seen = [(0, 0), (1, 1), (2, 1), (0, 0), (1, 1), (2, 2)]
    assert white == [[[0, game], [2, 7 + seen]] for game, seen in in_game_and_seen]

    assert cli("record", run, "--observations", "--output=odd.mp4").status == 0
    assert not caplog.records


def test_an_agent_that_sees_no_images_cannot_show_them(cli):
    outcome = cli("record", "pretrained:cartpole", "--observations", "--output=film.gif")
    assert (outcome.status, "sees none" in outcome.err) == (2, True)


def test_an_mp4_decodes_to_changing_frames(cli, train, caplog):
    assert cli("record", train(), "--max-steps=6", "--episodes=2", "--output=my film.mp4").status == 0
    assert not caplog.records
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
