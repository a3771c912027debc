"""Run configs that are shared between test files, so that their compiled training step is found in the cache."""

import dataclasses

from helpers.tiny_models import POLYFORMER, make_run_config

SHORT_RUN_STEPS = 5  # the schedule's length is a constant of the compiled step, so another value compiles again


def make_short_run_config(dataset_directory, **train_settings):
    """Return the config of a tiny PolyFormer's run on a dataset from `helpers.refer_files.make_dataset`."""
    return make_run_config(POLYFORMER, dataset_directory, steps=SHORT_RUN_STEPS, **train_settings)


def replace_section(config, section, **changes):
    """Return `config` with `changes` applied to one of its sections, such as "train"."""
    return dataclasses.replace(config, **{section: dataclasses.replace(getattr(config, section), **changes)})


def disable_evaluation(config):
    return replace_section(config, "data", eval="")
