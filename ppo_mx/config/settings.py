"""Every setting of a run.

The text under a field is its flag's help, and a comment heads a topic. `setting` gives a field its default and any
further facts, which `Metadata` in metadata.py explains.
"""

# ruff: noqa: RUF009  (`setting` returns a dataclass field)

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from ppo_mx.config import references
from ppo_mx.config.classes import extended_class
from ppo_mx.config.metadata import (
    CONTINUOUS_ACTIONS,
    CONV,
    CRITIC,
    DISCRETE_ACTIONS,
    GAUSSIAN_ACTIONS,
    IMAGES,
    MEMORY,
    NAMED_ENV,
    NORMALIZATION,
    OUR_DENSE_LAYERS,
    OUR_NETWORK,
    PARTS,
    SEVERAL_EPOCHS,
    check_limits,
    having,
    setting,
    setting_called,
    suggest_setting,
)
from ppo_mx.config.schedules import Schedule, highest, scaled
from ppo_mx.config.setting_types import (
    Count,
    CountOrZero,
    Decay,
    Distribution,
    Factory,
    Fraction,
    Keywords,
    Location,
    Locations,
    Names,
    NonNegative,
    Optimizer,
    Positive,
    Scheduled,
    ScheduledFraction,
    Sizes,
    Wrappers,
    field_types,
    is_code,
    read_setting,
    scheduled_settings,
)
from ppo_mx.errors import InputError

Activation = Literal[
    "relu", "tanh", "sigmoid", "softrelu", "softsign", "leaky_relu", "prelu", "elu", "selu", "gelu", "swish"
]
FEWEST_VALUE_BINS = 21
FINE_TUNING_SLOWDOWN = 10
ConfigT = TypeVar("ConfigT", bound="Config")


@dataclass(frozen=True, kw_only=True)
class Config:
    """The settings of a run, as keywords. A step is one agent decision, summed over envs."""

    # The run
    env: str = setting("CartPole-v1", role="task", needs=[NAMED_ENV], aliases=["env_id"])
    """A Gymnasium id, or module:Id. With an env factory, a name that the factory may read."""
    env_factory: Factory | None = setting(None, role="task")
    """A function or class that builds an env, a vector env or a PettingZoo ParallelEnv, as module:attribute."""
    vector_env: Literal["none", "gymnasium", "envpool"] = setting("none", role="task")
    """Step all envs at once, with the env's own vector entry point or with EnvPool. Resuming is then not exact."""
    env_kwargs: Keywords = setting({}, role="task")
    """Keyword arguments for gymnasium.make or the env factory, as in is_slippery=false,map_name=8x8."""
    env_wrappers: Wrappers = setting((), role="task", aliases=["env_wrapper", "wrapper_class"])
    """Wrappers to put around each env, innermost first: classes, functions or module:attribute references."""
    seed: CountOrZero = setting(1, role="seed")
    """The random seed for the initial weights, the episodes and the sampled actions."""
    total_steps: Count = setting(1_000_000, aliases=["total_timesteps", "n_timesteps"])
    """Training ends with the iteration that reaches this step."""
    target_return: float | None = None
    """Stop training early once return_mean, over at least 10 episodes, reaches this."""
    init_from: Location | None = None
    """Fine-tune this run, policy file or pretrained:NAME. Unless you also set them, an epsilon schedule is replaced by
    its final value, and a learning rate schedule is divided by 10."""
    data: Locations = setting((), role="logging")
    """Glob patterns of extra files that count as the run's data, such as data/*.csv."""
    label: str | None = setting(None, role="logging", aliases=["exp_name"])
    """The run's name in plots and tables."""

    # Collection
    num_envs: Count = setting(8, limit=65_536, aliases=["n_envs"])
    """The number of parallel envs, in total over all workers."""
    horizon: Count = setting(128, needs=[having("paths", None)], aliases=["n_steps", "num_steps"])
    """The number of steps that each env takes in one rollout."""
    paths: Count | None = None
    """Collect this many whole episodes for each update, in place of a fixed horizon."""
    max_path_length: Count = setting(1000, needs=[having("paths")])
    """With paths, an episode is truncated at this many steps."""
    scale_rewards: bool = setting(False, fixed=True, aliases=["norm_reward"])
    """Divide rewards by the running standard deviation of the discounted return."""
    rollout_hook: Factory | None = None
    """Your function, called on each rollout before advantages are computed. It may change rewards and add fields."""
    step_info_keys: Names = ()
    """Keys of every step's info, which your functions read as rollout.info[KEY]."""

    # Observations
    normalize_observations: bool = setting(False, shapes_actions=True, aliases=["norm_obs", "normalize"])
    """Standardise vector observations by their running mean and standard deviation. Images are left alone."""
    observation_clip: Positive = setting(10.0, shapes_actions=True, needs=[NORMALIZATION])
    """Clip standardised observations to this many standard deviations. It does not apply to uint8 images."""
    normalize_pictures: bool | None = setting(None, shapes_actions=True, needs=[IMAGES])
    """Standardise each pixel by its running mean and standard deviation. None means only in images that are too small
    for the default convolutions."""
    picture_layout: Literal["auto", "channels_first", "channels_last", "flat"] = setting("auto", fixed=True)
    """Which axis of an image holds the channels. Auto takes the first or last axis if the other two are equal, or else
    if it is at most half as long as they are. Flat turns the image into a vector."""
    observation_scale: Positive | None = setting(None, shapes_actions=True, needs=[OUR_NETWORK])
    """The built-in networks multiply their input by this. None means 1/255 for uint8 images, and otherwise 1."""
    drop_observations: Names = setting((), shapes_actions=True)
    """Parts of a Dict or Tuple observation to leave out, such as mission."""
    flatten_observations: bool = setting(True, shapes_actions=True, needs=[PARTS])
    """Concatenate a Dict or Tuple observation that has no images into one vector. Otherwise the network gets its parts
    by name."""

    # Exploration
    epsilon: ScheduledFraction = setting(0.0, float32=True)
    """The probability of a uniformly random action. Discrete actions only."""
    epsilon_rule: Literal["mixture", "greedy"] = "mixture"
    """How to act when epsilon does not pick a random action: sample from the policy (mixture, exact PPO) or take its
    most likely action (greedy, off-policy)."""
    action_masks: bool = setting(False, fixed=True)
    """Take only legal actions, which info["action_mask"] or the env's action_masks() gives."""
    distribution: Distribution = setting("gaussian", shapes_actions=True, needs=[CONTINUOUS_ACTIONS])
    """The distribution of continuous actions: gaussian, beta, or a subclass of ppo_mx.distributions.Distribution."""
    state_dependent_std: bool = setting(False, shapes_actions=True, needs=[GAUSSIAN_ACTIONS])
    """The network also outputs the Gaussian's log standard deviations. Otherwise they are the same in every state."""
    action_bounding: Literal["clip", "tanh"] = setting("clip", shapes_actions=True, needs=[GAUSSIAN_ACTIONS])
    """How a Gaussian sample is brought into [-1, 1], which then maps to the action bounds."""
    initial_log_std: float = setting(0.0, needs=[GAUSSIAN_ACTIONS], aliases=["log_std_init"])
    """The Gaussian's initial log standard deviation. The log standard deviation is kept between -5 and 2."""
    gsde_interval: Count | None = setting(None, needs=[GAUSSIAN_ACTIONS], aliases=["use_sde", "sde_sample_freq"])
    """Use generalised state-dependent exploration (gSDE), and resample its noise after this many steps."""

    # Targets
    advantage_function: Factory | None = None
    """Your function of (rollout, config) that returns advantages and value targets. None means ppo_mx.gae_targets."""
    gamma: ScheduledFraction = 0.99
    """The discount factor."""
    gae_lambda: ScheduledFraction = 0.95
    """GAE's lambda: 0 gives one-step advantages, 1 gives Monte Carlo ones."""
    value_target: Literal["gae", "returns"] = "gae"
    """Train values towards GAE + value, or towards the bootstrapped discounted return."""
    value_lambda: ScheduledFraction | None = None
    """GAE's lambda for the value targets. None means gae_lambda."""
    fresh_advantages: bool = setting(False, needs=[SEVERAL_EPOCHS])
    """Recompute the values, advantages and value targets before each epoch after the first. In your own
    update_function, call ppo_update or learner.refresh_targets() to get this."""
    standardize_advantages: Literal["minibatch", "rollout", "none"] = setting(
        "minibatch", aliases=["normalize_advantage", "norm_adv"]
    )
    """Normalise advantages to mean 0 and standard deviation 1 over each minibatch, over the rollout, or not at all."""
    baseline: Literal["critic", "fitted"] = setting("critic", fixed=True)
    """Take values from the network, or from a ridge regression refitted to each rollout."""
    baseline_ridge: Positive = setting(1e-5, needs=[having("baseline", "fitted")])
    """The strength of the fitted baseline's L2 penalty."""

    # Loss
    loss_function: Factory | None = None
    """Your function of (F, data, config) that returns the loss and its terms. None means ppo_mx.ppo_loss."""
    clip_range: Scheduled = setting(0.2, aliases=["clip_coef"])
    """PPO's clipping parameter: how far from 1 the probability ratio may move before it is clipped."""
    value_clip_range: Scheduled | None = setting(None, needs=[CRITIC], aliases=["clip_range_vf", "clip_vloss"])
    """How far a value may move before it is clipped, in the units of the rewards after any clipping and scaling."""
    value_loss: Literal["squared", "huber"] = setting("squared", needs=[CRITIC])
    """The loss between a value and its target."""
    huber_delta: Positive = setting(1.0, float32=True, needs=[having("value_loss", "huber", unless="loss_function")])
    """The error at which the Huber loss turns from quadratic to linear."""
    value_bins: Count | None = setting(None, limit=4_096, fixed=True)
    """The value is the mean of a distribution over this many bins, trained by HL-Gauss. It needs scale_rewards."""
    value_weight: Scheduled = setting(0.5, float32=True, needs=[CRITIC], aliases=["vf_coef"])
    """The value loss's weight."""
    entropy_weight: Scheduled = setting(0.01, float32=True, aliases=["ent_coef"])
    """The entropy bonus's weight."""

    # Optimisation
    update_function: Factory | None = None
    """Your function of (learner, batch) that performs an iteration's update. None means ppo_mx.ppo_update."""
    epochs: Count = setting(4, aliases=["n_epochs", "update_epochs"])
    """The number of passes over each rollout."""
    minibatch_size: Count = setting(256, needs=[having("num_minibatches", None)], aliases=["batch_size"])
    """The maximum number of samples in a minibatch. The rollout is split evenly, so no sample is dropped."""
    num_minibatches: Count | None = None
    """Split each rollout into this many minibatches, in place of minibatch_size."""
    auxiliary_interval: Count | None = None
    """Run PPG's auxiliary phase after this many rollouts: train the value function on all of them again, while a KL
    penalty keeps the policy close to what it was."""
    auxiliary_epochs: Count = setting(1, needs=[having("auxiliary_interval", unless="update_function")])
    """The number of passes over the stored rollouts in an auxiliary phase."""
    clone_weight: NonNegative = setting(
        1.0, float32=True, needs=[having("auxiliary_interval", unless="update_function")]
    )
    """The weight of the KL penalty that limits the policy's change in an auxiliary phase."""
    optimizer: Optimizer = setting("adam", aliases=["optimizer_class"])
    """adam, rmsprop, sgd, soap, or a function or class that builds a Gluon optimiser."""
    learning_rate: Scheduled = setting(3e-4, float32=True, aliases=["lr", "anneal_lr"])
    """The optimiser's step size."""
    adam_beta1: Decay = setting(0.9, needs=[having("optimizer", "adam", "soap")])
    """The decay of the gradient's running mean, in adam and soap."""
    adam_beta2: Decay = setting(0.999, needs=[having("optimizer", "adam", "soap")])
    """The decay of the squared gradient's running mean, in adam and soap."""
    adam_epsilon: Positive = setting(1e-5, float32=True, needs=[having("optimizer", "adam", "soap", "rmsprop")])
    """Added to the denominator of adam and soap before bias correction, and inside rmsprop's square root."""
    rmsprop_decay: Decay = setting(0.99, needs=[having("optimizer", "rmsprop")])
    """The decay of the squared gradient's running mean, in rmsprop."""
    sgd_momentum: Decay = setting(0.0, needs=[having("optimizer", "sgd")])
    """The momentum of sgd."""
    weight_decay: NonNegative = setting(0.0, float32=True)
    """L2 penalty: this multiple of each weight is added to its gradient. With soap it is decoupled, as in AdamW."""
    max_grad_norm: Positive | None = 0.5
    """Clip the gradient to this global norm."""
    target_kl: Positive | None = None
    """Skip the rest of an update once a minibatch's approximate KL exceeds this."""
    eager: bool = setting(False, role="hardware")
    """Run blocks and the loss as plain Gluon on NDArrays, in one process, so that print and breakpoint() work."""

    # Network
    network: Literal["auto", "conv", "mlp"] = setting("auto", shapes_actions=True, aliases=["policy"])
    """Auto is conv for images and mlp for anything else."""
    network_factory: Factory | None = setting(None, fixed=True, aliases=["policy_kwargs", "features_extractor_class"])
    """A function or class that builds your own Gluon HybridBlock, as module:attribute."""
    hidden_sizes: Sizes | None = setting(None, limit=65_536, fixed=True, needs=[OUR_DENSE_LAYERS], aliases=["net_arch"])
    """The dense layers' widths. None means 512 for conv, 128 for small images and 64,64 for mlp."""
    value_hidden_sizes: Sizes | None = setting(None, limit=65_536, fixed=True, needs=[OUR_DENSE_LAYERS])
    """The dense layers' widths for the value network, which then has its own trunk."""
    conv_filters: Sizes = setting((32, 64, 64), limit=65_536, fixed=True, needs=[IMAGES, CONV, OUR_NETWORK])
    """Each convolution's number of filters."""
    conv_kernels: Sizes = setting((8, 4, 3), limit=65_536, fixed=True, needs=[IMAGES, CONV, OUR_NETWORK])
    """Each convolution's kernel width."""
    conv_strides: Sizes = setting((4, 2, 1), limit=65_536, shapes_actions=True, needs=[IMAGES, CONV, OUR_NETWORK])
    """Each convolution's stride."""
    residual_blocks: CountOrZero = setting(0, limit=256, fixed=True, needs=[IMAGES, CONV, OUR_NETWORK])
    """Residual blocks after the convolutions, each of two 3x3 convolutions as wide as the last."""
    center_pictures: bool = setting(False, shapes_actions=True, needs=[IMAGES, CONV, OUR_NETWORK])
    """The conv network subtracts each image's mean and multiplies by 8. It helps on a plain, bright background."""
    activation: Activation | None = setting(
        None, shapes_actions=True, needs=[OUR_DENSE_LAYERS], aliases=["activation_fn"]
    )
    """None means relu for conv and tanh for mlp."""
    layer_norm: bool = setting(False, shapes_actions=True, needs=[OUR_DENSE_LAYERS])
    """Put LayerNorm between each dense layer and its activation."""
    shared_trunk: bool | None = setting(None, fixed=True, needs=[OUR_NETWORK], aliases=["share_features_extractor"])
    """Whether policy and value share their layers. None means true for conv and false for mlp."""
    central_critic: bool = setting(False, fixed=True)
    """With several agents, the critic reads env.state(), or else all their observations (MAPPO)."""
    memory: Literal["none", "lstm", "gru"] = setting("none", shapes_actions=True)
    """A recurrent layer after each trunk. Its state is reset to zeros at each episode's start."""
    memory_size: Count = setting(128, limit=16_384, fixed=True, needs=[MEMORY], aliases=["lstm_hidden_size"])
    """The recurrent layer's width."""
    sequence_length: Count = setting(16, needs=[MEMORY])
    """With memory, the number of steps of backpropagation through time. It is cut to fit the horizon and a
    minibatch."""

    # Hardware
    device: Literal["cpu", "gpu"] = setting("cpu", role="hardware")
    """Where the network runs. The GPU is untested."""
    precision: Literal["auto", "float32", "bfloat16"] = setting("auto", role="hardware")
    """The trunk's floating-point type in training. Auto is bfloat16 for a large network on a CPU that supports it. With
    auto, a resumed run keeps its precision if it can."""
    threads: Count | None = setting(None, role="hardware", limit=256)
    """Threads per worker. None means as many as a minibatch can keep busy, up to OMP_NUM_THREADS or the core count."""
    workers: Count | None = setting(1, role="hardware", limit=256)
    """Data-parallel MPI processes to start on this machine. None means 2 where that is possible, else 1."""
    env_workers: CountOrZero = setting(0, role="hardware", limit=256)
    """Processes that step each worker's Python envs. With 0 they run in the worker itself."""

    # Reports
    log_interval: Count = setting(10_000, role="logging")
    """Steps between rows of metrics.csv."""
    info_keys: Names = setting((), role="logging")
    """Keys to log from an episode's last info. Each gets a column in episodes.csv, and its mean one in metrics.csv."""
    eval_interval: CountOrZero = setting(100_000, role="logging", aliases=["eval_freq"])
    """Steps between evaluations. 0 turns them off, including the final one."""
    eval_episodes: Count = setting(10, role="logging", limit=10_000_000, aliases=["n_eval_episodes"])
    """Episodes in an evaluation. A vector env of your own may play more, so that its envs count equally."""
    eval_deterministic: bool = setting(True, role="protocol")
    """Evaluate with the most likely action, not a sampled one."""
    eval_epsilon: Fraction = setting(0.0, role="protocol", needs=[DISCRETE_ACTIONS])
    """The probability of a uniformly random action in an evaluation. Discrete actions only."""
    eval_max_steps: Count | None = setting(None, role="protocol")
    """Truncate an evaluation episode at this many steps. None means 10,000, or the env's time limit if longer."""
    checkpoint_interval: Count = setting(100_000, role="logging", aliases=["save_freq"])
    """Steps between checkpoints."""
    keep_checkpoints: Count = setting(3, role="logging")
    """How many of the latest checkpoints to keep, besides the best one."""
    tensorboard: bool = setting(False, role="logging", aliases=["tensorboard_log"])
    """Write TensorBoard event files beside the CSVs."""
    track: Literal["none", "wandb"] = setting("none", role="logging")
    """Also log the settings, the metrics and the final score to Weights & Biases."""
    watch: bool = setting(False, role="logging")
    """Render the first env in a window. Training slows to the env's frame rate."""

    def __new__(cls: type[ConfigT], **settings: Any) -> ConfigT:
        # This runs ahead of __init__, so that dataclasses.replace gets the suggestion too.
        unknown = [name for name in settings if name not in field_types(cls)]
        if unknown:
            suggestion = suggest_setting(unknown[0], cls, field_types(cls))
            raise InputError(f"There is no setting named {unknown[0]}.{suggestion}")
        if cls.__setattr__ is not _refuse_assignment:  # `dataclass` writes its own, for each subclass too.
            cls.__setattr__ = _refuse_assignment  # type: ignore[method-assign,assignment]
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name, setting_type in field_types(type(self)).items():
            value = read_setting(name, setting_type, getattr(self, name))
            object.__setattr__(self, name, value)

    def replace(self: ConfigT, **settings: Any) -> ConfigT:
        """Return a copy with these `settings` changed.

        Adding `init_from` holds epsilon at its schedule's end and divides the learning rate's schedule by 10,
        unless the same call sets them.
        """
        changed = dataclasses.replace(self, **settings)
        if changed.init_from and not self.init_from:
            return dataclasses.replace(self, **(_fine_tuning_settings(self) | settings))
        return changed

    def extend(self, config_class: "type[Config] | None" = None, /, **settings: Any) -> Any:
        """Return a copy with an idea added. It keeps all that this config has, its class included.

        Args:
            config_class: A subclass of `Config`. The copy gains its new settings.
            settings: As for `replace`, but a function or class that this config has already cannot be replaced.
        """
        own = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        for name in settings:
            if is_code(own.get(name)):
                raise InputError(
                    f"This config's {name} is {references.display_name(own[name])} already, and the idea would replace "
                    f"it. Write one {name} that does both, or first remove it with `replace`."
                )
        if config_class is None:
            return self.replace(**settings)
        if not (isinstance(config_class, type) and issubclass(config_class, Config)):
            raise InputError(f"extend takes a subclass of ppo_mx.Config, not {config_class!r:.80}.")
        added = {name: value for name, value in settings.items() if name not in own}  # They may lack a default.
        return extended_class(type(self), config_class)(**own, **added).replace(**settings)

    def _changed(self: ConfigT, **settings: Any) -> ConfigT:
        """Return a copy that is changed as by flags: `env_kwargs` for the same env add to those that it has."""
        changed = self.replace(**settings)
        is_same_env = changed.env == self.env and changed.env_factory == self.env_factory
        if is_same_env and changed.env_kwargs:
            return changed.replace(env_kwargs=self.env_kwargs | changed.env_kwargs)
        return changed

    def _validated(self: ConfigT) -> ConfigT:
        """Check the settings as a whole, once every flag has been applied, and return the config that a run saves."""
        check_limits(self)
        _check_collection(self)
        _check_exploration(self)
        _check_values(self)
        _check_network_and_hardware(self)
        return self

    @property
    def _suite(self) -> "Suite":
        return Suite(self)

    @property
    def _env_count(self) -> int:
        """The number of envs that training steps. With `paths`, no env is left without an episode to play."""
        if self.paths is None:
            return self.num_envs
        return min(self.num_envs, self.paths)

    def _scheduled_settings(self) -> list[str]:
        return scheduled_settings(type(self))


class _AssignmentError(InputError, dataclasses.FrozenInstanceError):
    pass


def _refuse_assignment(config: Config, name: str, value: Any) -> None:
    setting_name = setting_called(name, type(config)) or name
    raise _AssignmentError(f"A config cannot be changed in place. Write: config = config.replace({setting_name}=...)")


def _fine_tuning_settings(config: Config) -> dict[str, Any]:
    """Return what replaces the schedules that are meant for a new network, and would wreck a trained one's play."""
    settings: dict[str, Any] = {}
    if isinstance(config.epsilon, Schedule):
        settings["epsilon"] = config.epsilon.end
    if isinstance(config.learning_rate, Schedule):
        settings["learning_rate"] = scaled(config.learning_rate, 1 / FINE_TUNING_SLOWDOWN)
    return settings


class Suite:
    """All that ppo_mx knows about a family of envs with settings of its own. This default stands for any other env.

    The `atari` package supplies a subclass, through its config's `_suite`.
    """

    name = ""
    package = ""
    """The package that defines the suite's envs."""
    source_folder: Path | None = None
    """The suite's code, which counts as part of the library."""

    def __init__(self, config: Config) -> None:
        self.config = config

    def env_name(self, built: str) -> str:
        """Return the env's name for messages and tables. `built` is the id or the class of the env that was made."""
        return built

    def env_details(self) -> str:
        """Return what follows the env's name in a run's first line."""
        return ""

    def protocol_name(self) -> str | None:
        """Return the published protocol by all of whose rules the config plays and scores, if there is one."""
        return None

    def env_sets(self) -> dict[str, tuple[str, ...]]:
        """Return the named sets of envs that `--grid env` takes."""
        return {}

    def has_pausable_envs(self) -> bool:
        """Return whether the factory's vector env can step some of its envs alone, so that evaluation may use it."""
        return False

    def preprocessing(self) -> dict[str, Any]:
        """Return what the env factory does to observations, for whoever runs an exported model without it."""
        return {}

    def benchmark_task(self) -> tuple[str, tuple[float, float] | None] | None:
        """Return the env's name in a published benchmark, and any scores that count there as 0 and as 1."""
        return None


def _check_collection(config: Config) -> None:
    if config.vector_env != "none" and config.env_factory is not None:
        raise InputError("vector_env is for an env id. An env_factory can return a vector env itself.")
    samples = config.num_envs * config.horizon
    if config.paths is None and config.num_minibatches is not None and config.num_minibatches > samples:
        raise InputError(f"num_minibatches is {config.num_minibatches}, but a rollout has only {samples} samples.")
    if any(key in ("step", "return", "length") for key in config.info_keys):
        raise InputError("info_keys cannot be step, return or length: episodes.csv already has those columns.")


def _check_exploration(config: Config) -> None:
    needs_gaussian = config.action_bounding == "tanh" or config.state_dependent_std or config.gsde_interval
    if needs_gaussian and config.distribution != "gaussian":
        raise InputError(
            "action_bounding tanh, state_dependent_std and gsde_interval are for the gaussian distribution."
        )
    if config.state_dependent_std and config.gsde_interval:
        raise InputError(
            "gsde_interval already makes the standard deviation depend on the state. Set --state-dependent-std false."
        )
    if config.epsilon_rule == "greedy" and highest(config.epsilon) == 0:
        raise InputError("epsilon_rule greedy never explores while epsilon is 0. Set --epsilon.")


def _check_values(config: Config) -> None:
    if config.value_bins is not None:
        if config.value_bins < FEWEST_VALUE_BINS:
            raise InputError(
                f"value_bins must be at least {FEWEST_VALUE_BINS}. "
                "With fewer, the bins are too wide to represent a value."
            )
        if not config.scale_rewards:
            raise InputError(
                "value_bins cover a fixed range of scaled returns. Set --scale-rewards true, or --value-bins none."
            )
        if config.value_loss == "huber" or config.baseline == "fitted":
            raise InputError(
                "value_bins have a loss of their own, so they cannot be used with value_loss huber or baseline fitted."
            )
    if config.value_target == "returns" and config.value_lambda not in (None, 1):
        raise InputError("value_target returns means a value_lambda of 1. Set only one of the two.")
    if config.baseline == "fitted" and (config.central_critic or config.auxiliary_interval):
        raise InputError(
            "central_critic and auxiliary_interval need a value network, so they cannot be used with baseline fitted."
        )


def _check_network_and_hardware(config: Config) -> None:
    if not len(config.conv_filters) == len(config.conv_kernels) == len(config.conv_strides):
        raise InputError("conv_filters, conv_kernels and conv_strides must have the same length.")
    if config.value_hidden_sizes is not None and config.shared_trunk:
        raise InputError("value_hidden_sizes needs a separate trunk for the value network. Set --shared-trunk false.")
    workers = config.workers or 1
    if config.eager and (workers > 1 or config.precision == "bfloat16"):
        raise InputError("eager runs in float32 in one process. Set --workers 1 and --precision float32.")
    if workers > config._env_count:
        raise InputError(f"{workers} workers cannot share {config._env_count} envs. Raise num_envs or paths.")
