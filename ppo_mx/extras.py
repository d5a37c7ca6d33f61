"""Naming an optional dependency that is missing."""

from importlib.util import find_spec

from ppo_mx.errors import InputError

MODULES = {
    "envpool": ["envpool"],
    "mpi": ["mpi4py"],
    "plot": ["matplotlib", "pandas", "scipy"],
    "video": ["imageio_ffmpeg", "PIL", "pygame"],
    "tensorboard": ["tensorboardX"],
    "onnx": ["onnx", "onnxruntime"],
    "tune": ["optuna", "matplotlib", "pandas", "scipy"],
}


def install_hint(extra: str) -> str:
    return f"In the ppo_mx checkout, run: pip install '.[{extra}]'"


def missing_modules(extra: str) -> list[str]:
    return [module for module in MODULES[extra] if find_spec(module) is None]


def require_extra(extra: str, purpose: str) -> None:
    if missing := missing_modules(extra):
        raise InputError(f"{purpose} needs {' and '.join(missing)}. {install_hint(extra)}")
