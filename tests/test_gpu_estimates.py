"""The estimates of `make gpu-compile`, on a module whose times are worked out by hand."""

import pytest

from benchmarks.gpu_compile.cards import Card
from benchmarks.gpu_compile.estimates import LAUNCH_SECONDS, estimate_program

CARD = Card(9.0, 1, 1, 1, 1e6, {"half": 4e6, "tf32": 2e6, "exact": 1e6})
MODULE = """HloModule example

%fused (a: f32[100,10], i: s32[]) -> f32[1,10] {
  %a = f32[100,10]{1,0} parameter(0)
  %i = s32[] parameter(1)
  ROOT %row = f32[1,10]{1,0} dynamic-slice(%a, %i, %i), dynamic_slice_sizes={1,10}
}

%step (s: (f32[100,10], s32[])) -> f32[1,10] {
  %s = (f32[100,10]{1,0}, s32[]) parameter(0)
  %x = f32[100,10]{1,0} get-tuple-element(%s), index=0
  %n = s32[] get-tuple-element(%s), index=1
  ROOT %taken = f32[1,10]{1,0} fusion(%x, %n), kind=kLoop, calls=%fused
}

ENTRY %main (p: f16[64,64], q: (f32[100,10], s32[]), r: s8[]) -> s8[] {
  %p = f16[64,64]{1,0} parameter(0)
  %q = (f32[100,10]{1,0}, s32[]) parameter(1)
  %r = s8[] parameter(2)
  %square = f16[64,64]{1,0} dot(%p, %p), lhs_contracting_dims={1}, rhs_contracting_dims={0}
  %loop = f32[1,10]{1,0} while(%q), body=%step, backend_config={"known_trip_count":{"n":"5"}}
  ROOT %small = s8[] negate(%r)
}
"""


def test_each_kernel_takes_the_longest_of_its_launch_bytes_and_products():
    product_seconds, slice_seconds = 2 * 64**3 / 4e6, (40 + 4 + 40) / 1e6
    expected = product_seconds + 5 * slice_seconds + LAUNCH_SECONDS, product_seconds, 7
    assert estimate_program(MODULE, CARD) == pytest.approx(expected, rel=1e-9)
