// Calibrated rounding on the CPU. A panel's columns often lie a power of two apart, and would evict
// each other from the cache. So a strip of rows is copied out, rounded and copied back.
#pragma once

#include "../feedback.h"
#include "vectors.h"

namespace {

using PanelJob = FeedbackJob<float, uint8_t>;

constexpr int STRIP_ROWS = CACHE_LINE, STRIP_VECTORS = STRIP_ROWS / WORDS;

template <Format format>
FP8_INLINE void round_strip(const PanelJob& job, int64_t first, int rows) {
  Floats values[PANEL_COLUMNS * STRIP_VECTORS], given[PANEL_COLUMNS * STRIP_VECTORS];
  U32 codes[PANEL_COLUMNS * STRIP_VECTORS], chosen[PANEL_COLUMNS / GROUP * STRIP_VECTORS];
  const auto copy_in = [&](Floats* to, const float* from) {
    for (int column = 0; column < job.columns; ++column, to += STRIP_VECTORS) {
      if (rows < STRIP_ROWS) memset(to, 0, STRIP_ROWS * sizeof(float));
      memcpy(to, from + column * job.rows + first, rows * sizeof(float));
    }
  };
  const auto copy_bytes_out = [&](uint8_t* to, const U32* from, int columns) {
    for (int column = 0; column < columns; ++column) {
      I8 bytes[STRIP_VECTORS / 4];
      for (I8& four : bytes) four = low_bytes(from[0], from[1], from[2], from[3]), from += 4;
      memcpy(to + column * job.rows + first, bytes, rows);
    }
  };

  copy_in(values, job.values);
  if (format == FP8) copy_in(given, job.given_scales);
  const FeedbackJob<Floats, U32> strip = {values,        job.feedback, job.importance,
                                          given,         chosen,       codes,
                                          STRIP_VECTORS, job.columns,  job.global_scale};
  for (int vector = 0; vector < STRIP_VECTORS; ++vector) round_row<format, U32>(strip, vector);
  for (int column = 0; column < job.columns; ++column)
    memcpy(job.values + column * job.rows + first, values + column * STRIP_VECTORS,
           rows * sizeof(float));
  copy_bytes_out(job.codes, codes, job.columns);
  if (format != FP8) copy_bytes_out(job.chosen_scales, chosen, job.columns / TILE<format>);
}

template <Format format>
__attribute__((flatten, noinline)) void round_rows(const PanelJob& job, int64_t start,
                                                   int64_t stop) {
  for (int64_t first = start; first < stop; first += STRIP_ROWS)
    round_strip<format>(job, first, smaller<int64_t>(stop - first, STRIP_ROWS));
}

void round_panel(const PanelJob& job, Format format, int64_t start, int64_t stop) {
  if (format == FP8) round_rows<FP8>(job, start, stop);
  if (format == NVFP4) round_rows<NVFP4>(job, start, stop);
  if (format == MXFP4) round_rows<MXFP4>(job, start, stop);
}

}  // namespace
