// The AVX-512 (F and BW) version of the CPU kernel.
#include <immintrin.h>

#define VECTOR_BYTES 64
#define HAS_FMA true
#include "measure.h"
#include "merge.h"
#include "requantize.h"
#include "round_panel.h"

namespace {

I16 saturating_sub(I16 a, I16 b) { return I16(_mm512_subs_epu16(__m512i(a), __m512i(b))); }

U32 load_zero_extended(const uint16_t* from) {
  return U32(_mm512_cvtepu16_epi32(load<__m256i>(from)));
}

Floats load_halves(const uint16_t* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }

Floats fused(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

// A pack works inside each 128-bit lane; the permutations put the lanes' pieces back in order.
I8 pack(I16 a, I16 b) { return I8(_mm512_packs_epi16(__m512i(a), __m512i(b))); }

I8 pack_unsigned(I16 a, I16 b) { return I8(_mm512_packus_epi16(__m512i(a), __m512i(b))); }

I8 in_order(I8 packed) {
  const __m512i order = _mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7);
  return I8(_mm512_permutexvar_epi64(order, __m512i(packed)));
}

I8 low_bytes(U32 a, U32 b, U32 c, U32 d) {
  const __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
  const __m512i packed = _mm512_packus_epi16(_mm512_packus_epi32(__m512i(a), __m512i(b)),
                                             _mm512_packus_epi32(__m512i(c), __m512i(d)));
  return I8(_mm512_permutexvar_epi32(order, packed));
}

I8 look_up(I8 table, I8 at) { return I8(_mm512_shuffle_epi8(__m512i(table), __m512i(at))); }

I8 to_interleave(I8 bytes) {
  const __m512i order = _mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7);
  return I8(_mm512_permutexvar_epi64(order, __m512i(bytes)));
}

I16 interleave(I8 low, I8 high, bool second) {
  const __m512i a = __m512i(low), b = __m512i(high);
  return I16(second ? _mm512_unpackhi_epi8(a, b) : _mm512_unpacklo_epi8(a, b));
}

I16 weave(U32 low, U32 high) {
  return I16(_mm512_mask_blend_epi16(0xAAAAAAAAu, __m512i(low), __m512i(high)));
}

U32 choose_words(U32 a, U32 b, unsigned first) {
  const U32 evens = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
  return U32(_mm512_permutex2var_epi32(__m512i(a), __m512i(evens + first), __m512i(b)));
}

U32 even_words(U32 a, U32 b) { return choose_words(a, b, 0); }
U32 odd_words(U32 a, U32 b) { return choose_words(a, b, 1); }

bool any_below(I8 bytes, int8_t bound) {
  return _mm512_cmplt_epi8_mask(__m512i(bytes), _mm512_set1_epi8(bound));
}

U32 load_quarters(const void* from, int stride) {
  const auto quarter = [&](int i) { return load<__m128i>((const char*)from + i * stride); };
  __m512i all = _mm512_broadcast_i32x4(quarter(0));
  all = _mm512_inserti32x4(_mm512_inserti32x4(all, quarter(1), 1), quarter(2), 2);
  return U32(_mm512_inserti32x4(all, quarter(3), 3));
}

U32 zip(U32 a, U32 b, bool second) {
  const __m512i x = __m512i(a), y = __m512i(b);
  return U32(second ? _mm512_unpackhi_epi32(x, y) : _mm512_unpacklo_epi32(x, y));
}

U16 high_product(U16 a, U16 b) { return U16(_mm512_mulhi_epu16(__m512i(a), __m512i(b))); }

U32 sum_of_squares(I16 pairs) { return U32(_mm512_madd_epi16(__m512i(pairs), __m512i(pairs))); }

void store_past_cache(void* aligned, I8 bytes) {
  _mm512_stream_si512((__m512i*)aligned, __m512i(bytes));
}

}  // namespace

FP8_EXPORT void fp8_quantize_avx512(const Job* job) {
  quantize(*job);
  _mm_sfence();  // orders the stores past the cache before whatever follows
}

FP8_EXPORT void fp8_dequantize_avx512(const Job* job) { dequantize(*job); }

FP8_EXPORT void fp8_requantize_avx512(const Job* from, const Job* to) { requantize(*from, *to); }

FP8_EXPORT void fp8_merge_avx512(const Merge* job) { merge(*job); }

FP8_EXPORT void fp8_round_panel_avx512(const PanelJob* job, Format format, int64_t start,
                                       int64_t stop) {
  round_panel(*job, format, start, stop);
}

FP8_EXPORT void fp8_sample_error_avx512(const Side* a, const Side* b, int64_t rows, int64_t cols,
                                        int64_t first, int64_t step, double* sums) {
  sample_error(*a, *b, rows, cols, first, step, sums);
}

FP8_EXPORT void fp8_measure_avx512(const Side* a, const Side* b, int64_t rows, int64_t cols,
                                   Measures* measures) {
  measure(*a, *b, rows, cols, *measures);
}
