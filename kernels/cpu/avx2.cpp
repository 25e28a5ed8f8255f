// The AVX2 (with F16C and FMA) version of the CPU kernel.
#include <immintrin.h>

#define VECTOR_BYTES 32
#define HAS_FMA true
#include "measure.h"
#include "merge.h"
#include "requantize.h"
#include "round_panel.h"

namespace {

I16 saturating_sub(I16 a, I16 b) { return I16(_mm256_subs_epu16(__m256i(a), __m256i(b))); }

U32 load_zero_extended(const uint16_t* from) {
  return U32(_mm256_cvtepu16_epi32(load<__m128i>(from)));
}

Floats load_halves(const uint16_t* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }

Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

// A pack works inside each 128-bit lane; the permutations put the lanes' pieces back in order.
I8 pack(I16 a, I16 b) { return I8(_mm256_packs_epi16(__m256i(a), __m256i(b))); }

I8 pack_unsigned(I16 a, I16 b) { return I8(_mm256_packus_epi16(__m256i(a), __m256i(b))); }

I8 in_order(I8 packed) { return I8(_mm256_permute4x64_epi64(__m256i(packed), 0b11'01'10'00)); }

I8 low_bytes(U32 a, U32 b, U32 c, U32 d) {
  const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
  const __m256i packed = _mm256_packus_epi16(_mm256_packus_epi32(__m256i(a), __m256i(b)),
                                             _mm256_packus_epi32(__m256i(c), __m256i(d)));
  return I8(_mm256_permutevar8x32_epi32(packed, order));
}

I8 look_up(I8 table, I8 at) { return I8(_mm256_shuffle_epi8(__m256i(table), __m256i(at))); }

I8 to_interleave(I8 bytes) { return in_order(bytes); }

I16 interleave(I8 low, I8 high, bool second) {
  const __m256i a = __m256i(low), b = __m256i(high);
  return I16(second ? _mm256_unpackhi_epi8(a, b) : _mm256_unpacklo_epi8(a, b));
}

I16 weave(U32 low, U32 high) {
  return I16(_mm256_blend_epi16(__m256i(low), __m256i(high), 0b1010'1010));
}

template <int choice>
U32 choose_words(U32 a, U32 b) {
  const __m256 in_lanes = _mm256_shuffle_ps(__m256(a), __m256(b), choice);
  return U32(_mm256_permute4x64_epi64(__m256i(in_lanes), 0b11'01'10'00));
}

U32 even_words(U32 a, U32 b) { return choose_words<0b10'00'10'00>(a, b); }
U32 odd_words(U32 a, U32 b) { return choose_words<0b11'01'11'01>(a, b); }

bool any_below(I8 bytes, int8_t bound) {
  return _mm256_movemask_epi8(_mm256_subs_epi8(__m256i(bytes), _mm256_set1_epi8(bound)));
}

U32 load_quarters(const void* from, int stride) {
  const auto quarter = [&](int i) { return load<__m128i>((const char*)from + i * stride); };
  return U32(_mm256_inserti128_si256(_mm256_castsi128_si256(quarter(0)), quarter(1), 1));
}

U32 zip(U32 a, U32 b, bool second) {
  const __m256i x = __m256i(a), y = __m256i(b);
  return U32(second ? _mm256_unpackhi_epi32(x, y) : _mm256_unpacklo_epi32(x, y));
}

U16 high_product(U16 a, U16 b) { return U16(_mm256_mulhi_epu16(__m256i(a), __m256i(b))); }

U32 sum_of_squares(I16 pairs) { return U32(_mm256_madd_epi16(__m256i(pairs), __m256i(pairs))); }

void store_past_cache(void* aligned, I8 bytes) {
  _mm256_stream_si256((__m256i*)aligned, __m256i(bytes));
}

}  // namespace

FP8_EXPORT void fp8_quantize_avx2(const Job* job) {
  quantize(*job);
  _mm_sfence();  // orders the stores past the cache before whatever follows
}

FP8_EXPORT void fp8_dequantize_avx2(const Job* job) { dequantize(*job); }

FP8_EXPORT void fp8_requantize_avx2(const Job* from, const Job* to) { requantize(*from, *to); }

FP8_EXPORT void fp8_merge_avx2(const Merge* job) { merge(*job); }

FP8_EXPORT void fp8_round_panel_avx2(const PanelJob* job, Format format, int64_t start,
                                     int64_t stop) {
  round_panel(*job, format, start, stop);
}

FP8_EXPORT void fp8_sample_error_avx2(const Side* a, const Side* b, int64_t rows, int64_t cols,
                                      int64_t first, int64_t step, double* sums) {
  sample_error(*a, *b, rows, cols, first, step, sums);
}

FP8_EXPORT void fp8_measure_avx2(const Side* a, const Side* b, int64_t rows, int64_t cols,
                                 Measures* measures) {
  measure(*a, *b, rows, cols, *measures);
}
