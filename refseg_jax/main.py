"""Train or evaluate a model, or plan a run. Any setting can be overridden, as in --config.train.steps=500."""

# Modules that import JAX are imported inside the functions, so that --help and argument errors are fast.

import argparse
import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from . import __version__
from .errors import UserError, exit_on_user_error
from .io.files import parse_path
from .runtime.process import enable_compilation_cache, set_up_process, wrap_out_of_memory_errors

if TYPE_CHECKING:
    from .training.config import RunConfig

OVERRIDE_PREFIX = "--config."


def main(argv: Sequence[str] | None = None) -> None:
    """Run the mode that the command-line arguments `argv` select. The default is `sys.argv[1:]`."""
    args, overrides = _parse_arguments(argv)
    set_up_process()
    # The exit stack is outermost, so that it sees the `SystemExit` into which a `UserError` is converted.
    with contextlib.ExitStack() as exit_stack, exit_on_user_error():
        _check_arguments(args)
        if args.distributed:  # before the config is loaded, which may initialize JAX's backend
            from .runtime import multihost

            exit_stack.enter_context(multihost.exit_immediately_on_failure())
            multihost.initialize_distributed()

        from .runtime.devices import check_required_accelerator, hide_accelerators  # imports JAX

        if args.device_kind:
            hide_accelerators()
        else:
            check_required_accelerator()
        _run_mode(args, _load_run_config(args, overrides))


def make_parser() -> argparse.ArgumentParser:
    """Return the parser of all arguments except the `--config.KEY` overrides."""
    parser = argparse.ArgumentParser("python -m refseg_jax.main", description=__doc__, allow_abbrev=False)
    parser.add_argument("--config", help="a preset's name, or a Python file with get_config(); optional with --model")
    parser.add_argument(
        "--mode",
        choices=["train", "eval", "plan"],
        default="train",
        help="train a model (the default), evaluate one, or estimate a run's memory and FLOPs",
    )
    parser.add_argument(
        "--workdir", help="the run directory; default: runs/<config>, or runs/eval_<model> with --model"
    )
    parser.add_argument("--model", help="the model to evaluate; default: the model in --workdir")
    parser.add_argument("--devices", type=int, help="the number of devices to plan for; default: the visible devices")
    parser.add_argument(
        "--device-kind",
        choices=["h100"],
        help="with --mode=plan, compile the step for this kind of GPU; needs the `cuda` extra, but no GPU",
    )
    parser.add_argument("--distributed", action="store_true", help="join a multi-process run; see launch/")
    parser.add_argument("--version", action="version", version=f"refseg-jax {__version__}")
    return parser


def _parse_arguments(argv: Sequence[str] | None) -> tuple[argparse.Namespace, dict[str, str]]:
    """Return the arguments, and the values of `--config.KEY=VALUE` and `--config.KEY VALUE` by key."""
    parser = make_parser()
    args, unknown_arguments = parser.parse_known_args(argv)
    if not args.config and not args.model:
        parser.error("--config is required")
    overrides = {}
    while unknown_arguments:
        argument = unknown_arguments.pop(0)
        if not argument.startswith(OVERRIDE_PREFIX):
            parser.error(f"unrecognized argument {argument}")
        key, separator, value = argument.removeprefix(OVERRIDE_PREFIX).partition("=")
        if not separator:
            if not unknown_arguments or unknown_arguments[0].startswith("--"):
                parser.error(f"{argument} needs a value")
            value = unknown_arguments.pop(0)
        overrides[key] = value
    return args, overrides


def _check_arguments(args: argparse.Namespace) -> None:
    if args.model and args.mode != "eval":
        raise UserError("--model is for --mode=eval; to train from a model, set --config.train.init_from")
    if args.devices is not None and (args.mode != "plan" or args.devices < 1):
        raise UserError("--devices must be positive, and is for --mode=plan; a run uses all visible devices")
    if args.device_kind and args.mode != "plan":
        raise UserError("--device-kind is for --mode=plan; a run uses the visible devices")


def _get_workdir(args: argparse.Namespace) -> Path:
    run_name = f"eval_{Path(args.model).stem}" if args.model else Path(args.config).stem
    return parse_path(args.workdir or Path("runs") / run_name)


def _load_run_config(args: argparse.Namespace, overrides: dict[str, str]) -> RunConfig:
    from .training.config import load_config

    if args.mode != "eval":
        return load_config(args.config, overrides)

    from .training.evaluation_config import load_evaluation_config

    workdir = _get_workdir(args)
    return load_evaluation_config(args.config, overrides, args.model or str(workdir.resolve()), workdir)


def _run_mode(args: argparse.Namespace, config: RunConfig) -> None:
    from .runtime.multihost import silence_gloo

    enable_compilation_cache()
    if args.distributed:
        silence_gloo()
    workdir = _get_workdir(args)
    if args.mode == "plan":
        _run_planning(config, args.devices, args.device_kind)
    elif args.mode == "eval":
        _run_evaluation(config, args.model or str(workdir.resolve()), workdir)
    else:
        from .training.api import run_training

        run_training(config, workdir)


def _run_planning(config: RunConfig, device_count: int | None, device_kind: str | None) -> None:
    import jax

    from .training.planning import print_plan

    print_plan(config, device_count or jax.device_count(), device_kind)


def _run_evaluation(config: RunConfig, model_path: str, workdir: Path) -> None:
    from .training.validation import evaluate_model

    with wrap_out_of_memory_errors("lower eval.batch_size"):
        evaluate_model(config, model_path, workdir)


if __name__ == "__main__":
    main()
