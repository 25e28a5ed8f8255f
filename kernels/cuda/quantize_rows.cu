// One scale for each row. A row may not fit in registers, so its thread block reads it twice, the
// second time from cache. If `amax` is not null, it has each matrix's largest magnitude, which then
// stands for every row's, and each row is read once.
#include "runs.h"

constexpr int PASSES = 4;
constexpr int PASS = THREADS * RUN;
static_assert(TEAM == THREADS, "a thread block takes one row");

extern "C" __global__ void __launch_bounds__(THREADS)
    kernel(const Inputs inputs, unsigned char* __restrict__ codes, void* __restrict__ scales,
           long long rows, long long cols, const float* __restrict__ amax) {
  const long long row = matrix() * rows + blockIdx.x;
  const char* weights = inputs.at[matrix()] + blockIdx.x * cols * WEIGHT_BYTES;
  codes += row * cols;
  const bool aligned = runs_are_aligned(weights, codes, cols);

  // Calls `use` with this thread's runs of the row, PASSES at a time.
  const auto sweep = [&](auto use) {
    for (long long col = threadIdx.x * RUN; col < cols; col += PASSES * PASS) {
      const auto left = [&](int i) { return cols - col - i * PASS; };
      Run runs[PASSES] = {};
#pragma unroll
      for (int i = 0; i < PASSES; ++i) {
        const char* from = weights + (col + i * PASS) * WEIGHT_BYTES;
        if (left(i) > 0) runs[i] = aligned ? *(const Run*)from : load_ragged(from, left(i));
      }
      use(runs, col, left);
    }
  };

  unsigned peak = 0;
  if (!amax) sweep([&](auto& runs, long long, auto) { peak = larger(peak, peak_of(runs)); });
  const auto scaling = scaling_of<unsigned>(amax ? amax[matrix()] : team_amax(peak), recipe());
  if (threadIdx.x == 0) store_scale(scales, row, recipe().scale_bytes, scaling.scale);

  sweep([&](auto& runs, long long col, auto left) {
    Codes cast_runs[PASSES];
    cast(runs, scaling.operand, cast_runs);
#pragma unroll
    for (int i = 0; i < PASSES; ++i) {
      if (aligned && left(i) > 0) *(Codes*)(codes + col + i * PASS) = cast_runs[i];
      else store_ragged(codes + col + i * PASS, cast_runs[i], left(i));
    }
  });
}
