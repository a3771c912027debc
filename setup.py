"""Maps `configs/` and `data_prep/` into the package, so that installing adds one top-level name."""

from setuptools import find_packages, setup

DATA_PREP_PACKAGES = [f"refseg_jax.{name}" for name in find_packages(include=["data_prep", "data_prep.*"])]

setup(
    packages=[*find_packages(include=["refseg_jax*"]), "refseg_jax.configs", *DATA_PREP_PACKAGES],
    package_dir={"refseg_jax": "refseg_jax", "refseg_jax.configs": "configs", "refseg_jax.data_prep": "data_prep"},
    package_data={
        "refseg_jax": ["py.typed", "**/*.jinja", "models/cascade/cascade_base/*"],
        "refseg_jax.data_prep": ["*.jinja"],
    },
)
