// The portable version of the CPU kernel: 16-byte vectors, which become NEON on Arm, SSE2 on x86.
#define VECTOR_BYTES 16
#include "quantize.h"

namespace {

typedef uint16_t FourHalfwords __attribute__((vector_size(8)));
typedef uint16_t SixteenHalfwords __attribute__((vector_size(32)));
typedef uint32_t SixteenWords __attribute__((vector_size(64)));

// Both arguments are below 2^15 wherever the kernel calls this, so a signed maximum will do.
U16 saturating_sub(U16 a, U16 b) {
  using I16 = VectorOf<int16_t>::type;
  return U16(larger(I16(a), I16(b))) - b;
}

U32 load_zero_extended(const uint16_t* from) {
  return __builtin_convertvector(load<FourHalfwords>(from), U32);
}

Floats load_halves(const uint16_t* from) { return widen<F16, Floats>(load_zero_extended(from)); }

U8 high_bytes(U16 a, U16 b) {
  const U16 halves[] = {a >> 8, b >> 8};
  SixteenHalfwords all;
  memcpy(&all, halves, sizeof all);
  return __builtin_convertvector(all, U8);
}

U8 low_bytes(U32 a, U32 b, U32 c, U32 d) {
  const U32 quarters[] = {a, b, c, d};
  SixteenWords all;
  memcpy(&all, quarters, sizeof all);
  return __builtin_convertvector(__builtin_convertvector(all, SixteenHalfwords), U8);
}

void store_past_cache(uint8_t* aligned, U8 bytes) { memcpy(aligned, &bytes, sizeof bytes); }

}  // namespace

FP8_EXPORT void fp8_quantize_portable(const Job* job) { quantize(*job); }

// Asked here, in the one file that every processor can run. The answers cover the operating
// system's support for the wider registers too.
#ifdef __x86_64__
FP8_EXPORT int fp8_runs_avx512() {
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
}
// Older compilers cannot ask for F16C, which every processor with AVX2 has.
FP8_EXPORT int fp8_runs_avx2() { return __builtin_cpu_supports("avx2"); }
#endif
FP8_EXPORT int fp8_runs_portable() { return 1; }
