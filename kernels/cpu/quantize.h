// The CPU kernel. A panel (one row of blocks, some blocks wide) is read twice: for each block's
// largest magnitude, then, from cache, for the cast. Between the two, each column gets an operand.
#pragma once

#include "cast.h"
#include "peaks.h"

namespace {

constexpr int PANEL_COLS = 1024;      // two panels of 128 bf16 rows fit in a core's L2 cache
constexpr int ROW_PANEL_COLS = 4096;  // for blocks of one row; holds WORDS of the widest
// This many codes would leave the cache before anyone read them, so they are not stored in it.
constexpr int64_t TOO_MANY_TO_CACHE = 32 << 20;

template <Dtype dtype>
struct Panel {
  using Bits = BitsOf<dtype>;
  static constexpr int SHARING = WEIGHTS_FOR_OPERAND<dtype>;

  const Job& job;
  const Bits* weights;
  uint8_t* codes;
  int rows, cols;
  int64_t to_next;  // weights from this panel's start to the next one's

  Panel(const Job& job, int64_t row, int64_t col, int width)
      : job(job),
        weights(static_cast<const Bits*>(job.weights) + row * job.cols + col),
        codes(job.codes + row * job.cols + col),
        rows(smaller<int64_t>(job.block_rows, job.rows - row)),
        cols(smaller<int64_t>(width, job.cols - col)),
        to_next(col + width < job.cols ? width : rows * job.cols - col) {}

  template <I8 step(const Bits*, const uint32_t*)>
  void sweep(const uint32_t* operands) const {
    // Locals, because a store of bytes may alias any member.
    const int whole = cols / STEP * STEP, rest = cols - whole;
    const int64_t ahead = to_next * sizeof(Bits);
    const bool past_cache =
        job.rows * job.cols >= TOO_MANY_TO_CACHE && (uintptr_t(codes) | job.cols) % STEP == 0;
    for (int row = 0; row < rows; ++row) {
      const Bits* from = weights + row * job.cols;
      uint8_t* to = codes + row * job.cols;
      for (size_t col = 0; col < size_t(whole); col += STEP) {
        // Memory delivers the next panel while this one keeps the core busy.
        for (unsigned byte = 0; byte < STEP * sizeof(Bits); byte += CACHE_LINE)
          __builtin_prefetch((const void*)(uintptr_t(from + col) + ahead + byte), 0, 1);
        const I8 bytes =
            step(from + col, (const uint32_t*)((const char*)operands + col * 4 / SHARING));
        if (past_cache) store_past_cache(to + col, bytes);
        else store(to + col, bytes);
      }
      if (rest) {
        Bits padded[STEP] = {};
        memcpy(padded, from + whole, rest * sizeof(Bits));
        const I8 bytes = step(padded, operands + whole / SHARING);
        memcpy(to + whole, &bytes, rest);
      }
    }
  }

  // Whether scales from `least` up can be applied as origins, in place of float operands.
  static bool takes_origins(const Recipe& recipe, float least) {
    return dtype == BF16 && has_powers_of_two(recipe) && least >= LEAST_INTEGER_SCALE;
  }

  void cast_with(const uint32_t* operands, bool are_origins) const {
    if constexpr (dtype == BF16) {
      if (are_origins && job.recipe.scale_rule == MX_FLOOR)
        return sweep<cast_bf16<by_origins, true>>(operands);
      if (are_origins) return sweep<cast_bf16<by_origins, false>>(operands);
    }
    switch (applied_rule(job.recipe)) {
      case DIVIDE:
        return sweep<cast<dtype, DIVIDE>>(operands);
      case DIVIDE_TO_BF16:
        return sweep<cast<dtype, DIVIDE_TO_BF16>>(operands);
      case PRESCALE:
        return sweep<cast<dtype, PRESCALE>>(operands);
      default:
        return sweep<cast<dtype, MULTIPLIER>>(operands);
    }
  }

  // Gives `cols` columns one operand, and may run on to the end of a vector.
  FP8_INLINE void spread(uint32_t operand, int cols, uint32_t* operands) {
    for (int word = 0; word * SHARING < cols; word += WORDS)
      store(operands + word, U32{} + operand);
  }

  template <int block_cols>
  void quantize_blocks(int64_t first_scale) const {
    constexpr int span = WORDS * block_cols;  // the columns under one vector of scales
    const int spans = (cols + span - 1) / span, blocks = (cols + block_cols - 1) / block_cols;
    const Bits* peaks = weights;
    alignas(CACHE_LINE) Bits of_columns[ROW_PANEL_COLS];
    if (rows > 1 || cols % span) {
      memset(of_columns, 0, spans * span * sizeof(Bits));
      Peaks<dtype>::of_columns(weights, rows, cols, job.cols, of_columns);
      peaks = of_columns;
    }

    const Recipe recipe = job.recipe;
    alignas(CACHE_LINE) float scales[ROW_PANEL_COLS / block_cols];
    alignas(CACHE_LINE) uint32_t of_blocks[ROW_PANEL_COLS / block_cols];
    for (int i = 0; i < spans; ++i) {
      const U32 peak = Peaks<dtype>::template of_groups<block_cols>(peaks + i * span);
      const auto scaling = scaling_of<U32>(magnitude_of<dtype, Floats>(peak), recipe);
      store(scales + i * WORDS, scaling.scale);
      store(of_blocks + i * WORDS, scaling.operand);
    }
    int32_t least = QUIET_NAN;  // as bits, since compilers do not vectorize a minimum of floats
    for (int i = 0; i < blocks; ++i) least = smaller(least, bit_cast<int32_t>(scales[i]));
    const bool origins = takes_origins(recipe, bit_cast<float>(least));
    for (int i = 0; origins && i < blocks; i += WORDS)
      store(of_blocks + i, pairs_of_origins(load<Floats>(scales + i)));
    store_scales(scales, blocks, first_scale);

    alignas(CACHE_LINE) uint32_t operands[ROW_PANEL_COLS / SHARING + WORDS];
    // Whole spans, since the last cast of a row reads operands beyond its columns.
    for (int i = 0; i < spans * WORDS; ++i)
      spread(of_blocks[i], block_cols, operands + i * (block_cols / SHARING));
    cast_with(operands, origins);
  }

  void store_scales(const float* scales, int count, int64_t first) const {
    void* const to = job.scales;
    const auto store_as = [&](int bytes) {
      for (int i = 0; i < count; ++i) store_scale(to, first + i, bytes, scales[i]);
    };
    const int bytes = job.recipe.scale_bytes;
    bytes == 4 ? store_as(4) : bytes == 2 ? store_as(2) : store_as(1);
  }
};

template <Dtype dtype, int block_cols>
void quantize_blocks(Job job) {
  if (job.block_rows == 1 && job.cols % block_cols == 0) job.cols *= job.rows, job.rows = 1;
  const int width = job.block_rows == 1 ? ROW_PANEL_COLS : PANEL_COLS;
  int64_t first_scale = 0;
  for (int64_t row = 0; row < job.rows; row += job.block_rows)
    for (int64_t col = 0; col < job.cols; col += width) {
      const Panel<dtype> panel(job, row, col, width);
      panel.template quantize_blocks<block_cols>(first_scale);
      first_scale += (panel.cols + block_cols - 1) / block_cols;
    }
}

template <Dtype dtype>
void quantize_rows(const Job& job) {
  const auto* weights = static_cast<const BitsOf<dtype>*>(job.weights);
  alignas(CACHE_LINE) uint32_t operands[PANEL_COLS];
  for (int64_t row = 0; row < job.rows; ++row, weights += job.cols) {
    const float amax =
        job.amax ? *job.amax
                 : magnitude_of<dtype, float, unsigned>(Peaks<dtype>::of_row(weights, job.cols));
    const auto [scale, operand] = scaling_of<unsigned>(amax, job.recipe);
    store_scale(job.scales, row, job.recipe.scale_bytes, scale);
    const bool origins = Panel<dtype>::takes_origins(job.recipe, scale);
    const uint32_t word =
        origins ? pairs_of_origins(Floats{} + scale)[0] : bit_cast<uint32_t>(operand);
    Panel<dtype>::spread(word, PANEL_COLS, operands);
    for (int64_t col = 0; col < job.cols; col += PANEL_COLS) {
      Panel<dtype> panel(job, row, col, PANEL_COLS);
      panel.to_next = job.cols;  // this row is in the cache already
      panel.cast_with(operands, origins);
    }
  }
}

template <Dtype dtype>
void quantize_as(const Job& job) {
  switch (job.block_cols) {
    case 16:
      return quantize_blocks<dtype, 16>(job);
    case 32:
      return quantize_blocks<dtype, 32>(job);
    case 64:
      return quantize_blocks<dtype, 64>(job);
    case 128:
      return quantize_blocks<dtype, 128>(job);
    case 256:
      return quantize_blocks<dtype, 256>(job);
    case WHOLE:
      return quantize_rows<dtype>(job);
  }
}

inline void quantize(const Job& job) {
  if (job.dtype == BF16) quantize_as<BF16>(job);
  if (job.dtype == F16) quantize_as<F16>(job);
  if (job.dtype == F32) quantize_as<F32>(job);
}

}  // namespace
