import flax.linen as nn
import jax
import numpy as np
import pytest

from refseg_jax.layers.dropout import apply_dropout


class EmptyModule(nn.Module):
    pass


def run_dropout(rngs, **options):
    def call_dropout(module):
        return apply_dropout(module, np.ones((2000, 8), np.float32), 0.2, **options)

    return np.asarray(nn.apply(call_dropout, EmptyModule())({}, rngs=rngs))


def test_dropout_is_off_without_a_key():
    assert (run_dropout({}) == 1).all()


@pytest.mark.parametrize("per_example", [False, True])
def test_dropout_zeroes_the_given_fraction_and_rescales(per_example):
    output = run_dropout({"dropout": jax.random.key(0)}, per_example=per_example)
    assert np.unique(output).tolist() == [0, 1.25]
    assert (output == 0).mean() == pytest.approx(0.2, abs=0.03)
    assert (output == output[:, :1]).all() == per_example
