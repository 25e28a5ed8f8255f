// How far two matrices of weights or codes lie apart, against what their roundings allow.
// fp8convert/quant/measure.py is its specification, and has the same structures.
#pragma once

#include "vectors.h"

struct Side {
  const void* values;   // [rows, cols]
  const float* scales;  // null unless the values are codes
  fp8::Dtype dtype;     // of values that are not codes
  int32_t block_rows, block_cols;
  float relative, absolute;  // a value may be off by this much, beside half the step of a code
};

struct Measures {
  double error, norm;  // the sums of the squares of b - a, and of a
  int64_t differing, beyond;
  int64_t first_differing, first_beyond;  // or -1
};

namespace {

constexpr int CHUNK = 1024;  // columns; all four arrays stay in the first cache

struct Decoded {
  alignas(CACHE_LINE) float values[CHUNK], allowed[CHUNK];

  template <Dtype dtype>
  void from_weights(const Side side, const void* weights, int64_t first, int count) {
    const auto* __restrict bits = static_cast<const BitsOf<dtype>*>(weights) + first;
    for (int i = 0; i < count; ++i) {
      float value;
      if constexpr (dtype == F16) {
        const unsigned not_finite = -unsigned((bits[i] & 0x7C00u) == 0x7C00u) & QUIET_NAN;
        value =
            bit_cast<float>(bit_cast<unsigned>(widen<F16, float, unsigned>(bits[i])) | not_finite);
      } else {
        value = widen<dtype, float, unsigned>(bits[i]);
      }
      values[i] = value;
      allowed[i] = __builtin_fabsf(value) * side.relative + side.absolute;
    }
  }

  void from_codes(const Side side, int64_t row, int64_t col, int64_t cols, int count) {
    const auto* __restrict codes = static_cast<const uint8_t*>(side.values) + row * cols + col;
    const int64_t width = side.block_cols == WHOLE ? cols : side.block_cols;
    const int64_t down = side.block_rows == WHOLE ? 0 : row / side.block_rows;
    const float* scales = side.scales + down * ((cols + width - 1) / width) + col / width;
    for (int start = 0, end = smaller<int64_t>(width - col % width, count); start < count;
         start = end, end = smaller<int64_t>(end + width, count)) {
      const float scale = *scales++, size = __builtin_fabsf(scale);
      // Under MX's floor rule, the top code stands for all up to 512: four half steps.
      const unsigned saturating = bit_cast<unsigned>(scale) & MANTISSA ? 0 : 2u << 23;
      for (int i = start; i < end; ++i) {
        const unsigned code = codes[i], exponent = larger(code & 0x78u, 8u) << 20;
        const unsigned top = -unsigned((code & 0x7Fu) == 0x7Eu) & saturating;
        const float value = bit_cast<float>(dequantized<F32>(code, scale));
        values[i] = value;
        const float half_step = bit_cast<float>(exponent + (116u << 23) + top) * size;
        allowed[i] =
            half_step + ((half_step + __builtin_fabsf(value)) * side.relative + side.absolute);
      }
    }
  }

  void from(const Side& side, int64_t row, int64_t col, int64_t cols, int count) {
    const int64_t first = row * cols + col;
    if (side.scales) from_codes(side, row, col, cols, count);
    else if (side.dtype == BF16) from_weights<BF16>(side, side.values, first, count);
    else if (side.dtype == F16) from_weights<F16>(side, side.values, first, count);
    else from_weights<F32>(side, side.values, first, count);
    for (int i = count; i % WORDS; ++i) values[i] = allowed[i] = 0;
  }
};

inline void measure(const Side& a, const Side& b, int64_t rows, int64_t cols, Measures& all) {
  all = {0, 0, 0, 0, -1, -1};
  Decoded ours, theirs;
  for (int64_t row = 0; row < rows; ++row)
    for (int64_t col = 0; col < cols; col += CHUNK) {
      const int count = smaller<int64_t>(CHUNK, cols - col);
      ours.from(a, row, col, cols, count);
      theirs.from(b, row, col, cols, count);
      Floats error = {}, norm = {};
      U32 differing = {}, beyond = {};
      const auto is_beyond = [](auto x, auto y,
                                auto allowed) {  // true of NaN, not of equal infinities
        return (x != y) & !(larger(x - y, y - x) < allowed);
      };
      for (int i = 0; i < count; i += WORDS) {
        const Floats x = load<Floats>(ours.values + i), y = load<Floats>(theirs.values + i);
        const Floats allowed = load<Floats>(ours.allowed + i) + load<Floats>(theirs.allowed + i);
        error += (y - x) * (y - x);
        norm += x * x;
        differing -= U32(x != y);
        beyond -= U32(is_beyond(x, y, allowed));
      }
      for (int lane = 0; lane < WORDS; ++lane) {
        all.error += error[lane], all.norm += norm[lane];
        all.differing += differing[lane], all.beyond += beyond[lane];
      }
      for (int i = 0; all.differing && all.first_differing < 0; ++i)
        if (ours.values[i] != theirs.values[i]) all.first_differing = row * cols + col + i;
      for (int i = 0; all.beyond && all.first_beyond < 0; ++i)
        if (is_beyond(ours.values[i], theirs.values[i], ours.allowed[i] + theirs.allowed[i]))
          all.first_beyond = row * cols + col + i;
    }
}

}  // namespace
