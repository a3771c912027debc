"""Feed randomly mutated files to one reader: python tests/helpers/fuzzing.py READER CPU_MINUTES [FIRST_SEED]

A reader may accept or reject a file. It must not raise another exception, warn, hang, use 4 GB of memory, or write
outside its output directory.
"""

import argparse
import contextlib
import faulthandler
import io
import os
import random
import resource
import shutil
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])  # makes `helpers` importable
    os.environ["HF_HUB_OFFLINE"] = "1"

from helpers.fuzz_samples import (
    write_checkpoints_sample,
    write_coco_sample,
    write_davis_sample,
    write_directories_sample,
    write_flickr30k_sample,
    write_labelme_sample,
    write_refer_sample,
    write_results_sample,
    write_seqtr_sample,
    write_table_sample,
    write_visual_genome_sample,
    write_yolo_sample,
)
from helpers.mutations import mutate_file

from refseg_jax import UserError

SAMPLE_WRITERS = {
    "coco": write_coco_sample,
    "labelme": write_labelme_sample,
    "yolo": write_yolo_sample,
    "table": write_table_sample,
    "refer": write_refer_sample,
    "visual_genome": write_visual_genome_sample,
    "flickr30k": write_flickr30k_sample,
    "seqtr": write_seqtr_sample,
    "davis": write_davis_sample,
    "results": write_results_sample,
    "checkpoints": write_checkpoints_sample,
    "directories": write_directories_sample,
}
MEMORY_LIMIT_BYTES = 4 * 2**30
MAX_PEAK_GIB = 3
CASE_TIMEOUT_SECONDS = 120


class Fuzzer:
    """Runs the reader `reader_name` on mutations of its sample, inside `directory`."""

    def __init__(self, reader_name, directory):
        self._directory = directory
        self._output_directory = directory / "a" / "b" / "out"  # nested, so that a write to ../.. is detected
        self._output_directory.parent.mkdir(parents=True)
        (directory / "source").mkdir()
        self._sample = SAMPLE_WRITERS[reader_name](directory / "source")
        with contextlib.redirect_stdout(io.StringIO()):
            self._sample.read(self._output_directory, random.Random(0))  # the unmodified sample must be valid
        shutil.rmtree(self._output_directory, ignore_errors=True)
        self._initial_paths = set(directory.rglob("*"))

    def run_case(self, seed):
        """Mutate one file as `seed` determines, run the reader, and return whether it rejected the input."""
        rng = random.Random(seed)
        path = rng.choice(self._sample.paths)
        original_bytes = path.read_bytes()
        path.write_bytes(mutate_file(path, rng))
        try:
            with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
                warnings.simplefilter("error", RuntimeWarning)
                self._sample.read(self._output_directory, rng)
            return False
        except (SystemExit, UserError) as error:
            assert isinstance(error, UserError) or str(error).startswith("error: ")
            assert "out of memory" not in str(error)
            return True
        finally:
            path.write_bytes(original_bytes)
            shutil.rmtree(self._output_directory, ignore_errors=True)
            assert set(self._directory.rglob("*")) == self._initial_paths


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reader", choices=SAMPLE_WRITERS, help="the reader to fuzz")
    parser.add_argument("cpu_minutes", type=float, help="the CPU time after which to stop")
    parser.add_argument("first_seed", type=int, nargs="?", default=0, help="the seed of the first case")
    args = parser.parse_args()

    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    faulthandler.enable()
    seed, rejected_count, failure_signatures = args.first_seed, 0, set()
    with tempfile.TemporaryDirectory() as directory:
        fuzzer = Fuzzer(args.reader, Path(directory))
        deadline = time.process_time() + 60 * args.cpu_minutes
        while time.process_time() < deadline:
            faulthandler.dump_traceback_later(CASE_TIMEOUT_SECONDS, exit=True)
            try:
                rejected_count += fuzzer.run_case(seed)
            except Exception as error:
                frames = traceback.extract_tb(error.__traceback__)[-3:]
                signature = type(error), *((frame.filename, frame.lineno) for frame in frames)
                if signature not in failure_signatures:
                    print(f"Seed {seed}: {traceback.format_exc(-4):.1500}", flush=True)
                failure_signatures.add(signature)
            seed += 1
    # A reader may convert a MemoryError to a rejection, so only the peak shows an excessive allocation.
    peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(
        f"{args.reader}: {seed - args.first_seed} cases, {rejected_count} rejected, "
        f"{len(failure_signatures)} distinct failures, peak memory {peak_gib:.1f} GiB"
    )
    return bool(failure_signatures) or peak_gib > MAX_PEAK_GIB


if __name__ == "__main__":
    sys.exit(main())
