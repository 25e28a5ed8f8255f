// One vector of codes, from as many weights and their operands.
#pragma once

#include "vectors.h"

namespace {

constexpr int STEP = VECTOR_BYTES;  // weights in one cast

// An operand is a 32-bit word. bf16 weights are cast in pairs, each of which fills a word too.
template <Dtype dtype>
constexpr int WEIGHTS_FOR_OPERAND = dtype == BF16 ? 2 : 1;

// Where bf16 weights are divided quickly, each operand has its reciprocal this many words on.
constexpr int TO_RECIPROCALS = 2048 + 2 * WORDS;

// --- bf16 weights, in 16-bit integers ---

// The origin is the bits of scale * 2^-7. Subtracting it from a magnitude's bits divides by a
// power-of-two scale, and leaves e4m3's exponent above bf16's 7 mantissa bits: a code with 4 bits
// to round off. That is what "quotient" means below.
constexpr int16_t ORIGIN_OF_ONE = (127 - 7) << 7;

FP8_INLINE U32 pairs_of_origins(Floats scales) {
  const U32 origins = (U32(scales) >> 16) - (7 << 7);
  return origins | origins << 16;
}

// Under a smaller scale, bf16's own subnormals would not all round to zero.
constexpr float LEAST_INTEGER_SCALE = 0x1p-115f;

constexpr int8_t CODE_OF_448 = 0x7E;

// The code of any quotient, subnormal or not. y counts 128 for each binade above 2^-11, and we want
// 256 times the unrounded code. That is y itself around half the least code (2^-10, y = 128), and
// its slope doubles at each of the codes 1, 2, 4 and 8, where the normal codes begin.
template <bool clamp>
FP8_INLINE I16 any_code(I16 quotient) {
  if constexpr (clamp) quotient = smaller(quotient, I16{} + int16_t(CODE_OF_448 << 4));
  I16 y = larger(quotient + 512, I16{});
  y += saturating_sub(y, I16{} + 256);
  y += saturating_sub(y, I16{} + 512);
  y += saturating_sub(y, I16{} + 1024);
  y += saturating_sub(y, I16{} + 2048);
  return (y + 127 + (y >> 8 & 1)) >> 8;  // to nearest, ties to even
}

// `quotient_of` takes magnitudes and their operands. Without `clamp`, none may be above 448.
template <I16 quotient_of(I16, const uint32_t*), bool clamp>
struct Bf16Cast {
  I16 a, b, a_quotient, b_quotient;

  Bf16Cast(const uint16_t* weights, const uint32_t* operands)
      : a(load<I16>(weights)),
        b(load<I16>(weights + STEP / 2)),
        a_quotient(quotient_of(a & 0x7FFF, operands)),
        b_quotient(quotient_of(b & 0x7FFF, operands + WORDS)) {}

  I8 ties_up() const { return pack(sixteenth(a_quotient), sixteenth(b_quotient)); }
  I8 with_signs(I8 codes) const { return in_order(codes | (pack(a, b) & -128)); }

  // Codes below 8 are subnormal: about one in 5,000, unless the block has a large outlier.
  bool quick_is_wrong() const { return any_below(ties_up(), 8); }

  I8 quick() const {
    // A tie above an even code has the low bits 0'1000. A true comparison is -1.
    const I8 codes = ties_up() + (pack(a_quotient & 31, b_quotient & 31) == 8);
    return with_signs(clamp ? smaller(codes, I8{} + CODE_OF_448) : codes);
  }

  I8 exact() const {
    return with_signs(pack(any_code<clamp>(a_quotient), any_code<clamp>(b_quotient)));
  }
};

FP8_INLINE I16 by_origins(I16 magnitudes, const uint32_t* origins) {
  return magnitudes - load<I16>(origins);
}

// Any other scale is applied in float32, and the result is cut back to 16 bits.
template <CodeRule rule, bool quickly>
FP8_INLINE I16 by_floats(I16 magnitudes, const uint32_t* operands) {
  const auto scaled = [&](U32 bits) {
    const Floats weights = Floats(bits), operand = load<Floats>(operands);
    if constexpr (!quickly) return U32(apply<rule>(weights, operand));
    else
      return U32(
          apply_quickly<rule>(weights, operand, load<Floats>(operands + TO_RECIPROCALS), fused));
  };
  const U32 even = scaled(U32(magnitudes) << 16), odd = scaled(U32(magnitudes) & 0xFFFF0000u);
  const I16 kept = weave(even >> 16, odd), cut = weave(even, odd << 16);
  const auto any = [](I16 bits) { return I16(smaller(U16(bits), U16{} + 1)); };
  // Round up if more than half was cut, or just half from an odd number.
  if constexpr (rule == DIVIDE_TO_BF16)
    return kept + any(saturating_sub(cut | (kept & 1), I16(U16{} + 0x8000))) - ORIGIN_OF_ONE;
  // The last bit remembers that something was cut, so that no tie is made of what was none.
  else return (kept | any(cut)) - ORIGIN_OF_ONE;
}

// --- fp16 and fp32 weights, in floats ---

template <Dtype dtype, CodeRule rule>
struct FloatCast {
  const BitsOf<dtype>* weights;
  const uint32_t* operands;

  U32 quarter(int first) const {
    Floats weight;
    if constexpr (dtype == F16) weight = load_halves(weights + first);
    else weight = load<Floats>(weights + first);
    const Floats scaled = apply<rule>(weight, load<Floats>(operands + first));
    return e4m3<U32>(rule == DIVIDE_TO_BF16 ? to_bf16<U32>(scaled) : scaled);
  }

  bool quick_is_wrong() const { return false; }
  I8 quick() const { return exact(); }
  I8 exact() const {
    return low_bytes(quarter(0), quarter(WORDS), quarter(2 * WORDS), quarter(3 * WORDS));
  }
};

}  // namespace
