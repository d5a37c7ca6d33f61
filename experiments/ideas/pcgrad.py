"""Gradient surgery, PCGrad (Yu et al. 2020, arXiv:2001.06782), between the policy's and the value's gradients.

Where the two conflict, each loses its component along the other. They can conflict only in a trunk that they share.
The paper's tasks are separate control problems. Ours are the value's term, and all the rest of the run's loss.
"""

import numpy as np

import ppo_mx
from experiments.hyperparams.discrete import config as discrete
from ppo_mx.networks import autograd

Gradients = dict[str, np.ndarray]


def dot(first: Gradients, second: Gradients) -> float:
    return sum(float(np.vdot(first[name], second[name])) for name in first)


def projected(gradients: Gradients, other: Gradients) -> Gradients:
    """Return the gradients without their component along `other`, if that points against it."""
    overlap = dot(gradients, other)
    if overlap >= 0:
        return gradients
    share = overlap / dot(other, other)
    return {name: gradients[name] - share * other[name] for name in gradients}


def update(learner: ppo_mx.Learner, batch: ppo_mx.Batch) -> None:
    for minibatch in learner.minibatches(batch):
        with autograd.record():
            data = learner.forward(minibatch)
            terms = learner.loss(data)
            if "value_loss" not in terms:
                raise ppo_mx.InputError('PCGrad needs a loss_function that has a term "value_loss".')
            value_loss = (data.value_weight * terms["value_loss"]).mean()
            policy_loss = terms["loss"].mean() - value_loss
        policy_loss.backward(retain_graph=True)
        policy = learner.gradients()
        value_loss.backward()
        value = learner.gradients()

        learner.log({"conflict_fraction": float(dot(policy, value) < 0)})
        policy, value = projected(policy, value), projected(value, policy)
        learner.apply_gradients({name: policy[name] + value[name] for name in policy})


def pcgrad(config: ppo_mx.Config) -> ppo_mx.Config:
    return config.extend(update_function=update, baseline="critic", fresh_advantages=False)


config = pcgrad(discrete).replace(total_steps=20_000, epochs=4, shared_trunk=True, epsilon=0, label="PCGrad")
