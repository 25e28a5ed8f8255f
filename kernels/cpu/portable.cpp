// The portable version of the CPU kernel: 16-byte vectors, which become NEON on Arm, SSE2 on x86.
#define VECTOR_BYTES 16
#include "quantize.h"

namespace {

typedef uint16_t FourHalfwords __attribute__((vector_size(8)));
typedef uint16_t SixteenHalfwords __attribute__((vector_size(32)));
typedef uint32_t SixteenWords __attribute__((vector_size(64)));

I16 saturating_sub(I16 a, I16 b) { return larger(a, b) - b; }

U32 load_zero_extended(const uint16_t* from) {
  return __builtin_convertvector(load<FourHalfwords>(from), U32);
}

Floats load_halves(const uint16_t* from) { return widen<F16, Floats>(load_zero_extended(from)); }

I8 narrow(I16 a, I16 b) {
  const auto clamp = [](I16 x) { return smaller(larger(x, I16{} - 128), I16{} + 127); };
  const I16 halves[] = {clamp(a), clamp(b)};
  SixteenHalfwords all;
  memcpy(&all, halves, sizeof all);
  return __builtin_convertvector(all, I8);
}

bool any_below(I8 bytes, int8_t bound) {
  const auto halves = VectorOf<uint64_t>::type(bytes < bound);
  return halves[0] | halves[1];
}

I8 low_bytes(U32 a, U32 b, U32 c, U32 d) {
  const U32 quarters[] = {a, b, c, d};
  SixteenWords all;
  memcpy(&all, quarters, sizeof all);
  return __builtin_convertvector(__builtin_convertvector(all, SixteenHalfwords), I8);
}

void store_past_cache(uint8_t* aligned, I8 bytes) { memcpy(aligned, &bytes, sizeof bytes); }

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
