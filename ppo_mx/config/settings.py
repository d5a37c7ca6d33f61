"""Every setting of a run. The text under each field is its flag's help."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from ppo_mx.config.limits import check_limits
from ppo_mx.config.other_names import suggest_setting
from ppo_mx.config.schedules import highest
from ppo_mx.config.setting_types import (
    Count,
    CountOrZero,
    Decay,
    Distribution,
    Factory,
    Fraction,
    Keywords,
    Location,
    Names,
    NonNegative,
    Optimizer,
    Positive,
    Scheduled,
    ScheduledFraction,
    Sizes,
    Wrappers,
    field_types,
    read_setting,
    scheduled_settings,
)
from ppo_mx.errors import InputError

Activation = Literal[
    "relu", "tanh", "sigmoid", "softrelu", "softsign", "leaky_relu", "prelu", "elu", "selu", "gelu", "swish"
]
ConfigT = TypeVar("ConfigT", bound="Config")


@dataclass(frozen=True, kw_only=True)
class Config:
    """The settings of a run, as keywords. A step is one agent decision, summed over envs."""

    # The run
    env: str = "CartPole-v1"
    """A Gymnasium id, or module:Id. With an env factory, a name that the factory may read."""
    env_factory: Factory | None = None
    """A function or class that builds an env, a vector env or a PettingZoo ParallelEnv, as module:attribute."""
    vector_env: Literal["none", "gymnasium", "envpool"] = "none"
    """Step all envs at once, with the env's own vector entry point or with EnvPool. Resuming is then not exact."""
    env_kwargs: Keywords = field(default_factory=dict, hash=False)
    """Keyword arguments for gymnasium.make or the env factory, as in is_slippery=false,map_name=8x8."""
    env_wrappers: Wrappers = ()
    """Wrappers to put around each env, innermost first: classes, functions or module:attribute references."""
    seed: CountOrZero = 1
    """Fixes the first weights, every episode and every sampled action."""
    total_steps: Count = 1_000_000
    """Training ends with the iteration that reaches this step."""
    target_return: float | None = None
    """End early once return_mean, over at least 10 episodes, reaches this."""
    init_from: Location | None = None
    """Start from the weights and statistics of this run folder or policy file."""
    label: str | None = None
    """The run's name in plots and tables."""

    # Collection
    num_envs: Count = 8
    """Envs that run side by side, over all workers."""
    horizon: Count = 128
    """Steps of each env in one rollout."""
    paths: Count | None = None
    """Collect this many whole episodes for each update, in place of a fixed horizon."""
    max_path_length: Count = 1000
    """With paths, an episode is cut at this many steps."""
    scale_rewards: bool = False
    """Divide rewards by the running deviation of the discounted return."""
    rollout_hook: Factory | None = None
    """Your function that sees each rollout before its targets are made. It may change rewards and add fields."""
    step_info_keys: Names = ()
    """Keys of every step's info, which your functions read as rollout.info[KEY]."""

    # Observations
    normalize_observations: bool = False
    """Standardise vector observations by their running mean and deviation. Pictures are left alone."""
    observation_clip: Positive = 10.0
    """Standardised numbers are cut at this many deviations, so that a rare one cannot swamp the rest. Not bytes."""
    normalize_pictures: bool | None = None
    """Standardise each pixel by its running mean and deviation. None means only in small pictures."""
    picture_layout: Literal["auto", "channels_first", "channels_last", "flat"] = "auto"
    """Where a picture has its channels. Auto takes the last axis if that is the shortest, and flat makes a vector."""
    observation_scale: Positive | None = None
    """Our networks multiply their input by this. None means 1/255 for uint8 pictures, and otherwise 1."""
    drop_observations: Names = ()
    """Parts of a Dict or Tuple observation to leave out, such as mission."""
    flatten_observations: bool = True
    """Join the parts of a Dict or Tuple without pictures into one vector. Otherwise a block gets them by name."""

    # Exploration
    epsilon: ScheduledFraction = 0.0
    """The chance of a uniformly random action. Discrete actions only."""
    epsilon_rule: Literal["mixture", "greedy"] = "mixture"
    """Otherwise sample the policy (mixture, exact PPO) or take its best action (greedy, off-policy)."""
    action_masks: bool = False
    """Take only legal actions, which info["action_mask"] or the env's action_masks() gives."""
    distribution: Distribution = "gaussian"
    """The distribution of continuous actions: gaussian, beta, or a subclass of ppo_mx.distributions.Distribution."""
    state_dependent_std: bool = False
    """The network gives the Gaussian's log standard deviations too, which are otherwise the same in every state."""
    action_bounding: Literal["clip", "tanh"] = "clip"
    """How a Gaussian sample is brought into [-1, 1], which then maps to the action bounds."""
    initial_log_std: float = 0.0
    """The Gaussian's first log standard deviation. It is held within -5 and 2."""
    gsde_interval: Count | None = None
    """Make the Gaussian's noise a function of the state (gSDE), and draw a new function after this many steps."""

    # Targets
    advantage_function: Factory | None = None
    """Your function of (rollout, config) that gives advantages and value targets. None means ppo_mx.gae_targets."""
    gamma: Fraction = 0.99
    """The discount."""
    gae_lambda: Fraction = 0.95
    """The GAE weight: 0 gives one-step advantages, 1 gives Monte Carlo ones."""
    value_target: Literal["gae", "returns"] = "gae"
    """Train values towards GAE + value, or towards the bootstrapped discounted return."""
    value_lambda: Fraction | None = None
    """The GAE weight in the value targets. None means gae_lambda."""
    fresh_advantages: bool = False
    """Before each further epoch, make the values, advantages and value targets again with the present weights."""
    standardize_advantages: Literal["minibatch", "rollout", "none"] = "minibatch"
    """The samples over which advantages get mean 0 and deviation 1."""
    baseline: Literal["critic", "fitted"] = "critic"
    """Take values from the network, or from a ridge regression refitted to each rollout."""
    baseline_ridge: Positive = 1e-5
    """The fitted baseline's penalty on its squared coefficients."""

    # Loss
    loss_function: Factory | None = None
    """Your function of (F, data, config) that gives the loss and its terms. None means ppo_mx.ppo_loss."""
    clip_range: Scheduled = 0.2
    """How far from 1 the probability ratio may move before its gradient is cut."""
    value_clip_range: Scheduled | None = None
    """How far a value may move before its gradient is cut, in the learner's reward units."""
    value_loss: Literal["squared", "huber"] = "squared"
    """The error of a value against its target."""
    huber_delta: Positive = 1.0
    """The error at which the Huber loss turns from quadratic to linear."""
    value_bins: Count | None = None
    """The value is the mean of a distribution over this many bins, trained by HL-Gauss. It needs scale_rewards."""
    value_weight: Scheduled = 0.5
    """The value loss's weight."""
    entropy_weight: Scheduled = 0.01
    """The entropy bonus's weight."""

    # Optimisation
    update_function: Factory | None = None
    """Your function of (learner, batch) that does an iteration's learning. None means ppo_mx.ppo_update."""
    epochs: Count = 4
    """Passes over each rollout."""
    minibatch_size: Count = 256
    """The most samples in a minibatch. The rollout is split evenly, so none is dropped."""
    num_minibatches: Count | None = None
    """Split each rollout into this many minibatches, in place of minibatch_size."""
    auxiliary_interval: Count | None = None
    """After this many rollouts, train the value on them all again while the policy is held (PPG's auxiliary phase)."""
    auxiliary_epochs: Count = 1
    """Passes over those rollouts."""
    clone_weight: NonNegative = 1.0
    """The weight of the KL that holds the policy in an auxiliary phase."""
    optimizer: Optimizer = "adam"
    """adam, rmsprop, sgd, soap, or a function or class that builds a Gluon optimiser."""
    learning_rate: Scheduled = 3e-4
    """The optimiser's step size."""
    adam_beta1: Decay = 0.9
    """The decay of the gradient's running mean, in adam and soap."""
    adam_beta2: Decay = 0.999
    """The decay of the squared gradient's running mean, in adam and soap."""
    adam_epsilon: Positive = 1e-5
    """Added to the denominator of adam and soap before bias correction, and under rmsprop's root."""
    rmsprop_decay: Decay = 0.99
    """The decay of the squared gradient's running mean, in rmsprop."""
    sgd_momentum: Decay = 0.0
    """The momentum of sgd."""
    weight_decay: NonNegative = 0.0
    """This multiple of each weight is added to its gradient. soap takes it, times the rate, from the weight."""
    max_grad_norm: Positive | None = 0.5
    """Scale the gradient down to this global norm."""
    target_kl: Positive | None = None
    """Skip the rest of an update once a minibatch's approximate KL exceeds this."""
    eager: bool = False
    """Run blocks and the loss as plain Gluon on NDArrays, in one process, so that print and breakpoint() work."""

    # Network
    network: Literal["auto", "conv", "mlp"] = "auto"
    """Auto is conv for pictures and mlp for anything else."""
    network_factory: Factory | None = None
    """A function or class that builds your own Gluon HybridBlock, as module:attribute."""
    hidden_sizes: Sizes | None = None
    """The dense layers' widths. None means 512 for conv, 128 for small pictures and 64,64 for mlp."""
    value_hidden_sizes: Sizes | None = None
    """Other widths for the value, which then has a trunk of its own."""
    conv_filters: Sizes = (32, 64, 64)
    """Each convolution's number of filters."""
    conv_kernels: Sizes = (8, 4, 3)
    """Each convolution's kernel width."""
    conv_strides: Sizes = (4, 2, 1)
    """Each convolution's stride."""
    residual_blocks: CountOrZero = 0
    """Residual blocks after the convolutions, each of two 3x3 convolutions as wide as the last."""
    center_pictures: bool = False
    """The conv network subtracts each picture's mean and multiplies by 8. It helps on a plain, bright background."""
    activation: Activation | None = None
    """None means relu for conv and tanh for mlp."""
    layer_norm: bool = False
    """Put LayerNorm between each dense layer and its activation."""
    shared_trunk: bool | None = None
    """Whether policy and value share their layers. None means true for conv and false for mlp."""
    central_critic: bool = False
    """With several agents, the value reads env.state(), or else all their observations (MAPPO)."""
    memory: Literal["none", "lstm", "gru"] = "none"
    """A recurrent layer after each trunk. Its state is blank at each episode's start."""
    memory_size: Count = 128
    """The recurrent layer's width."""
    sequence_length: Count = 16
    """With memory, the most steps through which a gradient flows back. At most the horizon and a minibatch."""

    # Hardware
    device: Literal["cpu", "gpu"] = "cpu"
    """Where the network runs. The GPU is untested."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """The trunk's arithmetic in training. Auto is bfloat16 for large pictures on a CPU that has it."""
    threads: Count | None = None
    """Threads of each worker. None means OMP_NUM_THREADS or all cores for large pictures, and otherwise 1."""
    workers: Count | None = 1
    """Data-parallel MPI processes to start on this machine. None means 2 where that is possible, else 1."""
    env_workers: CountOrZero = 0
    """Processes that step each worker's Python envs. With 0 they run in the worker itself."""

    # Reports
    log_interval: Count = 10_000
    """Steps between rows of metrics.csv."""
    info_keys: Names = ()
    """Keys of an episode's last info. Each is a column of episodes.csv, and its mean one of metrics.csv."""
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
        for name in settings.keys() - field_types(cls).keys():
            raise InputError(f"There is no setting named {name}.{suggest_setting(name, field_types(cls))}")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name, kind in field_types(type(self)).items():
            object.__setattr__(self, name, read_setting(name, kind, getattr(self, name)))

    def replace(self: ConfigT, **settings: Any) -> ConfigT:
        """A copy with these `settings` changed."""
        return dataclasses.replace(self, **settings)

    def _changed(self: ConfigT, **settings: Any) -> ConfigT:
        """As flags change it: keywords for the same env are added to those that it has."""
        changed = self.replace(**settings)
        if changed.env_kwargs and (changed.env, changed.env_factory) == (self.env, self.env_factory):
            return changed.replace(env_kwargs=self.env_kwargs | changed.env_kwargs)
        return changed

    @property
    def _env_count(self) -> int:
        return min(self.num_envs, self.paths or self.num_envs)

    def _scheduled_settings(self) -> list[str]:
        return scheduled_settings(type(self))

    def _validated(self: ConfigT) -> ConfigT:
        """The config as a run saves it, checked as a whole once every flag has been applied."""
        check_limits(vars(self))
        _refuse_conflicts(self)
        return self

    def _env_name(self, built: str) -> str:
        """`built` is the id or the class of the env that was really made."""
        return built

    def _env_details(self) -> str:
        """What follows the env's name in a run's first line."""
        return ""

    def _has_pausable_envs(self) -> bool:
        """Whether the factory's vector env can step some of its envs alone, so that evaluation may use it too."""
        return False

    def _protocol(self) -> list[str]:
        """The settings that decide how any env is scored, besides those that choose the env."""
        return ["eval_deterministic", "eval_max_steps"]

    def _preprocessing(self) -> dict[str, Any]:
        """What the env factory does to observations, for whoever runs an exported model without it."""
        return {}

    def _benchmark_task(self) -> tuple[str, tuple[float, float] | None] | None:
        """The env's name in a published suite, and any scores that count there as 0 and as 1."""
        return None


def _refuse_conflicts(config: Config) -> None:
    samples, envs = config.num_envs * config.horizon, config._env_count
    conflicts = {
        "action_bounding tanh, state_dependent_std and gsde_interval are for the gaussian distribution.": (
            config.distribution != "gaussian"
            and (config.action_bounding == "tanh" or config.state_dependent_std or config.gsde_interval)
        ),
        "gsde_interval has state-dependent deviations of its own. Set --state-dependent-std false.": (
            config.state_dependent_std and config.gsde_interval
        ),
        "conv_filters, conv_kernels and conv_strides must be equally long.": not (
            len(config.conv_filters) == len(config.conv_kernels) == len(config.conv_strides)
        ),
        f"num_minibatches is {config.num_minibatches}, but a rollout has only {samples} samples.": (
            config.paths is None and (config.num_minibatches or 0) > samples
        ),
        "epsilon_rule greedy never explores while epsilon is 0. Set --epsilon.": (
            highest(config.epsilon) == 0 and config.epsilon_rule == "greedy"
        ),
        "value_hidden_sizes needs a trunk of the value's own. Set --shared-trunk false.": (
            config.value_hidden_sizes is not None and config.shared_trunk
        ),
        "value_bins cover a fixed range of scaled returns. Set --scale-rewards true, or --value-bins none.": (
            config.value_bins and not config.scale_rewards
        ),
        "value_bins have a loss of their own, so they cannot go with value_loss huber or baseline fitted.": (
            config.value_bins and (config.value_loss == "huber" or config.baseline == "fitted")
        ),
        "value_target returns means a value_lambda of 1. Set one of the two.": (
            config.value_target == "returns" and config.value_lambda not in (None, 1)
        ),
        "fresh_advantages would replace an update_function's own. Set it false, and call learner.refresh_targets().": (
            config.fresh_advantages and config.update_function is not None
        ),
        "eager runs in float32 in one process. Set --workers 1 and --precision float32.": (
            config.eager and ((config.workers or 1) > 1 or config.precision == "bfloat16")
        ),
        f"{config.workers} workers cannot share {envs} envs. Raise num_envs or paths.": (
            config.workers is not None and config.workers > envs
        ),
        "vector_env is for an env id. An env_factory can return a vector env itself.": (
            config.vector_env != "none" and config.env_factory is not None
        ),
        "central_critic and auxiliary_interval are for a network's value, so they cannot go with baseline fitted.": (
            (config.central_critic or config.auxiliary_interval) and config.baseline == "fitted"
        ),
        "info_keys cannot be step, return or length, which episodes.csv has already.": (
            {"step", "return", "length"} & set(config.info_keys)
        ),
    }
    for message, applies in conflicts.items():
        if applies:
            raise InputError(message)
