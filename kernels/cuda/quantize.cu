// The fused CUDA kernel. A team of threads reads one block into registers, agrees on its largest
// magnitude, forms the scale, casts and writes: each weight crosses the memory bus once.
//
// fp8convert/quant/nvrtc.py compiles it once for each choice of these macros:
//   DTYPE, SCALE_RULE        values of the enums in fp8.h
//   BLOCK_ROWS, BLOCK_COLS   powers of two; at least 8 columns
//   TEAM, THREADS            threads for one block, and in one thread block (a multiple of TEAM)
//   HARDWARE_CAST            1 for the cvt instruction (sm_89 and later), 0 for fp8::e4m3
#include "fp8.h"

using namespace fp8;

constexpr Dtype dtype = Dtype(DTYPE);
constexpr ScaleRule rule = ScaleRule(SCALE_RULE);
constexpr int WEIGHT_BYTES = dtype == F32 ? 4 : 2;

// A thread moves runs of 8 weights: 16-byte loads, and an 8-byte store.
constexpr int RUN = 8;
constexpr int RUN_WORDS = RUN * WEIGHT_BYTES / 4;
constexpr int RUNS_IN_ROW = BLOCK_COLS / RUN;
constexpr int ROWS_IN_PASS = TEAM / RUNS_IN_ROW;
constexpr int PASSES = BLOCK_ROWS / ROWS_IN_PASS;
static_assert(PASSES * TEAM * RUN == BLOCK_ROWS * BLOCK_COLS, "the team must tile the block");

struct alignas(16) Run {
  unsigned words[RUN_WORDS];
};
struct alignas(8) Codes {
  unsigned words[2];
};

// The first `count` weights of a run that may be cut short or unaligned. The rest read as zero.
FP8_INLINE Run load_ragged(const char* from, long long count) {
  Run run = {};
#pragma unroll
  for (int i = 0; i < RUN; ++i) {
    if (i >= count) continue;
    if constexpr (dtype == F32) run.words[i] = ((const unsigned*)from)[i];
    else run.words[i / 2] |= unsigned(((const unsigned short*)from)[i]) << (i % 2 * 16);
  }
  return run;
}

FP8_INLINE void store_ragged(unsigned char* to, Codes codes, long long count) {
#pragma unroll
  for (int i = 0; i < RUN; ++i)
    if (i < count) to[i] = codes.words[i / 4] >> (i % 4 * 8);
}

FP8_INLINE unsigned peak_of(const Run (&runs)[PASSES]) {
  unsigned peak = 0;
#pragma unroll
  for (const Run& run : runs)
#pragma unroll
    for (unsigned word : run.words)
      peak = dtype == F32 ? larger(peak, word & 0x7FFFFFFFu) : __vmaxu2(peak, word & 0x7FFF7FFFu);
  return dtype == F32 ? peak : larger(peak >> 16, peak & 0xFFFFu);
}

// Every thread of the thread block must call this, even one with no block to work on.
FP8_INLINE unsigned team_max(unsigned value) {
#pragma unroll
  for (int distance = 1; distance < TEAM && distance < 32; distance *= 2)
    value = larger(value, __shfl_xor_sync(0xFFFFFFFFu, value, distance));
  if constexpr (TEAM > 32) {
    __shared__ unsigned of_warp[THREADS / 32];
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
#pragma unroll
    for (int warp = 0; warp < TEAM / 32; ++warp)
      value = larger(value, of_warp[threadIdx.x / TEAM * (TEAM / 32) + warp]);
  }
  return value;
}

FP8_INLINE float weight_at(const Run& run, int i) {
  if constexpr (dtype == F32) return bit_cast<float>(run.words[i]);
  const unsigned word = run.words[i / 2];
  const unsigned bits = i % 2 ? word >> 16 : word & 0xFFFFu;
#ifdef __CUDA_ARCH__
  if constexpr (dtype == F16) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)bits));
    return value;
  }
#endif
  return widen<dtype, float>(bits);
}

FP8_INLINE unsigned two_codes(float first, float second) {
#if HARDWARE_CAST
  unsigned short pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
  return pair;
#else
  return e4m3<unsigned>(first) | e4m3<unsigned>(second) << 8;
#endif
}

// weight / scale, with the one rounding of a true division but not its cost.
FP8_INLINE float divide(float weight, float scale, float reciprocal) {
  const float estimate = weight * reciprocal;
  if constexpr (rule == POWER_OF_TWO) return estimate;  // this reciprocal is exact
  if constexpr (dtype == F32) return weight / scale;
  // A fused multiply-add gives the estimate's excess exactly, and a second takes it off. The tests
  // try every pair of 16-bit mantissas. With a scale above 2^-90, the excess underflows only where
  // the code is zero anyway. Written with these signs, -0 stays -0.
  return fmaf(-fmaf(estimate, scale, -weight), reciprocal, estimate);
}

FP8_INLINE Codes cast(const Run& run, float scale) {
  const float reciprocal = 1 / scale;
  const auto scaled = [&](int i) { return divide(weight_at(run, i), scale, reciprocal); };
  Codes codes = {};
#pragma unroll
  for (int i = 0; i < RUN; i += 2)
    codes.words[i / 4] |= two_codes(scaled(i), scaled(i + 1)) << (i % 4 * 8);
  return codes;
}

// `weights` and `codes` are [rows, cols] in C order; `scales` has one float for each block.
extern "C" __global__ void __launch_bounds__(THREADS)
    quantize(const char* __restrict__ weights, unsigned char* __restrict__ codes,
             float* __restrict__ scales, long long rows, long long cols, float floor) {
  const unsigned blocks_in_row = (cols + BLOCK_COLS - 1) / BLOCK_COLS;
  const unsigned block = blockIdx.x * (THREADS / TEAM) + threadIdx.x / TEAM;
  const unsigned member = threadIdx.x % TEAM;
  const long long row = (long long)(block / blocks_in_row) * BLOCK_ROWS + member / RUNS_IN_ROW;
  const long long col =
      (long long)(block % blocks_in_row) * BLOCK_COLS + member % RUNS_IN_ROW * RUN;
  const long long first = row * cols + col, pass = ROWS_IN_PASS * cols;

  const bool aligned = (size_t(weights) % 16 | size_t(codes) % 8 | cols % RUN) == 0;
  const bool whole = aligned && col < cols && row + (PASSES - 1) * ROWS_IN_PASS < rows;
  const auto left_in = [&](int i) { return row + i * ROWS_IN_PASS < rows ? cols - col : 0; };

  Run runs[PASSES];
  if (whole) {
#pragma unroll
    for (int i = 0; i < PASSES; ++i)
      runs[i] = *(const Run*)(weights + (first + i * pass) * WEIGHT_BYTES);
  } else {
#pragma unroll
    for (int i = 0; i < PASSES; ++i)
      runs[i] = load_ragged(weights + (first + i * pass) * WEIGHT_BYTES, left_in(i));
  }

  const float scale = block_scale<dtype>(team_max(peak_of(runs)), rule, floor);
  if (member == 0 && row < rows) scales[block] = scale;

#pragma unroll
  for (int i = 0; i < PASSES; ++i) {
    const Codes run = cast(runs[i], scale);
    if (whole) *(Codes*)(codes + first + i * pass) = run;
    else store_ragged(codes + first + i * pass, run, left_in(i));
  }
}
