"""The training loop: it runs the steps, and logs, saves and validates at the configured intervals.

Steps are numbered from 1, so the state "at step n" is the result of n updates. Every process of a multi-host run
executes this code, and only the primary process (index 0) writes logs and models.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import grain
import jax
import numpy as np
import optax

from ..data.loader import Batch, BatchLoader
from ..errors import UserError
from ..models.bundle import ModelBundle, read_model
from ..models.registry import build_module, build_processor
from ..ops.precision import choose_dtype
from ..runtime.multihost import log_on_primary, run_on_primary
from ..runtime.preemption import PreemptionHandler
from ..runtime.process import release_free_memory
from ..runtime.sharding import (
    gather_to_host,
    get_batch_sharding,
    get_local_image_indices,
    get_state_shardings,
    make_mesh,
    shard_tree,
)
from .config import MISSING_INIT_FROM_MESSAGE, RunConfig
from .initialization import initialize_model
from .metric_accumulator import MetricAccumulator
from .optimizer import make_optimizer, make_schedule, merge_parameters, split_frozen
from .profiling import StepProfiler
from .progress import Rates, TrainingProgress, describe_devices
from .run_card import make_run_card
from .run_directory import RunDirectory
from .run_identity import fingerprint_inputs
from .train_state import TrainState, make_abstract_state
from .train_step import TrainStep
from .training_data import TrainingData, warn_truncated_expressions
from .validation import validate_model


def train(config: RunConfig, workdir: Path, should_pause: Callable[[Rates], bool] | None = None) -> bool:
    """Train and validate a model, resuming from the latest checkpoint in `workdir` if there is one.

    Args:
        config: The run's settings.
        workdir: The run directory, which receives checkpoints, logs, models and evaluation results.
        should_pause: Receives the rates of the first steps, and returns whether to stop there, to change the schedule.

    Returns:
        True if the run has ended, or False if SIGTERM or `should_pause` stopped it after it saved a checkpoint.
    """
    if (config.train.requires_init or config.model.frozen_modules) and not config.train.init_from:
        raise UserError(MISSING_INIT_FROM_MESSAGE)
    config.train.check_batch_size(jax.device_count())  # before the datasets are opened, which is slow
    data = TrainingData(config, workdir)
    for dataset in data.train_datasets:
        build_processor(config.model).check_dataset(dataset)
    if config.train.profile and config.train.profile[0] > data.total_steps:
        raise UserError(
            f"train.profile starts at step {config.train.profile[0]}, after the last step {data.total_steps}"
        )

    is_resumed = RunDirectory.has_exported_model(workdir)
    input_fingerprints = run_on_primary(lambda: fingerprint_inputs(config, data.train_datasets, is_resumed=is_resumed))
    run_identity = data.compute_index_hashes() | {"fingerprints": input_fingerprints}
    with RunDirectory(workdir, config, run_identity) as run_directory:
        resume_step = run_directory.resume_step
        if resume_step > data.total_steps:
            raise UserError(f"train.steps is {data.total_steps}, but {workdir} is already at step {resume_step}")
        is_finished = Trainer(config, data, run_directory).run(should_pause)
        run_directory.wait_for_writes()
    return is_finished


class Trainer:
    """Holds a run's state on the devices, and trains it from the latest checkpoint to the last step."""

    def __init__(self, config: RunConfig, data: TrainingData, run_directory: RunDirectory) -> None:
        """Build the training step and the data loader, and restore or initialize the state."""
        self.config = config
        self.data = data
        self.run_directory = run_directory
        self.mesh = make_mesh(config.mesh.fsdp)

        model = self._load_or_initialize_model()
        training_image_hashes = np.union1d(model.trained_on, data.image_hashes)
        is_resumed = RunDirectory.has_exported_model(run_directory.path)
        card = make_run_card(config, model.card, data.train_datasets, is_resumed=is_resumed)
        self._model_without_weights = model._replace(params=None, trained_on=training_image_hashes, card=card)
        warn_truncated_expressions(model, [*data.train_datasets, *data.eval_datasets])

        module = build_module(model.config, remat=config.train.remat)
        optimizer = make_optimizer(config.optimizer, data.total_steps, model.config.backbones)
        abstract_state = make_abstract_state(config, model.config, module, optimizer, self.mesh)
        dtype = choose_dtype(config.train.dtype)
        self._train_step = TrainStep(
            module, optimizer, dtype, self.mesh, abstract_state, jax.default_backend(), loss=config.train.loss
        )
        self._schedule = make_schedule(config.optimizer, data.total_steps)
        self._random_key = jax.random.key(config.seed)
        self._loader = self._make_loader(model)
        self._metrics = MetricAccumulator(self._get_example_ids, run_directory.log_metrics)
        self._validation_seconds = 0.0  # the duration of the latest validation
        self._has_stopped_early = False

        will_revalidate = not run_directory.resume_step or self._should_validate(run_directory.resume_step)
        run_directory.open_for_writing(will_revalidate=will_revalidate)
        if run_directory.resume_step:
            log_on_primary(f"Resuming {run_directory.path} from step {run_directory.resume_step}")
            self.state = run_directory.checkpoints.restore_state(run_directory.resume_step, abstract_state)
        else:
            self.state = self._make_initial_state(model, optimizer, abstract_state)

    def run(self, should_pause: Callable[[Rates], bool] | None = None) -> bool:
        """Run the remaining steps. `should_pause` and the result are those of `train`."""
        resume_step, total_steps = self.run_directory.resume_step, self.data.total_steps
        self._export_and_validate_initial_state()
        if resume_step == total_steps or self._has_stopped_early:
            return True
        log_on_primary(
            f"Training to step {total_steps:,} in {self.run_directory.path}, on {describe_devices()}. "
            "The first step compiles, which can take minutes"
        )
        self._metrics.reset()
        with (
            TrainingProgress(resume_step, total_steps) as progress,
            PreemptionHandler(self.mesh) as preemption,
            self._open_batch_iterator() as batches,
            StepProfiler(self.config.train.profile, self.run_directory.tensorboard_directory) as profiler,
        ):
            for step in range(resume_step + 1, total_steps + 1):
                self._run_step(step, batches, profiler)
                progress.add_step()
                self.run_directory.check_for_errors()
                if preemption.should_stop() and step < total_steps:
                    self._save_before_stopping(step, progress)
                    log_on_primary(f"Stopped by SIGTERM, and saved step {step}. Run the same command to resume")
                    return False
                if rates := progress.get_rates(step, self._validation_seconds):
                    if should_pause and run_on_primary(functools.partial(should_pause, rates)):
                        self._save_before_stopping(step, progress)
                        return False
                    progress.show_estimate(rates, self._count_validations_after(step))
                self._run_periodic_actions(step, progress)
                if self._has_stopped_early:
                    break
        return True

    def _load_or_initialize_model(self) -> ModelBundle:
        # A resumed run reads its config and tokenizer from its own model, so `train.init_from` may have been deleted.
        if RunDirectory.has_exported_model(self.run_directory.path):
            return read_model(self.run_directory.path, weights=False)
        return initialize_model(self.config, self.data.train_datasets, self.mesh)

    def _make_loader(self, model: ModelBundle) -> BatchLoader:
        micro_batch_count = self.config.train.count_micro_batches(self.mesh.size)
        images_per_micro_batch = self.config.train.images_per_step // micro_batch_count
        local_image_indices = get_local_image_indices(images_per_micro_batch, self.mesh)
        return self.data.make_loader(model, micro_batch_count, local_image_indices, self.run_directory.resume_step)

    def _make_initial_state(
        self, model: ModelBundle, optimizer: optax.GradientTransformation, abstract_state: TrainState
    ) -> TrainState:
        params = shard_tree(model.params, self.mesh)
        trained, frozen = split_frozen(params, self.config.frozen_modules, model.config.constant_parameters)
        initialize_optimizer = jax.jit(
            optimizer.init, out_shardings=get_state_shardings(abstract_state.optimizer, self.mesh)
        )
        return TrainState(trained, frozen, initialize_optimizer(trained))

    def _export_and_validate_initial_state(self) -> None:
        """Export and validate the state that the loop starts from, where that is required."""
        resume_step = self.run_directory.resume_step
        if resume_step:
            # The previous process may have exited after writing the checkpoint, but before these two actions.
            model = self._gather_model()
            self.run_directory.export_model(model)
            if self._should_validate(resume_step):
                self._validate_model(resume_step, model)
        elif self.config.train.eval_at_start and self.data.eval_datasets:
            self._validate_model(0, self._gather_model())

    def _open_batch_iterator(self) -> contextlib.AbstractContextManager[Iterator[Batch]]:
        """Return the remaining steps' batches. A thread transfers each to the devices while an earlier step runs."""
        transfer_batch = functools.partial(jax.make_array_from_process_local_data, get_batch_sharding(self.mesh))
        host_batches = self._loader.stream_batches(
            self.run_directory.resume_step, self.data.total_steps, self.config.data.workers
        )
        prefetched = grain.experimental.ThreadPrefetchIterDataset(
            host_batches.map(transfer_batch), prefetch_buffer_size=2
        )
        return contextlib.closing(iter(prefetched))

    def _get_example_ids(self, step: int) -> list[str]:
        return self._loader.get_example_ids(step - 1)  # the loader numbers its batches from 0

    def _run_step(self, step: int, batches: Iterator[Batch], profiler: StepProfiler) -> None:
        profiler.before_step(step)
        with self._metrics.measure_input_wait():
            batch = next(batches)
        self.state, step_metrics = self._train_step(self.state, batch, self._random_key, step)
        self._metrics.add_step(step, step_metrics, self._train_step.last_flop_count)
        profiler.after_step(step, step_metrics)

    def _run_periodic_actions(self, step: int, progress: TrainingProgress) -> None:
        """Log, save and validate if they are due. A validated step is always saved, and a saved step is logged."""
        should_validate = self._should_validate(step)
        should_save = should_validate or self._is_due(step, self.config.train.checkpoint_every)
        if not should_save and not self._is_due(step, self.config.train.log_every):
            return
        self._log_metrics(step, progress)
        if should_save:
            model = self._save_checkpoint(step)
            if should_validate:
                self._validate_model(step, model)
        self._metrics.reset()  # after saving and validating, so that their time is not counted as step time

    def _save_before_stopping(self, step: int, progress: TrainingProgress) -> None:
        self._log_metrics(step, progress)
        self._save_checkpoint(step)
        self.run_directory.wait_for_writes()

    def _is_due(self, step: int, interval: int) -> bool:
        """Return whether `step` is the last step or a multiple of `interval`. An `interval` of 0 has no multiples."""
        return step == self.data.total_steps or (interval > 0 and step % interval == 0)

    def _should_validate(self, step: int) -> bool:
        return bool(self.data.eval_datasets) and self._is_due(step, self.config.train.eval_every)

    def _count_validations_after(self, step: int) -> int:
        interval = self.config.train.eval_every
        return 1 + ((self.data.total_steps - 1) // interval - step // interval if interval else 0)

    def _log_metrics(self, step: int, progress: TrainingProgress) -> None:
        metrics = self._metrics.compute_summary()
        metrics["learning_rate"] = float(self._schedule(step - 1))
        metrics["epoch"] = step / self.data.steps_per_epoch
        self.run_directory.log_metrics(step, metrics)
        progress.show_metrics(step, metrics)

    def _gather_model(self) -> ModelBundle:
        """Return the model with the current weights, copied to host memory."""
        params = gather_to_host(merge_parameters(self.state.trained, self.state.frozen))
        return self._model_without_weights._replace(params=params)

    def _save_checkpoint(self, step: int) -> ModelBundle:
        """Start writing the checkpoint and the model of `step`, and return that model."""
        release_free_memory()  # the step's scratch space is idle while saving and validation allocate their own
        model = self._gather_model()
        self.run_directory.save_checkpoint(step, self.state, model)
        return model

    def _validate_model(self, step: int, model: ModelBundle) -> None:
        start_time, is_last_step = time.perf_counter(), step == self.data.total_steps
        datasets, run_directory = self.data.eval_datasets, self.run_directory
        self._has_stopped_early = validate_model(model, step, datasets, run_directory, is_last_step=is_last_step)
        self._validation_seconds = time.perf_counter() - start_time
