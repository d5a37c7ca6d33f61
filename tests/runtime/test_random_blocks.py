"""The fast path's gradient is Gluon's, for blocks drawn at random from Gluon's layers."""

import numpy as np
import pytest
from gymnasium import spaces

import ppo_mx
from helpers import learner, new_agent, random_batch, tiny, update
from ppo_mx.networks import ActorCritic, nn
from ppo_mx.runtime import rewrites
from ppo_mx.runtime.engine import mx

ACTIVATIONS = [
    *(lambda name=name: nn.Activation(name) for name in ("relu", "tanh", "sigmoid", "softrelu", "softsign")),
    *(nn.PReLU, nn.ELU, nn.SELU, nn.GELU, nn.Swish, lambda: nn.LeakyReLU(0.1)),
]
IMAGE_LAYERS = [
    *(lambda: nn.Conv2D(4, 3, padding=1), lambda: nn.Conv2D(4, 2, 2), lambda: nn.Conv2D(4, 3, padding=2, dilation=2)),
    *(lambda: nn.Conv2D(4, 1, groups=2), lambda: nn.Conv2DTranspose(4, 2), nn.InstanceNorm, lambda: nn.GroupNorm(2)),
    *(lambda: nn.MaxPool2D(2, 1), lambda: nn.AvgPool2D(2, 1), lambda: nn.ReflectionPad2D(1)),
]
VECTOR_LAYERS = [lambda: nn.Dense(6), lambda: nn.Dense(6, use_bias=False), lambda: nn.Dense(6, "tanh"), nn.LayerNorm]


class Branch(mx.gluon.HybridBlock):
    def __init__(self, layer, join):
        super().__init__()
        self.layer, self.join = layer, join

    def hybrid_forward(self, F, features):
        return getattr(F, self.join)(features, self.layer(features))


def random_block(seed, num_outputs):
    rng = np.random.default_rng(seed)

    def activation():
        layer = rng.choice(ACTIVATIONS)()
        return Branch(layer, rng.choice(["elemwise_add", "elemwise_mul"])) if rng.random() < 0.3 else layer

    def trunk():
        layers = nn.HybridSequential()
        for kinds, first in ((IMAGE_LAYERS, nn.Conv2D(4, 4, int(rng.choice([2, 4])))), (VECTOR_LAYERS, nn.Dense(6))):
            for layer in [first] + [rng.choice(kinds)() for _ in range(rng.integers(3))]:
                layers.add(layer, *[activation()] * (rng.random() < 0.8))
        return layers

    return ActorCritic(num_outputs, trunk, shared_trunk=rng.random() < 0.7, input_scale=1 / 255)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(25))
def test_the_gradient_of_every_weight(seed):
    config = tiny(epochs=1, num_minibatches=1, network_factory=lambda num_outputs: random_block(seed, num_outputs))
    gradients, space = [], spaces.Box(0, 255, (2, 16, 16), np.uint8)
    for eager in (True, False):
        agent = new_agent(config.replace(eager=eager), space)
        fitter = learner(agent)
        update(fitter, random_batch(agent, 9))
        gradients.append(fitter.optimizers[""].gradients.state())
    floor = 1e-5 * max(map(np.linalg.norm, gradients[0].values()))
    for name, expected in gradients[0].items():
        assert np.linalg.norm(gradients[1][name] - expected) <= 2e-3 * np.linalg.norm(expected) + floor, name


def test_a_run_does_not_train_on_a_wrong_gradient(train, monkeypatch, tmp_path):
    monkeypatch.setattr(rewrites, "spell_out_prelu", lambda graph: None)
    with pytest.raises(ppo_mx.InputError, match=r"gradient of .*alpha.* differs from Gluon's"):
        train(activation="prelu")
    assert not (tmp_path / "run").exists()
