// Arithmetic that gives exactly the entries of a table of floats, and is quicker in vectors than look-ups.
#pragma once

#include <cmath>
#include <cstdint>
#include <optional>

namespace feedline {

// What scaling to [0, 1] and normalising do to one channel.
struct ValueFormula {
  float unit, unit_remainder;  // With the second, a product rounds as a quotient would.
  float mean, deviation;

  float operator()(float level) const {
    return (std::fma(level, unit, level * unit_remainder) - mean) / deviation;
  }

  // None unless one gives every bit of all 256 entries.
  static std::optional<ValueFormula> behind(const uint32_t* table);
};

}  // namespace feedline
