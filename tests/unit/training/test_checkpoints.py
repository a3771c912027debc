import importlib.util

import jax
import numpy as np
import pytest
from helpers import fake_gcs

from refseg_jax import UserError
from refseg_jax.io import files
from refseg_jax.training.checkpoints import CheckpointManager
from refseg_jax.training.train_state import TrainState


@pytest.mark.parametrize("relative_offset", [0.25, 0.5, 0.75])
def test_flipped_bit_in_the_weights_is_reported_as_corruption(tmp_path, relative_offset):
    weights = np.random.default_rng(0).standard_normal(50_000, np.float32)
    state = jax.device_put(TrainState({"weights": weights}, {"statistic": np.ones(2, np.float32)}, (np.int32(7),)))
    checkpoints = CheckpointManager(tmp_path, max_to_keep=1)
    wait_for_save = checkpoints.save_async(1, state, {})
    wait_for_save()
    assert np.array_equal(checkpoints.restore_state(1, state).trained["weights"], weights)

    path = max(tmp_path.rglob("d/*"), key=lambda path: path.stat().st_size)
    content = bytearray(path.read_bytes())
    content[int(relative_offset * len(content))] ^= 1
    path.write_bytes(content)
    with pytest.raises(UserError, match="corrupt"):
        checkpoints.restore_state(1, state)
    checkpoints.close()


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("gcsfs"), reason="needs gcsfs: pip install '.[gcs]'")
def test_user_directory_among_the_checkpoints_in_a_bucket_is_not_deleted():
    bucket = fake_gcs.start()
    directory = files.parse_path(bucket.create_directory())
    bucket.write(directory / "notes" / "a.txt", b"user notes")
    bucket.write(directory / "1" / "state" / "incomplete", b"")
    checkpoints = CheckpointManager(directory, max_to_keep=1)
    state = jax.device_put(TrainState({"x": np.ones(3, np.int32)}, {"y": np.ones(1, np.int32)}, (np.int32(7),)))
    checkpoints.save_async(1, state, {})()
    assert checkpoints.restore_state(1, state).trained["x"].tolist() == [1, 1, 1]
    checkpoints.close()
    assert bucket.read(directory / "notes" / "a.txt") == b"user notes"
