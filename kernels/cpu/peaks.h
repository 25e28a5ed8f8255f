// Peaks: the largest of some weights' bits, with the sign masked off. Such bits sort as the
// magnitudes do, with infinity and NaN on top.
#pragma once

#include "vectors.h"

namespace {

template <Dtype dtype>
struct Peaks {
  using Bits = BitsOf<dtype>;
  using Magnitude = typename Types<dtype>::Magnitude;
  using Vector = typename VectorOf<Magnitude>::type;
  static constexpr int LANES = sizeof(Vector) / sizeof(Magnitude);
  static constexpr Magnitude NO_SIGN = Bits(~0u) >> 1;

  FP8_INLINE Vector magnitudes(const Bits* from) { return load<Vector>(from) & NO_SIGN; }

  static Bits of_row(const Bits* weights, int64_t cols) {
    Magnitude peak = 0;
    for (int64_t col = 0; col < cols; ++col) peak = larger<Magnitude>(peak, weights[col] & NO_SIGN);
    return peak;
  }

  // Raises each of `peaks` to its column's.
  static void of_columns(const Bits* weights, int rows, int cols, int64_t stride, Bits* peaks) {
    // Four rows at a time, to spare loads and stores of the peaks. Reading one twice does no harm.
    for (int row = 0; row < rows; row += 4) {
      const Bits* four[4];
      for (int i = 0; i < 4; ++i) four[i] = weights + smaller(row + i, rows - 1) * stride;
      int col = 0;
      for (; col + LANES <= cols; col += LANES) {
        Vector peak = load<Vector>(peaks + col);
        for (const Bits* from : four) peak = larger(peak, magnitudes(from + col));
        store(peaks + col, peak);
      }
      for (; col < cols; ++col)
        for (const Bits* from : four) peaks[col] = larger<Bits>(peaks[col], from[col] & NO_SIGN);
    }
  }

  // The peaks of WORDS groups of `width` weights, one in each word.
  template <int width>
  FP8_INLINE U32 of_groups(const Bits* weights) {
    constexpr int leaf = width > LANES ? width : LANES;
    const U32 peaks = U32(fold<leaf, WORDS * width / leaf>(weights));
    return dtype == F32 ? peaks : U32(larger(Vector(peaks >> 16), Vector(peaks & 0xFFFFu)));
  }

  // A leaf is one group, or one vector of narrower groups. Each level of the tree above the leaves
  // merges neighbouring words, and so halves the words that a group takes.
  template <int leaf, int leaves>
  FP8_INLINE Vector fold(const Bits* weights) {
    if constexpr (leaves == 1) {
      Vector peak = magnitudes(weights);
      for (int col = LANES; col < leaf; col += LANES)
        peak = larger(peak, magnitudes(weights + col));
      return peak;
    } else {
      const U32 a = U32(fold<leaf, leaves / 2>(weights));
      const U32 b = U32(fold<leaf, leaves / 2>(weights + leaf * leaves / 2));
      return larger(Vector(even_words(a, b)), Vector(odd_words(a, b)));
    }
  }
};

}  // namespace
