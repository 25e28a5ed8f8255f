// Codes and scales back to weights. The compiler vectorizes the inner loop for each version.
#pragma once

#include "vectors.h"

namespace {

template <Dtype dtype>
void dequantize_as(const Job job) {
  const int64_t height = job.block_rows == WHOLE ? job.rows : job.block_rows;
  const int64_t width = job.block_cols == WHOLE ? job.cols : job.block_cols;
  const int64_t across = (job.cols + width - 1) / width;
  for (int64_t row = 0; row < job.rows; ++row) {
    const uint8_t* __restrict codes = job.codes + row * job.cols;
    auto* __restrict weights = static_cast<BitsOf<dtype>*>(job.weights) + row * job.cols;
    int64_t block = row / height * across;
    for (int64_t start = 0; start < job.cols; start += width) {
      const float scale = load_scale(job.scales, block++, job.recipe.scale_bytes);
      const int64_t end = smaller(start + width, job.cols);
      for (int64_t col = start; col < end; ++col)
        weights[col] = dequantized<dtype>(codes[col], scale);
    }
  }
}

inline void dequantize(const Job& job) {
  if (job.dtype == BF16) dequantize_as<BF16>(job);
  if (job.dtype == F16) dequantize_as<F16>(job);
  if (job.dtype == F32) dequantize_as<F32>(job);
}

}  // namespace
