"""Count PolyFormer-B's kernels and bytes with XLA's H100 compiler. This needs the `cuda` extra, but no GPU.

python benchmarks/h100_compilation.py [decoding] [training]
"""

import argparse
import time

import jax
import jax.numpy as jnp

from refseg_jax.models.modules import trace_parameter_shapes
from refseg_jax.models.polyformer.config import PolyFormerConfig
from refseg_jax.models.registry import build_module
from refseg_jax.ops import gpu
from refseg_jax.ops.compilation import jit_with_backend_options
from refseg_jax.ops.precision import cast_kernels
from refseg_jax.runtime.compile_only import make_compile_only_mesh
from refseg_jax.runtime.devices import hide_accelerators
from refseg_jax.runtime.hlo_summary import list_kernels
from refseg_jax.runtime.process import set_up_process
from refseg_jax.runtime.sharding import get_replicated_sharding, make_abstract_tree
from refseg_jax.training.config import load_config
from refseg_jax.training.planning import SequenceLengths, make_abstract_step

LENGTHS = SequenceLengths(text=32, target=64)  # 20 text tokens and 50 target tokens, after padding
BATCH_SIZE = 32


def report_decoding() -> None:
    """Print the number of kernels in the decoding loop of one expression."""
    module = build_module(PolyFormerConfig())

    def make_inputs() -> tuple:
        params = jax.tree.map(jnp.zeros_like, trace_parameter_shapes(module))
        variables = {"params": cast_kernels(params, jnp.dtype("bfloat16"), module.float32_modules)}
        features = module.apply(variables, module.make_dummy_images(), method="encode_image")
        return variables, features, jnp.zeros((1, LENGTHS.text), int), jnp.ones((1, LENGTHS.text), bool)

    inputs = make_abstract_tree(jax.eval_shape(make_inputs), get_replicated_sharding(make_compile_only_mesh("h100", 1)))
    ground = jit_with_backend_options(lambda *inputs: module.apply(*inputs, None, method="ground_expressions"), "gpu")
    kernels = list_kernels(ground.lower(*inputs).compile(gpu.COMPILE_ONLY_OPTIONS).as_text())
    print(f"decoding: {sum(kernel.loop is not None for kernel in kernels)} kernels for each token", flush=True)


def report_training() -> None:
    """Print the kernels, the bytes and the compilation time of the two functions of a training step."""
    config = load_config("polyformer_b", {"train.batch_size": str(BATCH_SIZE), "train.micro_batches": "1"})
    train_step, state, batch = make_abstract_step(
        config, config.model, make_compile_only_mesh("h100", 1), LENGTHS, "gpu"
    )
    for name, trace in {"gradients": train_step.trace, "update": train_step.trace_update}.items():
        start_time = time.process_time()
        compiled_function = trace(state, batch, jax.random.key(0)).lower().compile(gpu.COMPILE_ONLY_OPTIONS)
        cpu_seconds = time.process_time() - start_time
        kernels = list_kernels(compiled_function.as_text())
        print(
            f"{name}: {sum(kernel.moved_bytes for kernel in kernels) / 1e9:.1f} GB in {len(kernels):,} kernels, "
            f"{compiled_function.memory_analysis().temp_size_in_bytes / 2**30:.1f} GiB of scratch memory, "
            f"{cpu_seconds:.0f} CPU seconds to trace and compile",
            flush=True,
        )


def main() -> None:
    """Print the reports that the command line names, or both."""
    reports = {"decoding": report_decoding, "training": report_training}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("reports", nargs="*", choices=list(reports), help="default: both")
    args = parser.parse_args()
    set_up_process()
    hide_accelerators()
    for name in args.reports or reports:
        reports[name]()


if __name__ == "__main__":
    main()
