"""The benchmark cases by name. Each is a function that takes a `Workload` and further arguments, and returns rows."""

from typing import NamedTuple

BASELINE_SUFFIX = "-baseline"


class Case(NamedTuple):
    """A function as "module:name", which only the case's process imports, and its arguments after the workload."""

    entry_point: str
    arguments: tuple = ()


CASES = {
    "device": Case("suite.inference_cases:measure_peak_rates"),
    # PolyFormer-B
    "one": Case("suite.inference_cases:time_prediction", ("polyformer_b",)),
    "evaluation": Case("suite.inference_cases:time_evaluation"),
    "real-lengths": Case("suite.inference_cases:time_realistic_evaluation"),
    "training": Case("suite.training_cases:time_training", ("polyformer_b",)),
    "training-4": Case("suite.training_cases:time_training", ("polyformer_b", 4)),
    "training-remat": Case("suite.training_cases:time_training", ("polyformer_b", 1, True)),
    "pipeline": Case("suite.host_cases:time_input_pipeline", (1,)),
    "pipeline-4": Case("suite.host_cases:time_input_pipeline", (4,)),
    "scoring": Case("suite.host_cases:time_scoring", ("native",)),
    "scoring-512": Case("suite.host_cases:time_scoring", ("polyformer",)),
    # The other models
    "pcan-r50-one": Case("suite.inference_cases:time_prediction", ("pcan_r50",)),
    "pcan-r50-one-baseline": Case("baselines.cases:time_pcan_prediction", ("pcan_r50",)),
    "pcan-r50-training": Case("suite.training_cases:time_training", ("pcan_r50",)),
    "pcan-r50-training-baseline": Case("baselines.cases:time_pcan_training", ("pcan_r50",)),
    "pcan-swin-one": Case("suite.inference_cases:time_prediction", ("pcan_swin_b",)),
    "pcan-swin-one-baseline": Case("baselines.cases:time_pcan_prediction", ("pcan_swin_b",)),
    "pcan-swin-training": Case("suite.training_cases:time_training", ("pcan_swin_b",)),
    "pcan-swin-training-baseline": Case("baselines.cases:time_pcan_training", ("pcan_swin_b",)),
    "cascade-one": Case("suite.inference_cases:time_cascade"),
    "cascade-one-baseline": Case("baselines.cases:time_cascade"),
    "glip": Case("suite.inference_cases:time_glip"),
    # Checks, which pass or fail
    "polyformer-goldens": Case("suite.parity_cases:run_tests", ("tests/parity/test_polyformer.py",)),
    "glip-goldens": Case("suite.parity_cases:run_tests", ("tests/parity/test_glip.py",)),
    "ops-tests": Case("suite.parity_cases:run_tests", ("tests/unit/ops",)),
    "polyformer-parity": Case("suite.parity_cases:compare_with_cpu", ("polyformer_b",)),
    "pcan-parity": Case("suite.parity_cases:compare_with_cpu", ("pcan_r50",)),
    "cascade-parity": Case("suite.parity_cases:compare_with_cpu", ("cascade_base",)),
    "polyformer-resume": Case("suite.training_cases:check_resumed_training", ("quickstart",)),
    "pcan-resume": Case("suite.training_cases:check_resumed_training", ("quickstart_pcan",)),
    "cascade-resume": Case("suite.training_cases:check_resumed_training", ("cascade_base",)),
}


def get_baseline_name(case: str) -> str:
    """Return the name that the baseline of `case`, such as "pcan-r50-one:bfloat16", has if it exists."""
    name, separator, dtype = case.partition(":")
    return name + BASELINE_SUFFIX + separator + dtype


def add_baselines(cases: list[str]) -> list[str]:
    """Return `cases`, each followed by its baseline if it has one that `cases` lacks."""
    result = []
    for case in cases:
        baseline = get_baseline_name(case)
        result += [case, baseline] if baseline.partition(":")[0] in CASES and baseline not in cases else [case]
    return result
