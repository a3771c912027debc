from refseg_jax.runtime.hlo_summary import list_kernels

HLO_TEXT = """HloModule example, is_scheduled=true

%fused (p: f32[4,8]) -> f32[4] {
  %p = f32[4,8]{1,0} parameter(0)
  ROOT %inner = f32[4]{0} reduce(%p), dimensions={1}
}

%body (state: (f32[4], pred[])) -> (f32[4], pred[]) {
  %state = (f32[4]{0}, pred[]) parameter(0)
  %x = f32[4]{0} get-tuple-element(%state), index=0
  %started = f32[4]{0} all-reduce-start(%x), replica_groups={}
  ROOT %done = f32[4]{0} all-reduce-done(%started)
}

ENTRY %main (a: bf16[4,8]) -> f32[4] {
  %a = bf16[4,8]{1,0} parameter(0)
  %product = (f32[4,8]{1,0}, s8[4096]{0}) custom-call(%a, %a), custom_call_target="__cublas$lt$matmul"
  %result = f32[4,8]{1,0} get-tuple-element(%product), index=0
  %sum = f32[4]{0} fusion(%result), kind=kInput, calls=%fused, metadata={op_name="jit(f)/norm/reduce_sum"}
  ROOT %loop = (f32[4]{0}, pred[]) while(%sum), condition=%c, body=%body, backend_config={"known_trip_count":{"n":"3"}}
}
"""


def test_kernels_have_hand_computed_sizes_and_launch_counts():
    product, total, reduction = list_kernels(HLO_TEXT)
    assert (product.opcode, product.operand_bytes, product.result_bytes) == ("custom-call", 2 * 64, 128)
    assert (total.source, total.moved_bytes, total.loop) == ("jit(f)/norm/reduce_sum", 128 + 16, None)
    assert (reduction.opcode, reduction.loop, reduction.moved_bytes) == ("all-reduce", "body", 3 * (16 + 16))
