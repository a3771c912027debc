import jax
import numpy as np
import scipy.stats

from refseg_jax.ops.data_parallel import make_row_keys
from refseg_jax.ops.dropout_keys import make_dropout_key


def test_samples_are_uniform_and_independent_across_steps_layers_rows_and_elements():
    def sample_layer(step, layer):
        key = jax.random.fold_in(make_dropout_key(jax.random.fold_in(jax.random.key(0), step)), layer)
        return jax.vmap(lambda row_key: jax.random.uniform(row_key, (4096,)))(make_row_keys(key, 8))

    steps, layers = np.divmod(np.arange(16), 4)
    samples = np.asarray(jax.jit(jax.vmap(sample_layer))(steps, layers)).reshape(128, 4096)

    assert scipy.stats.kstest(samples.ravel(), "uniform").pvalue > 0.01
    standard_error = 4096**-0.5
    correlations = np.corrcoef(samples)[np.triu_indices(128, 1)]
    assert np.abs(correlations).max() < 5 * standard_error
    for lag in (1, 2, 64, 1024):
        correlation = np.corrcoef(samples[:, lag:].ravel(), samples[:, :-lag].ravel())[0, 1]
        assert abs(correlation) < 4 * samples[:, lag:].size ** -0.5
