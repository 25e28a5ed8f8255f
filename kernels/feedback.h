// Calibrated rounding on both devices: round a panel's columns from the last to the first, and feed
// each error to those that are left. `round_panel` in fp8convert/rounding/method.py is the
// specification.
//
// Rows are independent. A CUDA thread takes one, and so does each lane of a CPU's vector.
#pragma once

#include "fp4.h"

// An array stays in registers only if its loops are unrolled, and NVRTC ignores GCC's pragma.
#ifdef __CUDACC__
#define FP8_UNROLL _Pragma("unroll")
#else
#define FP8_UNROLL _Pragma("GCC unroll 32")
#endif

namespace fp8 {

constexpr int PANEL_COLUMNS = 128;
constexpr float LARGEST_ERROR = 0x1p64f;  // so that no sum of errors overflows

// The same numbers as Format in fp8convert/quant/feedback.py.
enum Format { FP8, NVFP4, MXFP4 };

// Columns that are held in registers at once. In FP4 they are the group that shares a scale.
template <Format format>
constexpr int TILE = format == MXFP4 ? 2 * GROUP : GROUP;

// Panel in fp8convert/quant/feedback.py says what these hold, and _Job there has the same fields.
template <class F, class Byte>
struct FeedbackJob {
  F* values;
  const float *feedback, *importance;
  const F* given_scales;  // FP8's
  Byte *chosen_scales, *codes;
  long long rows;
  int columns;
  float global_scale;
};

template <class U, class F>
struct Rounded {
  U code;
  F value;
};

// Finite under any scale, or a weight of zero would become NaN.
template <class F>
FP8_INLINE F reciprocal_of(F scale) {
  return smaller(1.0f / scale, F{} + LARGEST<F32>);
}

// The nearest code to x and its value, without their sign.
template <Format format, class U, class F>
FP8_INLINE Rounded<U, F> nearest_magnitude(F x) {
  constexpr int digits = format == FP8 ? 3 : 1, lowest = format == FP8 ? -6 : 0;
  const F size = smaller(magnitude_of<U>(x), F{} + (format == FP8 ? 448.0f : 6.0f));
  // What `nearest_code` adds to make the hardware round. Taking it off again leaves the value.
  const U binade = larger(bit_cast<U>(size) & EXPONENT, U{} + (unsigned(127 + lowest) << 23));
  const F magic = bit_cast<F>(binade + (unsigned(23 - digits) << 23));
  return {nearest_code<digits, lowest, F>(bit_cast<U>(size)), size + magic - magic};
}

template <Format format, class U, class F>
FP8_INLINE Rounded<U, F> nearest_weight(F weight, F scale) {
  const auto size = nearest_magnitude<format, U>(weight * reciprocal_of(scale));
  const U sign = bit_cast<U>(weight) & 0x80000000u;
  const F value = smaller(size.value * scale, F{} + LARGEST<F32>);
  return {size.code | sign >> (format == FP8 ? 24 : 28), bit_cast<F>(bit_cast<U>(value) | sign)};
}

// One of the scales that the search tries, from the least up.
template <Format format, class U, class F>
FP8_INLINE Rounded<U, F> candidate_scale(F amax, float global, unsigned index) {
  const auto clamped = [&](U usual, unsigned below, unsigned most) {
    return smaller(larger(usual + index, U{} + (1 + below)) - below, U{} + most);
  };
  if constexpr (format == NVFP4) {
    const U code = clamped(e4m3<U>(amax / (6.0f * global)), BELOW, E4M3_OF_448);
    return {code, value_of_e4m3<F>(code) * global};
  } else {
    const U exponent = clamped(bit_cast<U>(amax) >> 23, 3, 251);  // 6 * 2^(251-127) is finite
    return {exponent, bit_cast<F>(exponent << 23)};
  }
}

// The first scale under which the group's errors cost least.
template <Format format, class U, class F>
FP8_INLINE Rounded<U, F> best_scale(const F (&group)[TILE<format>], const float* importance,
                                    float global) {
  F amax = {};
  FP8_UNROLL
  for (const F weight : group) amax = larger(amax, magnitude_of<U>(weight));
  Rounded<U, F> best = candidate_scale<format, U>(amax, global, 0);
  F least = bit_cast<F>(U{} + EXPONENT);
  for (unsigned index = 0; index < (format == NVFP4 ? NEIGHBOURS : 3); ++index) {
    const auto scale = candidate_scale<format, U>(amax, global, index);
    const F reciprocal = reciprocal_of(scale.value);
    F cost = {};
    FP8_UNROLL
    for (int i = 0; i < TILE<format>; ++i) {
      const F size = magnitude_of<U>(group[i]);
      const F error = size - nearest_magnitude<format, U>(size * reciprocal).value * scale.value;
      cost += error * error * importance[i];
    }
    best = {cost < least ? scale.code : best.code, cost < least ? scale.value : best.value};
    least = smaller(cost, least);
  }
  return best;
}

// The reference updates all columns after each one. Here a tile takes the errors so far when its
// turn comes, in the same order, so that each weight is read and written once.
template <Format format, class U, class F, class Byte>
FP8_INLINE void round_row(const FeedbackJob<F, Byte>& job, long long row) {
  constexpr int width = TILE<format>, part = 8;  // AVX2 has no registers for 16 sums
  const int columns = job.columns;
  const auto at = [&](int column) { return column * job.rows + row; };
  F errors[PANEL_COLUMNS];
  for (int start = (columns - 1) / width * width; start >= 0; start -= width) {
    const int count = format == FP8 ? smaller(columns - start, width) : width;
    const float* shares = job.feedback + start;
    F tile[width];
    FP8_UNROLL
    for (int i = 0; i < width; ++i) tile[i] = i < count ? job.values[at(start + i)] : F{};
    FP8_UNROLL
    for (int first = 0; first < width; first += part)
      for (int done = columns - 1; done >= start + width; --done) {
        FP8_UNROLL
        for (int i = first; i < first + part; ++i)
          tile[i] -= shares[done * columns + i] * errors[done];
      }

    Rounded<U, F> scale = {};
    if constexpr (format != FP8) {
      scale = best_scale<format, U>(tile, job.importance + start, job.global_scale);
      job.chosen_scales[at(start / width)] = scale.code;
    }
    FP8_UNROLL
    for (int i = width - 1; i >= 0; --i) {
      if (i >= count) continue;
      const int column = start + i;
      if constexpr (format == FP8) scale.value = job.given_scales[at(column)];
      const auto rounded = nearest_weight<format, U>(tile[i], scale.value);
      job.codes[at(column)] = rounded.code;
      job.values[at(column)] = rounded.value;
      const F error = tile[i] - rounded.value;
      errors[column] = larger(smaller(error, F{} + LARGEST_ERROR), F{} - LARGEST_ERROR);
      FP8_UNROLL
      for (int left = 0; left < i; ++left)
        tile[left] -= shares[column * columns + left] * errors[column];
    }
  }
}

}  // namespace fp8
