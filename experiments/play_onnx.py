"""Play one Atari game with an exported agent: python play_onnx.py AGENT.onnx [MAX_STEPS]

It needs only onnxruntime, ale-py and OpenCV. The model's metadata says how screens become its observations.
"""

import argparse
import json
import sys
from collections import deque
from typing import Any, NoReturn

import cv2
import numpy as np
import onnxruntime
from ale_py import Action, ALEInterface, LoggerMode, roms


def observed(screen: np.ndarray, recipe: dict[str, Any]) -> np.ndarray:
    """Shrink by area averaging, and then crop. The result is (channels, height, width)."""
    height, width, (top, bottom, left, right) = recipe["frame_height"], recipe["frame_width"], recipe["crop"]
    frame = np.atleast_3d(cv2.resize(screen, (width, height), interpolation=cv2.INTER_AREA))
    return frame[top : height - bottom, left : width - right].transpose(2, 0, 1)


def console(recipe: dict[str, Any]) -> ALEInterface:
    ALEInterface.setLoggerMode(LoggerMode.Error)
    ale = ALEInterface()
    ale.setInt("random_seed", 0)
    ale.setInt("max_num_frames_per_episode", recipe["max_frames"])
    ale.setFloat("repeat_action_probability", recipe["sticky_actions"])
    ale.loadROM(str(roms.get_rom_path(recipe["rom"])))
    if recipe["mode"] is not None:
        ale.setMode(recipe["mode"])
    if recipe["difficulty"] is not None:
        ale.setDifficulty(recipe["difficulty"])
    ale.reset_game()
    return ale


def refuse(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)


def open_model(path: str) -> tuple[Any, dict[str, Any]]:
    """Return a session, and the recipe of its observations."""
    try:
        session = onnxruntime.InferenceSession(path)
    except Exception as error:  # onnxruntime's have no common class.
        refuse(f"{path} cannot be read as an ONNX model: {error}")
    metadata = session.get_modelmeta().custom_metadata_map
    if "preprocessing" not in metadata:
        refuse(f"{path} is no Atari agent from `ppo-mx export`.")
    for name in ("env_factory", "env_wrappers"):
        if name in metadata:
            refuse(f"{path} was trained with {name} {metadata[name]}, which this script lacks. Use `ppo-mx evaluate`.")
    if not {each.name for each in session.get_inputs()} <= {"observations", "states"}:
        refuse(f"{path} takes more than screens, such as action masks. Use `ppo-mx evaluate`.")
    return session, json.loads(metadata["preprocessing"])


def play(path: str, max_steps: int = 108_000) -> float:
    session, recipe = open_model(path)
    rng = np.random.default_rng(0)
    ale = console(recipe)
    buttons = ale.getLegalActionSet() if recipe["full_action_space"] else ale.getMinimalActionSet()
    screen = ale.getScreenGrayscale if recipe["grayscale"] else ale.getScreenRGB
    fires = recipe["fire_on_reset"] and Action.FIRE in buttons
    memory = {each.name: np.zeros((1, each.shape[1]), np.float32) for each in session.get_inputs()[1:]}

    score = ale.act(Action.FIRE) if fires else 0
    first = observed(screen(), recipe)
    blanks = [np.zeros_like(first)] * recipe["frame_stack"]
    frames, must_fire = (
        deque([*blanks, first], recipe["frame_stack"]),
        recipe["fire_first_action"] and recipe["sticky_actions"],
    )
    for _ in range(max_steps):
        feeds = {"observations": np.concatenate(frames)[None], **memory}
        logits, *states = session.run(["logits", *(f"next_{name}" for name in memory)], feeds)
        memory = dict(zip(memory, states, strict=True))
        button = buttons[np.argmax(logits[0] + rng.gumbel(size=len(buttons)))]  # a sample of the softmax
        lives, screens = ale.lives(), deque[np.ndarray](maxlen=2 if recipe["max_pool"] else 1)
        for _ in range(recipe["frame_skip"]):
            score += ale.act(Action.FIRE if must_fire and fires else button)
            screens.append(screen())
        if ale.game_over():
            break
        must_fire = is_new_life = recipe["fresh_start_on_life_loss"] and 0 < ale.lives() < lives
        frames.extend([*blanks * is_new_life, observed(np.max(screens, axis=0), recipe)])
    return score


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Play one Atari game with an exported agent, and print its score.")
    parser.add_argument("agent", help="An .onnx file from `ppo-mx export`.")
    parser.add_argument("max_steps", type=int, nargs="?", default=108_000, help="The game is cut at this many steps.")
    options = parser.parse_args()
    print(play(options.agent, options.max_steps))
