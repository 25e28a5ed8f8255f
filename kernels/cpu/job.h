// What Python hands to a CPU kernel. _Job in fp8convert/quant/cpu.py has the same fields.
#pragma once

#include <stdint.h>

#include "../fp8.h"

#define FP8_EXPORT extern "C" __attribute__((visibility("default")))

struct Job {
  const void* weights;  // [rows, cols], C order
  uint8_t* codes;       // [rows, cols]
  float* scales;        // [ceil(rows / block_rows), ceil(cols / block_cols)]
  int64_t rows, cols;
  int32_t block_rows, block_cols;
  fp8::Dtype dtype;
  fp8::ScaleRule rule;
  float floor;
};
