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

enum Operands { FLOATS, WITH_RECIPROCALS, ORIGINS };
constexpr int OPERAND_WORDS = 2 * TO_RECIPROCALS;
static_assert(2 * TO_RECIPROCALS >= ROW_PANEL_COLS + 2 * WORDS);

template <Dtype dtype>
struct Panel {
  using Bits = BitsOf<dtype>;
  static constexpr int SHARING = WEIGHTS_FOR_OPERAND<dtype>;

  const Job& job;
  const Bits* weights;
  uint8_t* codes;
  int rows, cols;
  int64_t to_next;  // weights from this panel's start to the next one's. The last has 0: past the
                    // weights, memory may be unmapped, where a prefetch is slow.

  Panel(const Job& job, int64_t row, int64_t col, int width)
      : job(job),
        weights(static_cast<const Bits*>(job.weights) + row * job.cols + col),
        codes(job.codes + row * job.cols + col),
        rows(smaller<int64_t>(job.block_rows, job.rows - row)),
        cols(smaller<int64_t>(width, job.cols - col)),
        to_next(col + width < job.cols  ? width
                : row + rows < job.rows ? rows * job.cols - col
                                        : 0) {}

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

  // The fastest kind for these scales and the float operands that go with them.
  static Operands kind_for(const Recipe& recipe, const float* scales, const float* operands,
                           int count) {
    if (dtype != BF16) return FLOATS;
    const bool integers = has_powers_of_two(recipe);
    int32_t least = QUIET_NAN, largest = 0;  // as bits, which compilers can vectorize
    for (int i = 0; i < count; ++i) {
      const int32_t bits = bit_cast<int32_t>((integers ? scales : operands)[i]);
      least = smaller(least, bits), largest = larger(largest, bits);
    }
    if (integers) return bit_cast<float>(least) >= LEAST_INTEGER_SCALE ? ORIGINS : FLOATS;
    const bool quick = bit_cast<float>(least) > LEAST_QUICK_DIVISOR &&
                       bit_cast<float>(largest) < LARGEST_QUICK_DIVISOR;
    return HAS_FMA && applied_rule(recipe) != MULTIPLIER && quick ? WITH_RECIPROCALS : FLOATS;
  }

  // Gives each block's `cols` columns their operands. It may run on to the end of a vector.
  template <int cols>
  static void spread(Operands kind, const float* scales, const float* of_blocks, int blocks,
                     uint32_t* operands) {
    const auto fill = [&](uint32_t* to, auto words_of) {
      for (int first = 0; first < blocks; first += WORDS) {
        alignas(CACHE_LINE) uint32_t words[WORDS];
        store(words, words_of(first));
        for (int i = 0; i < smaller(WORDS, blocks - first); ++i, to += cols / SHARING)
          for (int word = 0; word * SHARING < cols; word += WORDS)
            store(to + word, U32{} + words[i]);
      }
    };
    if (kind == ORIGINS)
      return fill(operands, [&](int i) { return pairs_of_origins(load<Floats>(scales + i)); });
    fill(operands, [&](int i) { return load<U32>(of_blocks + i); });
    if (kind == WITH_RECIPROCALS)
      fill(operands + TO_RECIPROCALS,
           [&](int i) { return U32(1.0f / load<Floats>(of_blocks + i)); });
  }

  template <CodeRule rule>
  void cast_by(Operands kind, const uint32_t* operands) const {
    if constexpr (dtype == BF16 && HAS_FMA && rule != MULTIPLIER)
      if (kind == WITH_RECIPROCALS) return sweep<cast_bf16<by_floats<rule, true>, true>>(operands);
    sweep<cast<dtype, rule>>(operands);
  }

  void cast_with(Operands kind, const uint32_t* operands) const {
    if constexpr (dtype == BF16) {
      if (kind == ORIGINS && job.recipe.scale_rule == MX_FLOOR)
        return sweep<cast_bf16<by_origins, true>>(operands);
      if (kind == ORIGINS) return sweep<cast_bf16<by_origins, false>>(operands);
    }
    switch (applied_rule(job.recipe)) {
      case DIVIDE:
        return cast_by<DIVIDE>(kind, operands);
      case DIVIDE_TO_BF16:
        return cast_by<DIVIDE_TO_BF16>(kind, operands);
      case PRESCALE:
        return cast_by<PRESCALE>(kind, operands);
      default:
        return cast_by<MULTIPLIER>(kind, operands);
    }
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
    alignas(CACHE_LINE) float scales[ROW_PANEL_COLS / block_cols],
        of_blocks[ROW_PANEL_COLS / block_cols];
    for (int i = 0; i < spans; ++i) {
      const U32 peak = Peaks<dtype>::template of_groups<block_cols>(peaks + i * span);
      const auto scaling = scaling_of<U32>(widen<dtype, Floats>(peak), recipe);
      store(scales + i * WORDS, scaling.scale);
      store(of_blocks + i * WORDS, scaling.operand);
    }
    store_scales(scales, blocks, first_scale);

    const Operands kind = kind_for(recipe, scales, of_blocks, blocks);
    alignas(CACHE_LINE) uint32_t operands[OPERAND_WORDS];
    // Whole spans, since the last cast of a row reads operands beyond its columns.
    spread<block_cols>(kind, scales, of_blocks, spans * WORDS, operands);
    cast_with(kind, operands);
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
  alignas(CACHE_LINE) uint32_t operands[OPERAND_WORDS];
  for (int64_t row = 0; row < job.rows; ++row, weights += job.cols) {
    const float amax = job.amax
                           ? *job.amax
                           : widen<dtype, float, unsigned>(Peaks<dtype>::of_row(weights, job.cols));
    const auto scaling = scaling_of<unsigned>(amax, job.recipe);
    store_scale(job.scales, row, job.recipe.scale_bytes, scaling.scale);
    const float scale[WORDS] = {scaling.scale}, operand[WORDS] = {scaling.operand};
    const Operands kind = Panel<dtype>::kind_for(job.recipe, scale, operand, 1);
    Panel<dtype>::template spread<PANEL_COLS>(kind, scale, operand, 1, operands);
    for (int64_t col = 0; col < job.cols; col += PANEL_COLS) {
      Panel<dtype> panel(job, row, col, PANEL_COLS);
      panel.to_next = row + 1 < job.rows ? job.cols : 0;  // this row is in the cache already
      panel.cast_with(kind, operands);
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
