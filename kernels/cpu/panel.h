// A panel is one row of blocks, some blocks wide. This is the loop that casts it.
#pragma once

#include "cast.h"

namespace {

constexpr int MOST_PANEL_COLS = 4096;  // holds WORDS of the widest blocks
// This many codes would leave the cache before anyone read them, so they are not stored in it.
constexpr int64_t TOO_MANY_TO_CACHE = 32 << 20;

template <Dtype dtype>
struct Panel {
  using Bits = BitsOf<dtype>;
  static constexpr int OPERANDS_IN_STEP = STEP / WEIGHTS_FOR_OPERAND<dtype>;

  const Bits* weights;
  uint8_t* codes;
  int rows, cols;
  int64_t stride;
  int64_t to_next;  // weights from this panel's start to the next one's. The last has 0: past the
                    // weights, memory may be unmapped, where a prefetch is slow.
  bool past_cache;

  Panel(const Job& job, int64_t row, int64_t col, int width)
      : weights(static_cast<const Bits*>(job.weights) + row * job.cols + col),
        codes(job.codes + row * job.cols + col),
        rows(smaller<int64_t>(job.block_rows, job.rows - row)),
        cols(smaller<int64_t>(width, job.cols - col)),
        stride(job.cols),
        to_next(col + width < job.cols  ? width
                : row + rows < job.rows ? rows * job.cols - col
                                        : 0),
        past_cache(job.rows * job.cols >= TOO_MANY_TO_CACHE &&
                   (uintptr_t(codes) | stride) % STEP == 0) {}

  template <class Cast>
  void cast(const uint32_t* operands) const {
    if (past_cache) cast_steps<Cast, store_past_cache>(*this, operands);
    else cast_steps<Cast, store<I8>>(*this, operands);
    if (cols % STEP) cast_edge<Cast>(operands);
  }

  // Steps that need the exact cast are listed and done again, where a branch would be mispredicted.
  // The panel is a copy, because a store of bytes may alias any member.
  template <class Cast, void put(void*, I8)>
  __attribute__((flatten, noinline)) static void cast_steps(const Panel panel,
                                                            const uint32_t* operands) {
    const auto [weights, codes, rows, cols, stride, to_next, _] = panel;
    constexpr int ROWS_AT_ONCE = 32;
    uint16_t again[ROWS_AT_ONCE * MOST_PANEL_COLS / STEP];  // a row, and in the low byte a step
    static_assert(MOST_PANEL_COLS / STEP <= 256);
    for (int first = 0; first < rows; first += ROWS_AT_ONCE) {
      size_t count = 0;
      for (int row = first; row < smaller(first + ROWS_AT_ONCE, rows); ++row)
#pragma GCC unroll 2
        for (int64_t step = 0; step < cols / STEP; ++step) {
          const int64_t at = row * stride + step * STEP;
          // Memory delivers the next panel while this one keeps the core busy.
          for (unsigned byte = 0; byte < STEP * sizeof(Bits); byte += CACHE_LINE)
            __builtin_prefetch((const char*)(weights + at) + to_next * sizeof(Bits) + byte, 0, 1);
          const Cast cast{weights + at, operands + step * OPERANDS_IN_STEP};
          put(codes + at, cast.quick());
          again[count] = row << 8 | step;
          count += cast.quick_is_wrong();
        }
      for (size_t i = 0; i < count; ++i) {
        const int64_t step = again[i] & 0xFF, at = (again[i] >> 8) * stride + step * STEP;
        put(codes + at, Cast{weights + at, operands + step * OPERANDS_IN_STEP}.exact());
      }
    }
  }

  template <class Cast>
  void cast_edge(const uint32_t* operands) const {
    const int steps = cols / STEP, rest = cols % STEP;
    for (int64_t row = 0, at = steps * STEP; row < rows; ++row, at += stride) {
      Bits padded[STEP] = {};
      memcpy(padded, weights + at, rest * sizeof(Bits));
      const I8 bytes = Cast{padded, operands + steps * OPERANDS_IN_STEP}.exact();
      memcpy(codes + at, &bytes, rest);
    }
  }
};

}  // namespace
