import ppo_mx
from ppo_mx.distributions import Beta


class Mine(Beta):
    pass


def value_loss(F, data, config):
    return {"loss": F.square(data.values - data.value_targets)}


def update(learner, batch):
    ppo_mx.ppo_update(learner, batch)
    learner.state["buffer"] = ppo_mx.Batch.join([learner.state.get("buffer", batch), batch])
    learner.fit(value_loss, learner.state["buffer"], 1, weights="network.value_head")
    learner.set_env_attr("g", 10 - learner.step / 100)


config = ppo_mx.Config(env="Pendulum-v1", distribution=Mine, update_function=update, optimizer="soap")
