"""Every setting of a run. The text under each field is its flag's help."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from ppo_mx.config.kinds import (
    Count,
    CountOrZero,
    Factory,
    Fraction,
    NonNegative,
    Positive,
    Scheduled,
    ScheduledFraction,
    Sizes,
    read_setting,
    setting_kinds,
)
from ppo_mx.config.schedules import highest
from ppo_mx.errors import InputError, suggest

ConfigT = TypeVar("ConfigT", bound="Config")


@dataclass(frozen=True, kw_only=True)
class Config:
    """The settings of a run. A step is one agent decision, summed over envs."""

    env: str = "CartPole-v1"
    """A Gymnasium id, or module:Id. With an env factory, a name that the factory may read."""
    env_factory: Factory | None = None
    """A function or class that builds one env, as module:attribute, in place of gymnasium.make."""
    seed: CountOrZero = 1
    """Fixes the first weights, every episode and every sampled action."""
    total_steps: Count = 1_000_000
    """Training ends with the iteration that reaches this step."""
    target_return: float | None = None
    """End early once return_mean, over at least 10 episodes, reaches this."""

    # Collection
    num_envs: Count = 8
    """Envs that run side by side, over all workers."""
    horizon: Count = 128
    """Steps of each env in one rollout."""
    paths: Count | None = None
    """Collect this many whole episodes for each update, in place of a fixed horizon."""
    max_path_length: Count = 1000
    """With paths, an episode is cut at this many steps."""
    normalize_observations: bool = False
    """Standardise vector observations by their running mean and deviation. Pictures are left alone."""
    scale_rewards: bool = False
    """Divide rewards by the running deviation of the discounted return."""

    # Exploration
    epsilon: ScheduledFraction = 0.0
    """The chance of a uniformly random action. Discrete actions only."""
    epsilon_rule: Literal["mixture", "greedy"] = "mixture"
    """Otherwise sample the policy (mixture, exact PPO) or take its best action (greedy, off-policy)."""
    action_bounding: Literal["clip", "tanh"] = "clip"
    """How a Gaussian sample is brought into [-1, 1], which then maps to the action bounds."""
    initial_log_std: float = 0.0
    """The Gaussian's first log standard deviation. It is held within -5 and 2."""

    # Targets
    gamma: Fraction = 0.99
    """The discount."""
    gae_lambda: Fraction = 0.95
    """The GAE weight: 0 gives one-step advantages, 1 gives Monte Carlo ones."""
    value_target: Literal["gae", "returns"] = "gae"
    """Train values towards GAE + value, or towards the bootstrapped discounted return."""
    standardize_advantages: Literal["minibatch", "rollout", "none"] = "minibatch"
    """The samples over which advantages get mean 0 and deviation 1."""
    baseline: Literal["critic", "fitted"] = "critic"
    """Take values from the network, or from a ridge regression refitted to each rollout."""
    baseline_ridge: Positive = 1e-5
    """The fitted baseline's penalty on its squared coefficients."""

    # Loss
    clip_range: Scheduled = 0.2
    """How far from 1 the probability ratio may move before its gradient is cut."""
    value_clip_range: Scheduled | None = None
    """How far a value may move before its gradient is cut, in the learner's reward units."""
    value_loss: Literal["squared", "huber"] = "squared"
    """The error of a value against its target."""
    huber_delta: Positive = 1.0
    """The error at which the Huber loss turns from quadratic to linear."""
    value_weight: NonNegative = 0.5
    """The value loss's weight."""
    entropy_weight: NonNegative = 0.01
    """The entropy bonus's weight."""

    # Optimisation
    epochs: Count = 4
    """Passes over each rollout."""
    minibatch_size: Count = 256
    """The most samples in a minibatch. The rollout is split evenly, so none is dropped."""
    num_minibatches: Count | None = None
    """Split each rollout into this many minibatches, in place of minibatch_size."""
    learning_rate: Scheduled = 3e-4
    """Adam's step size."""
    adam_epsilon: Positive = 1e-5
    """Added to Adam's denominator, before bias correction."""
    weight_decay: NonNegative = 0.0
    """This multiple of each weight is added to its gradient."""
    max_grad_norm: Positive | None = 0.5
    """Scale the gradient down to this global norm."""
    target_kl: Positive | None = None
    """Skip the rest of an update once a minibatch's approximate KL exceeds this."""

    # Network
    network: Literal["auto", "conv", "mlp"] = "auto"
    """Auto is conv for pictures and mlp for anything else."""
    network_factory: Factory | None = None
    """A function or class that builds your own Gluon HybridBlock, as module:attribute."""
    hidden_sizes: Sizes | None = None
    """The dense layers' widths. None means 512 for conv and 64,64 for mlp."""
    conv_filters: Sizes = (32, 64, 64)
    """Each convolution's number of filters."""
    conv_kernels: Sizes = (8, 4, 3)
    """Each convolution's kernel width."""
    conv_strides: Sizes = (4, 2, 1)
    """Each convolution's stride."""
    center_pictures: bool = False
    """The conv network subtracts each picture's mean and multiplies by 8. It helps on a plain, bright background."""
    activation: Literal["relu", "tanh"] | None = None
    """None means relu for conv and tanh for mlp."""
    shared_trunk: bool | None = None
    """Whether policy and value share their layers. None means true for conv and false for mlp."""

    # Hardware
    device: Literal["cpu", "gpu"] = "cpu"
    """Where the network runs. The GPU is untested."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """The trunk's arithmetic in training. Auto is bfloat16 for pictures on a CPU that has it."""
    threads: Count | None = None
    """Threads of each worker. None means 1 for vectors, and OMP_NUM_THREADS or all cores for pictures."""
    workers: Count | None = 1
    """Data-parallel MPI processes to start on this machine. None means 2 where that is possible, else 1."""
    env_workers: CountOrZero = 0
    """Processes that step each worker's Python envs. With 0 they run in the worker itself."""

    # Reports
    log_interval: Count = 10_000
    """Steps between rows of metrics.csv."""
    eval_interval: CountOrZero = 100_000
    """Steps between evaluations. 0 turns them off, the last one too."""
    eval_episodes: Count = 10
    """Episodes in an evaluation."""
    eval_deterministic: bool = True
    """Evaluate with the most likely action, not a sampled one."""
    eval_max_steps: Count = 10_000
    """An evaluation episode is cut at this many steps."""
    checkpoint_interval: Count = 100_000
    """Steps between checkpoints."""
    keep_checkpoints: Count = 3
    """How many of the latest checkpoints to keep, besides the best one."""
    tensorboard: bool = False
    """Write TensorBoard event files beside the CSVs."""
    watch: bool = False
    """Show the first env in a window. Training slows to the env's own speed."""

    def __new__(cls: type[ConfigT], **settings: Any) -> ConfigT:
        # Ahead of __init__, so that dataclasses.replace gets the suggestion too.
        for name in settings.keys() - setting_kinds(cls).keys():
            raise InputError(f"There is no setting named {name}.{suggest(name, setting_kinds(cls))}")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name, kind in setting_kinds(type(self)).items():
            object.__setattr__(self, name, read_setting(name, kind, getattr(self, name)))

    def replace(self: ConfigT, **settings: Any) -> ConfigT:
        """A copy with these settings changed."""
        return dataclasses.replace(self, **settings)

    def _settled(self: ConfigT) -> ConfigT:
        """The config as a run saves it, checked as a whole once every flag has been applied."""
        if not len(self.conv_filters) == len(self.conv_kernels) == len(self.conv_strides):
            raise InputError("conv_filters, conv_kernels and conv_strides must be equally long.")
        samples = self.num_envs * self.horizon
        if self.paths is None and (self.num_minibatches or 0) > samples:
            raise InputError(f"num_minibatches is {self.num_minibatches}, but a rollout has only {samples} samples.")
        if highest(self.epsilon) == 0 and self.epsilon_rule == "greedy":
            raise InputError("epsilon_rule greedy never explores while epsilon is 0. Set --epsilon.")
        return self

    def _env_summary(self) -> str:
        return self.env if self.env_factory is None else getattr(self.env_factory, "__name__", str(self.env_factory))
