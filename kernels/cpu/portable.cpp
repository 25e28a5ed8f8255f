// The portable version of the CPU kernel: 16-byte vectors, which become NEON on Arm, SSE2 on x86.
#define VECTOR_BYTES 16
#define HAS_FMA false
#include "measure.h"
#include "merge.h"
#include "requantize.h"
#include "round_panel.h"

namespace {

typedef uint16_t FourHalfwords __attribute__((vector_size(8)));
typedef uint16_t SixteenHalfwords __attribute__((vector_size(32)));
typedef uint32_t SixteenWords __attribute__((vector_size(64)));

I16 saturating_sub(I16 a, I16 b) { return I16(larger(U16(a), U16(b)) - U16(b)); }

U32 load_zero_extended(const uint16_t* from) {
  return __builtin_convertvector(load<FourHalfwords>(from), U32);
}

Floats load_halves(const uint16_t* from) { return widen<F16, Floats>(load_zero_extended(from)); }

Floats fused(Floats, Floats, Floats) { __builtin_trap(); }

template <int16_t least>
I8 pack_from(I16 a, I16 b) {
  const auto clamp = [](I16 x) { return smaller(larger(x, I16{} + least), I16{} + least + 255); };
  const I16 halves[] = {clamp(a), clamp(b)};
  SixteenHalfwords all;
  memcpy(&all, halves, sizeof all);
  return __builtin_convertvector(all, I8);
}

I8 pack(I16 a, I16 b) { return pack_from<-128>(a, b); }
I8 pack_unsigned(I16 a, I16 b) { return pack_from<0>(a, b); }

I8 in_order(I8 packed) { return packed; }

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

I8 look_up(I8 table, I8 at) {
  for (int i = 0; i < VECTOR_BYTES; ++i) at[i] = table[at[i]];
  return at;
}

I8 to_interleave(I8 bytes) { return bytes; }

I16 interleave(I8 low, I8 high, bool second) {
  I16 pairs = {};
  for (int i = 0, from = second * VECTOR_BYTES / 2; i < VECTOR_BYTES / 2; ++i, ++from)
    pairs[i] = uint8_t(low[from]) | uint8_t(high[from]) << 8;
  return pairs;
}

I16 weave(U32 low, U32 high) { return I16((low & 0xFFFFu) | (high & 0xFFFF0000u)); }

U32 even_words(U32 a, U32 b) { return U32{a[0], a[2], b[0], b[2]}; }
U32 odd_words(U32 a, U32 b) { return U32{a[1], a[3], b[1], b[3]}; }

U32 load_quarters(const void* from, int) { return load<U32>(from); }

U32 zip(U32 a, U32 b, bool second) {
  return second ? U32{a[2], b[2], a[3], b[3]} : U32{a[0], b[0], a[1], b[1]};
}

U16 high_product(U16 a, U16 b) {
  const U32 low = (U32(a) & 0xFFFFu) * (U32(b) & 0xFFFFu), high = (U32(a) >> 16) * (U32(b) >> 16);
  return U16(weave(low >> 16, high));
}

U32 sum_of_squares(I16 pairs) {
  const I32 low = I32(U32(pairs) << 16) >> 16, high = I32(pairs) >> 16;
  return U32(low * low + high * high);
}

void store_past_cache(void* aligned, I8 bytes) { store(aligned, bytes); }

}  // namespace

FP8_EXPORT void fp8_quantize_portable(const Job* job) { quantize(*job); }
FP8_EXPORT void fp8_dequantize_portable(const Job* job) { dequantize(*job); }

FP8_EXPORT void fp8_requantize_portable(const Job* from, const Job* to) { requantize(*from, *to); }

FP8_EXPORT void fp8_merge_portable(const Merge* job) { merge(*job); }

FP8_EXPORT void fp8_round_panel_portable(const PanelJob* job, Format format, int64_t start,
                                         int64_t stop) {
  round_panel(*job, format, start, stop);
}

FP8_EXPORT void fp8_sample_error_portable(const Side* a, const Side* b, int64_t rows, int64_t cols,
                                          int64_t first, int64_t step, double* sums) {
  sample_error(*a, *b, rows, cols, first, step, sums);
}

FP8_EXPORT void fp8_measure_portable(const Side* a, const Side* b, int64_t rows, int64_t cols,
                                     Measures* measures) {
  measure(*a, *b, rows, cols, *measures);
}

// Asked here, in the one file that every processor can run. The answers cover the operating
// system's support for the wider registers too.
#ifdef __x86_64__
FP8_EXPORT int fp8_runs_avx512() {
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
}
// Older compilers cannot ask for F16C, which every processor with AVX2 has.
FP8_EXPORT int fp8_runs_avx2() {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}
#endif
FP8_EXPORT int fp8_runs_portable() { return 1; }
