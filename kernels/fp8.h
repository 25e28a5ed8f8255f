// The number formats that the CPU and CUDA kernels share, and the casts between them.
// fp8convert/quant/reference.py is the specification.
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

// The same numbers as Dtype in fp8convert/quant/backend.py.
enum Dtype { BF16 = 0, F16 = 1, F32 = 2 };

constexpr int WHOLE = -1;  // as a block's side: all of the weight's

constexpr unsigned EXPONENT = 0x7F800000u;  // float32's exponent field
constexpr unsigned MANTISSA = 0x007FFFFFu;
constexpr unsigned QUIET_NAN = 0x7FC00000u;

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

// The value of a weight, from its zero-extended bits.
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
    const U normal = fields < (31u << 23) ? fields + (112u << 23) : fields | EXPONENT;
    return bit_cast<F>((fields <= MANTISSA ? subnormal : normal) | bits >> 15 << 31);
  }
}

// The nearest bf16, ties to even, as a float32. A NaN may become another value.
template <class U, class F>
FP8_INLINE F to_bf16(F x) {
  const U bits = bit_cast<U>(x);
  return bit_cast<F>((bits + 0x7FFFu + (bits >> 16 & 1u)) & 0xFFFF0000u);
}

// The code, without the sign, of a small float format's nearest value, ties to even. The format
// has `digits` mantissa bits, and its normal numbers begin at 2^lowest.
//
// Codes in the binade 2^e lie 2^(e-digits) apart, and the subnormal ones lie as in the lowest.
// That is also the spacing of float32 at 2^(e+23-digits), so adding that number makes the hardware
// round, and leaves the count of steps in the low bits. Each higher binade adds 2^digits codes.
template <int digits, int lowest, class F, class U>
FP8_INLINE U nearest_code(U magnitude) {
  constexpr unsigned lowest_binade = unsigned(127 + lowest) << 23, dropped = 23 - digits;
  const U binade = larger(magnitude & EXPONENT, U{} + lowest_binade);
  const U sum = bit_cast<U>(bit_cast<F>(magnitude) + bit_cast<F>(binade + (dropped << 23)));
  return (sum & ((4u << digits) - 1)) + ((binade - lowest_binade) >> dropped);
}

// The e4m3fn code of x: nearest, ties to even, clamped to 448, with the sign of zero kept.
template <class U, class F>
FP8_INLINE U e4m3(F x) {
  constexpr unsigned bits_of_448 = 0x43E00000u;
  const U bits = bit_cast<U>(x);
  return nearest_code<3, -6, F>(smaller(bits & 0x7FFFFFFFu, U{} + bits_of_448)) |
         (bits >> 24 & 0x80u);
}

// Shifted into the fields of an fp16, a code is worth 1/256 of its value.
template <class T>
FP8_INLINE T half_of(T code) {
  return (code & 0x7F) == 0x7F ? T(0x7E00) : T(T(code + (code & 0x80)) << 7);
}

// The bits of x in `dtype`: nearest, ties to even. Every NaN comes out as the same one.
template <Dtype dtype, class U, class F>
FP8_INLINE U narrowed(F x) {
  constexpr unsigned bits_of_65536 = 0x47800000u;  // where fp16's infinity lies
  U bits = bit_cast<U>(x);
  if constexpr (dtype == BF16) bits = bit_cast<U>(to_bf16<U>(x)) >> 16;
  if constexpr (dtype == F16)
    bits = nearest_code<10, -14, F>(smaller(bits & 0x7FFFFFFFu, U{} + bits_of_65536)) |
           bits >> 31 << 15;
  return x == x ? bits : U{} + (dtype == F32 ? QUIET_NAN : dtype == BF16 ? 0x7FC0u : 0x7E00u);
}

}  // namespace fp8
