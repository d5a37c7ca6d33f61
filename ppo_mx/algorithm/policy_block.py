"""The network and the action distribution as one block, from named arrays to named arrays."""

from collections.abc import Mapping
from typing import Any

from ppo_mx.algorithm.action_distribution import ActionDistribution, log_softmax
from ppo_mx.algorithm.value_bins import VALUE_LOG_PROBS, bin_values
from ppo_mx.arrays import GLOBAL_STATE, OBSERVATIONS, STATES, Tensor, grouped
from ppo_mx.distributions import Gsde
from ppo_mx.errors import InputError
from ppo_mx.runtime.engine import mx

NOISE_BASIS = "noise_basis"
"""(B, actions, features). With gSDE the noise is its product with standard normal weights."""


class BinnedValue(mx.gluon.HybridBlock):
    """From (B, bins) logits to the values and the bins' log-probabilities."""

    def __init__(self, bins: int) -> None:
        super().__init__()
        self.values = self.params.get_constant("values", bin_values(bins)[None])

    def hybrid_forward(self, F: Any, logits: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = log_softmax(F, logits.reshape((0, -1)))
        return F.sum(F.broadcast_mul(F.exp(log_probs), values), axis=1), log_probs


class PolicyBlock(mx.gluon.Block):
    """It gives the distribution's `outputs`, the `values`, and the network's extra outputs."""

    def __init__(
        self, network: Any, actions: ActionDistribution, input_gains: Mapping[str, float], critic: Any, bins: int | None
    ) -> None:
        super().__init__()
        self._actions, self._input_gains = actions, input_gains
        self.distribution = actions.continuous
        self.network, self.central_critic = network, critic
        self.binned_value = BinnedValue(bins) if bins else None

    def forward(self, F: Any, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        scaled = {name: inputs[name] * gain for name, gain in self._input_gains.items()}
        results = self.network(grouped({**inputs, **scaled}, OBSERVATIONS))
        results = list(results) if isinstance(results, tuple | list) else [results]
        extras = dict(results.pop()) if len(results) == 3 and isinstance(results[2], Mapping) else {}
        tensors = [*results, *extras.values()]
        if len(results) != 2 or not all(isinstance(tensor, mx.nd.NDArray | mx.sym.Symbol) for tensor in tensors):
            raise InputError(
                "The network must return outputs and values, and may then return a dict of further arrays."
            )
        for name in (name for name in extras if not str(name).isidentifier() or name in ("outputs", "values", STATES)):
            raise InputError(f"The network's extra output cannot be named {name!r}.")
        outputs, values = results
        if self.central_critic is not None:
            values = self.central_critic(inputs[GLOBAL_STATE])
        if self.binned_value is not None:
            values, extras[VALUE_LOG_PROBS] = self.binned_value(values)
        if self.distribution is not None:
            logits, others = self._actions.split_network_outputs(F, outputs)
            if isinstance(self.distribution, Gsde):
                if "features" not in extras:
                    raise InputError('gsde_interval needs the network to return a third result, {"features": ...}.')
                *parameters, extras[NOISE_BASIS] = self.distribution(*others, extras["features"])
            else:
                parameters = self.distribution(*others)
            if not isinstance(parameters, tuple | list) or len(parameters) != len(self._actions.parameter_spans):
                raise InputError("The distribution's hybrid_forward must return a list: one array for each parameter.")
            outputs = F.concat(*logits, *parameters, dim=1)
        return {"outputs": outputs, "values": values.reshape((-1,)), **extras}
