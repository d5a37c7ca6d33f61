from pathlib import Path

from setuptools import find_packages, setup

EXTRAS = {
    "box2d": ["box2d>=2.3.10", "pygame-ce>=2.5"],
    "mujoco": ["mujoco>=3.2", "imageio>=2.34", "packaging"],
    "mpi": ["mpi4py>=4.1", "mpich>=4.2"],
    "plot": ["matplotlib>=3.8", "pandas>=2.1", "scipy>=1.15"],
    "video": ["imageio-ffmpeg>=0.5", "pillow>=10", "pygame-ce>=2.5"],
    "tensorboard": ["tensorboardX>=2.6"],
    "wandb": ["wandb>=0.32"],
    "tune": ["optuna>=4.7,<5", "matplotlib>=3.8", "pandas>=2.1", "scipy>=1.15"],
    "agents": ["pettingzoo>=1.25", "mpe2>=1.2; python_version >= '3.11'", "mpe2>=1.1.1"],
    "minigrid": ["minigrid>=3.1"],
    # MXNet's exporter uses onnx.mapping, which 1.19 removed.
    "onnx": ["onnx>=1.16,<1.19", "onnxruntime>=1.22"],
}
EXTRAS["all"] = sorted({package for packages in EXTRAS.values() for package in packages})
EXTRAS["envpool"] = ["envpool>=1.2.5,<2"]  # 740 MB and Python 3.11, so it is not in "all"
EXTRAS["dev"] = [
    *EXTRAS["all"],
    *(f"{package}; python_version >= '3.11'" for package in EXTRAS["envpool"]),
    "pytest>=8",
    "pytest-xdist>=3.5",
    "tyro>=1.0,<2",  # the benchmarks' flags
    "uv>=0.5",  # resolves the requirements for other Pythons
    "ruff>=0.12",
    "mypy>=1.10",
    "mkdocs>=1.6,<2",
    "mkdocstrings[python]>=0.26",
]

setup(
    name="ppo-mx",
    version="0.3.0",
    description="Proximal Policy Optimization on MXNet Gluon, tuned for CPUs",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.10,<3.13",
    packages=find_packages(include=["ppo_mx*", "atari*", "experiments*"]),
    package_data={
        "ppo_mx": ["py.typed", "run/published.json"],
        "atari": ["py.typed", "scores.csv"],
        "experiments": ["pretrained/*/*.json", "pretrained/*/*.csv", "pretrained/*/checkpoints/*/*"],
    },
    install_requires=[
        # Any looser pin lets pip fall back to broken older wheels on other platforms.
        "mxnet==1.9.1",
        "numpy>=1.25,<2",
        "gymnasium[atari]>=1.4,<2",
        "ale-py>=0.12.1,<0.13",
        "opencv-python-headless>=4.8",
        "cloudpickle>=2",
        "psutil>=6",
        "pydantic>=2.7,<3",
        "rich>=13",
        "safetensors>=0.4",
        "threadpoolctl>=3.1",
        # MXNet imports distutils, which only setuptools still supplies.
        "setuptools; python_version >= '3.12'",
    ],
    extras_require=EXTRAS,
    entry_points={"console_scripts": ["ppo-mx = experiments.cli:main"]},
)
