// The arguments of `sample` that are the same on every device. types.py describes each field.
#pragma once

#include <cstdint>

namespace pelton {

constexpr int kNotFinite = -1, kLate = -2;  // in place of a token

struct SamplingRow {
  uint32_t seed_low, seed_high;
  float temperature, top_p, min_p;
  int32_t top_k, position, slot;
  int32_t has_penalties;
  float repetition_penalty, presence_penalty, frequency_penalty;
  int32_t prompt_tokens, biases;
  int32_t has_mask, mask_row, mask_placing, mask_wait_ns;
};

struct Bias {
  int32_t token;
  float value;
};

struct LogitsProcessors {
  int32_t* histories;
  const Bias* biases;
  const uint64_t* stamps;  // the position above the placing
  const int32_t* masks;
  int64_t history_width, bias_width, mask_words;
};

}  // namespace pelton
