// What each column of a panel is divided by, in the form that the fastest fitting cast takes.
#pragma once

#include "panel.h"

namespace {

template <Dtype dtype>
class Operands {
  static constexpr int SHARING = WEIGHTS_FOR_OPERAND<dtype>;
  static_assert(2 * TO_RECIPROCALS >= MOST_PANEL_COLS + 2 * WORDS);

  alignas(CACHE_LINE) uint32_t words[2 * TO_RECIPROCALS];
  enum { FLOATS, WITH_RECIPROCALS, ORIGINS } kind;
  const Recipe recipe;

  // `floats` go with the `scales`, as the operands of `apply`.
  void choose_kind(const float* scales, const float* floats, int count) {
    kind = FLOATS;
    if (dtype != BF16) return;
    const bool integers = has_powers_of_two(recipe);
    int32_t least = QUIET_NAN, largest = 0;  // as bits, which compilers can vectorize
    for (int i = 0; i < count; ++i) {
      const int32_t bits = bit_cast<int32_t>((integers ? scales : floats)[i]);
      least = smaller(least, bits), largest = larger(largest, bits);
    }
    const bool quick = bit_cast<float>(least) > LEAST_QUICK_DIVISOR &&
                       bit_cast<float>(largest) < LARGEST_QUICK_DIVISOR;
    if (integers && bit_cast<float>(least) >= LEAST_INTEGER_SCALE) kind = ORIGINS;
    if (HAS_FMA && applied_rule(recipe) != MULTIPLIER && quick) kind = WITH_RECIPROCALS;
  }

  template <CodeRule rule>
  void cast_by(const Panel<dtype>& panel) const {
    if constexpr (dtype != BF16) panel.template cast<FloatCast<dtype, rule>>(words);
    else if (kind == FLOATS) panel.template cast<Bf16Cast<by_floats<rule, false>, true>>(words);
    else if constexpr (HAS_FMA && rule != MULTIPLIER)
      panel.template cast<Bf16Cast<by_floats<rule, true>, true>>(words);
  }

 public:
  explicit Operands(const Recipe& recipe) : recipe(recipe) {}

  // Gives each block's `cols` columns their operands, and those of the `spare` blocks after them.
  template <int cols>
  void set(const float* scales, const float* floats, int blocks, int spare) {
    const auto fill = [&](uint32_t* to, auto words_of) {
      for (int first = 0; first < blocks + spare; first += WORDS) {
        alignas(CACHE_LINE) uint32_t of_blocks[WORDS];
        store(of_blocks, words_of(first));
        for (int i = 0; i < smaller(WORDS, blocks + spare - first); ++i, to += cols / SHARING)
          for (int word = 0; word * SHARING < cols; word += WORDS)
            store(to + word, U32{} + of_blocks[i]);
      }
    };
    choose_kind(scales, floats, blocks);
    if (kind == ORIGINS)
      return fill(words, [&](int i) { return pairs_of_origins(load<Floats>(scales + i)); });
    fill(words, [&](int i) { return load<U32>(floats + i); });
    if (kind == WITH_RECIPROCALS)
      fill(words + TO_RECIPROCALS, [&](int i) { return U32(1.0f / load<Floats>(floats + i)); });
  }

  void cast(const Panel<dtype>& panel) const {
    if constexpr (dtype == BF16) {
      if (kind == ORIGINS && recipe.scale_rule == MX_FLOOR)
        return panel.template cast<Bf16Cast<by_origins, true>>(words);
      if (kind == ORIGINS) return panel.template cast<Bf16Cast<by_origins, false>>(words);
    }
    const CodeRule rule = applied_rule(recipe);
    if (rule == DIVIDE) cast_by<DIVIDE>(panel);
    if (rule == DIVIDE_TO_BF16) cast_by<DIVIDE_TO_BF16>(panel);
    if (rule == PRESCALE) cast_by<PRESCALE>(panel);
    if (rule == MULTIPLIER) cast_by<MULTIPLIER>(panel);
  }
};

}  // namespace
