// The arithmetic that the CPU and CUDA kernels share: a block's scale, and the cast to e4m3fn.
// fp8convert/quant/reference.py is its specification.
//
// Every step is one IEEE float32 operation, so build without fast-math or fused multiply-add.
// Templates over F and U take float and unsigned, or vectors of them. NVRTC has no system headers.
#pragma once

#ifdef __CUDACC__
#define FP8_INLINE static __device__ __forceinline__
#else
#include <string.h>
#define FP8_INLINE static inline __attribute__((always_inline))
#endif

namespace fp8 {

// The same numbers as Dtype and ScaleRule in fp8convert/quant/.
enum Dtype { BF16 = 0, F16 = 1, F32 = 2 };
enum ScaleRule { POWER_OF_TWO = 0, QUOTIENT = 1 };

constexpr unsigned EXPONENT = 0x7F800000u;  // float32's exponent field
constexpr unsigned MANTISSA = 0x007FFFFFu;

template <class To, class From>
FP8_INLINE To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
FP8_INLINE T larger(T a, T b) {
  return a > b ? a : b;
}

template <class T>
FP8_INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}

// The value of a finite weight, from its zero-extended bits.
template <Dtype dtype, class F, class U>
FP8_INLINE F widen(U bits) {
  if constexpr (dtype == F32) {
    return bit_cast<F>(bits);
  } else if constexpr (dtype == BF16) {
    return bit_cast<F>(bits << 16);
  } else {
    // Move the exponent's bias from 15 to 127. A subnormal is read as 1.m * 2^-14, less the 1.
    const U fields = (bits & 0x7FFFu) << 13;
    const U subnormal = bit_cast<U>(bit_cast<F>(fields + (113u << 23)) - 0x1p-14f);
    return bit_cast<F>((fields <= MANTISSA ? subnormal : fields + (112u << 23)) | bits >> 15 << 31);
  }
}

// A block's scale, from the largest of its weights' bits with the sign masked off. Such bits sort
// as the magnitudes do, with infinity and NaN on top: those give a NaN scale, and arbitrary codes.
template <Dtype dtype>
FP8_INLINE float block_scale(unsigned peak, ScaleRule rule, float floor) {
  constexpr unsigned infinity = dtype == BF16 ? 0x7F80u : dtype == F16 ? 0x7C00u : EXPONENT;
  if (peak >= infinity) return bit_cast<float>(0x7FC00000u);
  const float quotient = larger(widen<dtype, float>(peak), floor) / 448.0f;
  if (rule == QUOTIENT) return quotient;
  // Any set mantissa bit carries into the exponent: a ceil(log2()) with no rounding in it.
  return bit_cast<float>((bit_cast<unsigned>(quotient) + MANTISSA) & EXPONENT);
}

// The e4m3fn code of x: nearest, ties to even, clamped to 448, with the sign of zero kept.
//
// Codes in the binade 2^e lie 2^(e-3) apart, and the subnormal ones lie as in the binade 2^-6.
// That is also the spacing of float32 at 2^(e+20), so adding that number makes the hardware round,
// and leaves the count of steps (0 to 16) in the low bits. Each binade above 2^-6 adds 8 codes.
template <class U, class F>
FP8_INLINE U e4m3(F x) {
  constexpr unsigned lowest_binade = (127u - 6) << 23, bits_of_448 = 0x43E00000u;
  const U bits = bit_cast<U>(x);
  const U magnitude = smaller(bits & 0x7FFFFFFFu, U{} + bits_of_448);
  const U binade = larger(magnitude & EXPONENT, U{} + lowest_binade);
  const U steps = bit_cast<U>(bit_cast<F>(magnitude) + bit_cast<F>(binade + (20u << 23))) & 31u;
  return (steps + ((binade - lowest_binade) >> 20)) | (bits >> 24 & 0x80u);
}

}  // namespace fp8
