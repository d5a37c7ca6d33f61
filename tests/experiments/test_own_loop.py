import numpy as np
import pytest

from experiments import own_loop


@pytest.mark.slow
def test_the_blocks_and_the_formulas_learn_cartpole_alone():
    returns = own_loop.train(iterations=12)
    assert np.mean(returns[:20]) < 35
    assert np.mean(returns[-20:]) > 60
