"""One small kernel for every op that only moves values or combines them one by one.

AITemplate's own compute activations in fp16 and need an object for each shape. This one computes in
fp32, takes its shapes as arguments, and reads slices of channels in place.
"""

from functools import cache
from string import Template

from ait_diffusion.compile.backends.aitemplate.kernels import NAME, Kernel

# `stride` is the elements between pixels. An axis of size 1 is broadcast.
VIEW = "struct PixelView { void* data; int64_t n, h, w, c, stride; };"
_SIGNATURE = f"void {NAME}(PixelView out, PixelView a, PixelView b, float s, float t, cudaStream_t stream)"
_SOURCE = Template("""
#include <$header>
$view
namespace {
using Element = $element;
constexpr int V = $vector;
struct alignas(2 * V) Pack { Element values[V]; };

__device__ Pack fill(float value) {
  Pack pack;
  for (int i = 0; i < V; ++i) pack.values[i] = value;
  return pack;
}
template <typename T>
__device__ T* pixel(const PixelView& v, int n, int y, int x) {
  int64_t index = ((v.n > 1 ? n : 0) * v.h + (v.h > 1 ? y : 0)) * v.w + (v.w > 1 ? x : 0);
  return static_cast<T*>(v.data) + index * v.stride;
}
__device__ Pack at(const PixelView& v, int n, int y, int x, int c) {
  return c < v.c ? *reinterpret_cast<Pack*>(pixel<Element>(v, n, y, x) + c) : fill(0.f);
}
__device__ float gelu(float u) { return .5f * u * (1.f + erff(u * .70710678f)); }

__global__ void kernel(PixelView out, PixelView a, PixelView b, float s, float t) {
  unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
  const unsigned packs = out.c / V, width = out.w, height = out.h;
  const int c = index % packs * V; index /= packs;
  const int x = index % width; index /= width;
  const int y = index % height, n = index / height;
  if (n >= out.n) return;
  Pack p = fill(0.f), q = p;
  $load
  for (int i = 0; i < V; ++i) {
    const float u = p.values[i], v = q.values[i];
    p.values[i] = $math;
  }
  *reinterpret_cast<Pack*>(pixel<Element>(out, n, y, x) + c) = p;
}
}  // namespace

$signature {
  const unsigned blocks = (out.n * out.h * out.w * out.c / V + 255) / 256;
  kernel<<<blocks, 256, 0, stream>>>(out, a, b, s, t);
}
""")

# How the output pixel (n, y, x) finds its operands `p` and `q`, for the channels from c on.
LOADS = {
    "map": "p = at(a, n, y, x, c);",
    "combine": "p = at(a, n, y, x, c); q = at(b, n, y, x, c);",
    "concat": "p = c < a.c ? at(a, n, y, x, c) : at(b, n, y, x, c - a.c);",
    "upsample": "p = at(a, n, y / 2, x / 2, c);",
    # A replayed graph's indices are never on the host, so a bad one must not become an address.
    "gather": """const int64_t row = *pixel<int64_t>(b, n, y, x);
  p = row >= 0 && row < a.n ? at(a, row, y, x, c) : fill(nanf(""));""",
    # `a` holds the 4 usual phases, and `b` the 5 of an odd size's last row and column.
    "interleave": """const int i = y % 2 ? 1 : (y == out.h - 1 ? 2 : 0);
  const int j = x % 2 ? 1 : (x == out.w - 1 ? 2 : 0);
  const int row = (y + 1) / 2, column = (x + 1) / 2;
  p = i < 2 && j < 2 ? at(a, n, row, column, (2 * i + j) * out.c + c)
                     : at(b, n, row, column, (i < 2 ? i : 2 + j) * out.c + c);""",
    # `s` is the shift of the frequencies, and `t` is 1 if cosines come first.
    "sinusoid": """const int count = out.c / 2;
  const float angle = *pixel<float>(a, n, 0, 0) * expf(-9.210340371976184f * (c % count) / (count - s));
  if (c < 2 * count) p = fill((c < count) == (t != 0) ? cosf(angle) : sinf(angle));""",
}


@cache
def kernel(load: str, math: str, vector: int, dtype: str) -> Kernel:
    """`math` gives an output from the fp32 values `u` and `v`. A thread handles `vector` channels."""
    header, element = {"float16": ("cuda_fp16.h", "half"), "bfloat16": ("cuda_bf16.h", "nv_bfloat16")}[dtype]
    parts = {"header": header, "element": element, "vector": vector, "load": LOADS[load], "math": math}
    return Kernel.of(load, _SOURCE.substitute(parts, view=VIEW, signature=_SIGNATURE), f"{_SIGNATURE};")
