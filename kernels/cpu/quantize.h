// The CPU kernel, written once in GCC's and Clang's vector types. A version defines VECTOR_BYTES,
// includes this file, and supplies the few operations that those types cannot express well.
//
// A panel (one row of blocks, a few blocks wide) is read twice: for each column's largest
// magnitude, then, from cache, for the cast. Both passes go by column, so any block width works.
#pragma once

#include "job.h"

// Each version is compiled for another instruction set, so the linker must share nothing.
namespace {

using namespace fp8;

template <class T>
struct VectorOf {
  typedef T type __attribute__((vector_size(VECTOR_BYTES)));
};
using I8 = VectorOf<int8_t>::type;
using I16 = VectorOf<int16_t>::type;
using U32 = VectorOf<uint32_t>::type;
using Floats = VectorOf<float>::type;

inline I16 saturating_sub(I16 a, I16 b);  // of values that are not negative, and stops at 0
inline U32 load_zero_extended(const uint16_t* from);
inline Floats load_halves(const uint16_t* from);
inline I8 narrow(I16 a, I16 b);  // saturating
inline bool any_below(I8 bytes, int8_t bound);
inline I8 low_bytes(U32 a, U32 b, U32 c, U32 d);
inline void store_past_cache(uint8_t* aligned, I8 bytes);

constexpr int STEP = VECTOR_BYTES;  // weights per iteration: one vector of codes
constexpr int PANEL_COLS = 1024;    // two panels of 128 bf16 rows fit in a core's L2 cache
constexpr int CACHE_LINE = 64;
// This many codes would leave the cache before anyone read them, so they are not stored in it.
constexpr int64_t TOO_MANY_TO_CACHE = 32 << 20;

template <class V>
FP8_INLINE V load(const void* from) {
  V vector;
  memcpy(&vector, from, sizeof vector);
  return vector;
}

// Weights travel as their bits. Magnitudes are signed, since SSE2 has only that maximum.
template <Dtype dtype>
struct Types {
  using Bits = uint16_t;
  using Magnitude = int16_t;
};
template <>
struct Types<F32> {
  using Bits = uint32_t;
  using Magnitude = int32_t;
};

// --- The cast in 16-bit integers: bf16 weights under a power-of-two scale ---

// The origin is the bits of scale * 2^-7. Subtracting it from a magnitude's bits divides by the
// scale, and leaves e4m3's exponent above bf16's 7 mantissa bits: a code with 4 bits to round off.
FP8_INLINE int16_t origin_of(float scale) { return (bit_cast<unsigned>(scale) >> 16) - (7 << 7); }

// Under a smaller scale, bf16's own subnormals would not all round to zero.
constexpr float LEAST_INTEGER_SCALE = 0x1p-115f;

// Drops `bits` bits: to nearest, ties to even.
template <int bits>
FP8_INLINE I16 round_off(I16 x) {
  constexpr int16_t under_half = (1 << (bits - 1)) - 1;
  return (x + under_half + (x >> bits & 1)) >> bits;
}

// The code of any quotient, subnormal or not. y counts 128 for each binade above 2^-11, and we want
// 256 times the unrounded code. That is y itself around half the least code (2^-10, y = 128), and
// its slope doubles at each of the codes 1, 2, 4 and 8, where the normal codes begin.
FP8_INLINE I16 any_code(I16 quotient) {
  I16 y = larger(quotient + 512, I16{});
  y += saturating_sub(y, I16{} + 256);
  y += saturating_sub(y, I16{} + 512);
  y += saturating_sub(y, I16{} + 1024);
  y += saturating_sub(y, I16{} + 2048);
  return round_off<8>(y);
}

FP8_INLINE I8 cast_integers(const uint16_t* weights, const int16_t* origins) {
  const I16 a = load<I16>(weights), b = load<I16>(weights + STEP / 2);
  const I16 a_quotient = (a & 0x7FFF) - load<I16>(origins);
  const I16 b_quotient = (b & 0x7FFF) - load<I16>(origins + STEP / 2);
  I8 codes = narrow(round_off<4>(a_quotient), round_off<4>(b_quotient));
  // Codes below 8 are subnormal: about one in 5,000, unless the block has a large outlier.
  if (any_below(codes, 8)) codes = narrow(any_code(a_quotient), any_code(b_quotient));
  return codes | (narrow(a, b) & -128);
}

// --- The cast in float32: everything else ---

template <Dtype dtype>
FP8_INLINE Floats load_floats(const typename Types<dtype>::Bits* from) {
  if constexpr (dtype == F32) return load<Floats>(from);
  if constexpr (dtype == F16) return load_halves(from);
  if constexpr (dtype == BF16) return widen<BF16, Floats>(load_zero_extended(from));
}

template <Dtype dtype, bool divide>
FP8_INLINE I8 cast_floats(const typename Types<dtype>::Bits* weights, const float* operands) {
  const auto quarter = [&](int i) {
    const Floats weight = load_floats<dtype>(weights + i), operand = load<Floats>(operands + i);
    return e4m3<U32>(divide ? weight / operand : weight * operand);
  };
  return low_bytes(quarter(0), quarter(STEP / 4), quarter(STEP / 2), quarter(STEP / 4 * 3));
}

// --- A panel ---

template <Dtype dtype>
struct Panel {
  using Bits = typename Types<dtype>::Bits;
  using Magnitude = typename Types<dtype>::Magnitude;

  const Job& job;
  const Bits* weights;
  uint8_t* codes;
  float* scales;
  int rows, cols;
  int64_t to_next;  // weights from this panel's start to the next one's

  void find_scales() const {
    using Vector = typename VectorOf<Magnitude>::type;
    constexpr int lanes = sizeof(Vector) / sizeof(Magnitude);
    constexpr Magnitude no_sign = Bits(~0u) >> 1;
    alignas(CACHE_LINE) Magnitude peaks[PANEL_COLS] = {};
    // Four rows at a time, to spare loads and stores of the peaks. Reading one twice does no harm.
    for (int row = 0; row < rows; row += 4) {
      const Bits* four[4];
      for (int i = 0; i < 4; ++i) four[i] = weights + smaller(row + i, rows - 1) * job.cols;
      int col = 0;
      for (; col + lanes <= cols; col += lanes) {
        Vector peak = load<Vector>(peaks + col);
        for (const Bits* from : four) peak = larger(peak, load<Vector>(from + col) & no_sign);
        memcpy(peaks + col, &peak, sizeof peak);
      }
      for (; col < cols; ++col)
        for (const Bits* from : four)
          peaks[col] = larger<Magnitude>(peaks[col], from[col] & no_sign);
    }
    for (int block = 0, start = 0; start < cols; ++block, start += job.block_cols) {
      Magnitude peak = 0;
      const int end = smaller(start + job.block_cols, cols);
      for (int col = start; col < end; ++col) peak = larger(peak, peaks[col]);
      scales[block] = block_scale<dtype>(peak, job.rule, job.floor);
    }
  }

  // Runs `step` over the panel, giving each column the operand made from its block's scale.
  template <class Operand, I8 step(const Bits*, const Operand*), class MakeOperand>
  void cast(MakeOperand operand_of) const {
    alignas(CACHE_LINE) Operand operands[PANEL_COLS] = {};
    for (int block = 0, start = 0; start < cols; ++block, start += job.block_cols) {
      const Operand operand = operand_of(scales[block]);
      const int end = smaller(start + job.block_cols, cols);
      for (int col = start; col < end; ++col) operands[col] = operand;
    }
    // Locals, because a store of bytes may alias any member.
    const int whole = cols / STEP * STEP, rest = cols - whole;
    const int64_t ahead = to_next * sizeof(Bits);
    const bool past_cache =
        job.rows * job.cols >= TOO_MANY_TO_CACHE && (uintptr_t(codes) | job.cols) % STEP == 0;
    for (int row = 0; row < rows; ++row) {
      const Bits* from = weights + row * job.cols;
      uint8_t* to = codes + row * job.cols;
      for (int col = 0; col < whole; col += STEP) {
        // Memory delivers the next panel while this one keeps the core busy.
        for (unsigned byte = 0; byte < STEP * sizeof(Bits); byte += CACHE_LINE)
          __builtin_prefetch((const void*)(uintptr_t(from + col) + ahead + byte), 0, 1);
        const I8 bytes = step(from + col, operands + col);
        if (past_cache) store_past_cache(to + col, bytes);
        else memcpy(to + col, &bytes, STEP);
      }
      if (rest) {
        Bits padded[STEP] = {};
        memcpy(padded, from + whole, rest * sizeof(Bits));
        const I8 bytes = step(padded, operands + whole);
        memcpy(to + whole, &bytes, rest);
      }
    }
  }

  void quantize() const {
    find_scales();
    if (job.rule != POWER_OF_TWO)
      return cast<float, cast_floats<dtype, true>>([](float scale) { return scale; });
    if constexpr (dtype == BF16)
      if (job.floor / 448 >= LEAST_INTEGER_SCALE) return cast<int16_t, cast_integers>(origin_of);
    // The reciprocal of a power of two is exact, so the product is the quotient.
    cast<float, cast_floats<dtype, false>>([](float scale) { return 1 / scale; });
  }
};

template <Dtype dtype>
void quantize_panels(const Job& job) {
  const auto* weights = static_cast<const typename Types<dtype>::Bits*>(job.weights);
  const int64_t width = PANEL_COLS / job.block_cols * job.block_cols;
  float* scales = job.scales;
  for (int64_t row = 0; row < job.rows; row += job.block_rows) {
    const int rows = smaller<int64_t>(job.block_rows, job.rows - row);
    for (int64_t col = 0; col < job.cols; col += width) {
      const int cols = smaller(width, job.cols - col);
      const int64_t at = row * job.cols + col;
      const int64_t to_next = col + width < job.cols ? width : rows * job.cols - col;
      Panel<dtype>{job, weights + at, job.codes + at, scales, rows, cols, to_next}.quantize();
      scales += (cols + job.block_cols - 1) / job.block_cols;
    }
  }
}

inline void quantize(const Job& job) {
  if (job.dtype == BF16) quantize_panels<BF16>(job);
  if (job.dtype == F16) quantize_panels<F16>(job);
  if (job.dtype == F32) quantize_panels<F32>(job);
}

}  // namespace
