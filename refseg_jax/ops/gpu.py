"""The GPU's fast paths: a GELU inside the preceding matrix product, and fused attention.

Fused attention never stores the logits, and returns the bias's gradient too. Swin's windows use the Pallas kernels of
`hopper_attention.py` where those run, and everything else uses cuDNN.
"""

import functools
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

COMPILER_OPTIONS = {
    # Autotuning the generated matrix products takes most of the compilation time, and cuBLAS is as fast.
    "xla_gpu_enable_triton_gemm": False,
    # Merging the products that give queries, keys and values saves kernels, but adds copies of their results.
    "xla_gpu_dot_merger_threshold_mb": 8,
    # With WHILE, a whole decoding loop is one CUDA graph, so the host does not wait for each step's stop test.
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,CONDITIONAL,WHILE",
}
COMPILE_ONLY_OPTIONS = {"xla_gpu_mock_custom_calls": True}  # lets the stub of cuDNN's attention compile
SELF_CHECK_TOLERANCE = 0.03  # the relative L2 error against float32
PALLAS_LENGTH, PALLAS_HEAD_SIZE = 144, 32  # those of Swin-B and Swin-L, for which the kernels were measured
PALLAS_COMPUTE_CAPABILITY = "9.0"  # Hopper's, such as an H100's or an H200's
# Sequence lengths and bias shapes. cuDNN has different kernels for a shared bias, each example's own, and none.
SELF_CHECK_CASES: dict[str, list[tuple[int, tuple[int, ...]]]] = {
    "cudnn": [(144, (1, 2, 144, 144)), (16, (4, 2, 16, 16)), (18, ())],
    "pallas": [(PALLAS_LENGTH, (2, PALLAS_LENGTH, PALLAS_LENGTH))],
}
# The names of JAX's primitives for cuDNN's attention. The stub's custom calls have the same names.
FORWARD_PRIMITIVE, BACKWARD_PRIMITIVE = "dot_product_attention_fwd_wrapper", "dot_product_attention_bwd_wrapper"
PALLAS_FORWARD_FUNCTION, PALLAS_BACKWARD_FUNCTION = "_attend_in_windows", "_differentiate_windows"  # which are jitted


@jax.custom_vjp
def apply_fused_gelu(x: jax.Array) -> jax.Array:
    """Apply GELU's tanh approximation, which cuBLAS computes in the kernel of the matrix product that gives `x`.

    In cuBLAS's float32 arithmetic, it differs from the exact GELU by less than 0.0005. Where XLA does not fuse it,
    the arithmetic is in the dtype of `x`, and bfloat16 adds an error of up to 0.004 for negative values.
    """
    return jax.nn.gelu(x.reshape(-1, x.shape[-1]), approximate=True).reshape(x.shape)  # in the product's shape


def _differentiate_gelu(x: jax.Array, cotangent: jax.Array) -> tuple[jax.Array]:
    _, gradient = jax.jvp(jax.nn.gelu, (x.astype(jnp.float32),), (cotangent.astype(jnp.float32),))
    return (gradient.astype(x.dtype),)


apply_fused_gelu.defvjp(lambda x: (apply_fused_gelu(x), x), _differentiate_gelu)


def supports_fused_attention(queries: jax.Array, keys: jax.Array) -> bool:
    """Return whether cuDNN can attend from `queries` [batch, ..., q, size] to `keys` [batch, ..., k, size]."""
    (query_count, head_size), key_count = queries.shape[-2:], keys.shape[-2]
    return (
        queries.dtype == keys.dtype == jnp.bfloat16
        and queries.ndim >= 4
        and head_size % 8 == 0
        and head_size <= 128
        and query_count % 2 == key_count % 2 == 0  # JAX's backward pass rejects odd lengths, even without a bias
        and (_is_compile_only() or run_self_check("cudnn"))
    )


def compute_fused_attention(
    queries: jax.Array, keys: jax.Array, values: jax.Array, bias: jax.Array, scale: float, implementation: Any = None
) -> jax.Array:
    """Return softmax(scale · queries·keys + bias) · values, in the shape of `queries` [batch, ..., heads, q, size].

    `keys` and `values` are [batch, ..., heads, k, size], and `bias` broadcasts to [batch, ..., heads, q, k].
    `implementation` is "pallas", "cudnn" or "xla". The default is the fastest one that supports the arguments.
    """
    implementation = implementation or _choose_implementation(queries, keys, bias)
    # The axes between the batch and the heads count as heads, so a bias without a batch axis is not copied per example.
    q, k, v = (x.reshape(len(x), -1, *x.shape[-2:]).swapaxes(1, 2) for x in (queries, keys, values))
    if implementation == "pallas":
        from . import hopper_attention  # Pallas is slow to import

        return hopper_attention.compute_attention(q, k, v, bias.astype(jnp.float32), scale).swapaxes(1, 2)
    biases = []  # a scalar bias does not change the softmax
    if bias.ndim:
        shape = (len(bias) if bias.ndim == queries.ndim else 1, *queries.shape[1:-1], keys.shape[-2])
        biases.append(jnp.broadcast_to(bias, shape).reshape(shape[0], -1, *shape[-2:]).astype(keys.dtype))
    if implementation == "cudnn" and _is_compile_only():
        output = _call_attention_stub(q, k, v, *biases)
    else:
        output = jax.nn.dot_product_attention(q, k, v, *biases, scale=scale, implementation=implementation)
    return output.swapaxes(1, 2).reshape(queries.shape)


def _choose_implementation(queries: jax.Array, keys: jax.Array, bias: jax.Array) -> str:
    """Return "pallas" for windows with a bias that the batch shares, if its kernels run here, and else "cudnn"."""
    head_count = queries.shape[1]
    is_window = queries.shape[1:] == keys.shape[1:] == (head_count, PALLAS_LENGTH, PALLAS_HEAD_SIZE)
    has_shared_bias = bias.shape == (head_count, PALLAS_LENGTH, PALLAS_LENGTH)
    return "pallas" if is_window and has_shared_bias and _has_hopper_gpu() and run_self_check("pallas") else "cudnn"


def _has_hopper_gpu() -> bool:
    return getattr(jax.local_devices()[0], "compute_capability", None) == PALLAS_COMPUTE_CAPABILITY


@functools.cache
def run_self_check(implementation: str) -> bool:
    """Return whether the output and the gradients of `implementation` match XLA's, and warn if they do not.

    An unsupported GPU fails only at compile time.
    """
    compiler_options = COMPILER_OPTIONS if jax.default_backend() == "gpu" else None

    @functools.partial(jax.jit, static_argnums=0, compiler_options=compiler_options)
    def differentiate_attention(implementation: str, cotangent: jax.Array, *inputs: jax.Array) -> tuple[jax.Array, ...]:
        attend = functools.partial(compute_fused_attention, scale=0.5, implementation=implementation)
        output, pullback = jax.vjp(attend, *inputs)
        return output, *pullback(cotangent)

    def compare_implementations(length: int, bias_shape: tuple[int, ...]) -> None:
        rng = np.random.default_rng(0)
        shapes = [(4, 2, length, PALLAS_HEAD_SIZE)] * 4 + [bias_shape]
        inputs = [np.asarray(rng.normal(0, 0.5, shape), jnp.bfloat16) for shape in shapes]
        actual_arrays = jax.device_get(differentiate_attention(implementation, *inputs))
        expected_arrays = jax.device_get(differentiate_attention("xla", *(x.astype(np.float32) for x in inputs)))
        for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
            error, norm = np.linalg.norm(actual.astype(np.float32) - expected), np.linalg.norm(expected)
            if not error <= SELF_CHECK_TOLERANCE * norm:
                raise ValueError(f"the error of an array with the norm {norm:.3g} is {error:.3g}")

    try:
        # The caller is being traced. JAX's tracing state is per thread, so a new thread computes values.
        with ThreadPoolExecutor(1) as executor:  # one, because concurrent compilations can fail inside cuDNN
            for case in SELF_CHECK_CASES[implementation]:
                executor.submit(compare_implementations, *case).result()
    except Exception as error:  # the errors of Pallas's compiler have no common base class
        warnings.warn(f"{implementation} attention failed its self-check, so a slower one runs: {error}", stacklevel=1)
        return False
    return True


def _is_compile_only() -> bool:
    """Return whether a function that targets a GPU is traced in a process without one, as `--mode=plan` does."""
    return jax.default_backend() != "gpu"


@jax.custom_vjp
def _call_attention_stub(*inputs: jax.Array) -> jax.Array:
    """Emit custom calls with the operands and the results of cuDNN's, which cannot be compiled without a driver.

    They have no implementation, and compile only with `COMPILE_ONLY_OPTIONS`.
    """
    return _call_forward_stub(*inputs)[0]


def _call_forward_stub(*inputs: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    queries = inputs[0]
    log_sums_type = jax.ShapeDtypeStruct(queries.shape[:-1], jnp.float32)
    output, log_sums = jax.ffi.ffi_call(FORWARD_PRIMITIVE, [queries, log_sums_type])(*inputs)
    return output, (*inputs, output, log_sums)


def _call_backward_stub(residuals: tuple[jax.Array, ...], cotangent: jax.Array) -> tuple[jax.Array, ...]:
    return tuple(jax.ffi.ffi_call(BACKWARD_PRIMITIVE, residuals[:-2])(*residuals, cotangent))


_call_attention_stub.defvjp(_call_forward_stub, _call_backward_stub)
