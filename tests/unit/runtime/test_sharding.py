import jax
import pytest
from jax.sharding import PartitionSpec

from refseg_jax import UserError
from refseg_jax.runtime.sharding import get_state_shardings, make_abstract_mesh


def test_matrix_is_sharded_along_its_longest_divisible_axis():
    shapes = [jax.ShapeDtypeStruct(shape, float) for shape in [(8, 12), (30, 8), (3, 5), (16,)]]
    specs = [sharding.spec for sharding in get_state_shardings(shapes, make_abstract_mesh(8, fsdp=4))]
    assert specs == [PartitionSpec(None, "fsdp")] * 2 + [PartitionSpec()] * 2


def test_fsdp_size_must_divide_the_device_count():
    with pytest.raises(UserError, match="use 1, 2, 3, 6"):
        make_abstract_mesh(6, fsdp=4)
