// The fixed-point weights of one axis of a resize, placed and shaped as Pillow's are.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace feedline {

enum class Filter {
  kNearest = 0,
  kBilinear = 1,
  kBicubic = 2,
  kCorner = 3,  // torch's "nearest".
};

// A part of an axis, in fractions of pixels.
struct Span {
  double start, length;
};

struct Level;

struct Taps {
  int outputs = 0;
  int count = 0;                 // Weights for each output: even, and padded with zeros.
  int shift = 0;                 // The weights of an output add up to 1 << shift.
  int begin = 0, end = 0;        // The inputs that any output uses.
  std::vector<int32_t> first;    // Each output's first input, counted from `begin`.
  std::vector<int32_t> used;     // How many of its weights are not padding.
  std::vector<int16_t> weights;  // (outputs, count)

  // For outputs [from, from + length) of a resize from `old_size` to `new_size`; last first if `reversed`.
  // Only `span` of the old axis is resized, if it is given; the filter must then not be nearest.
  void compute(const Level& level, Filter filter, int old_size, int new_size, int from, int length,
               bool reversed, std::optional<Span> span = {});

 private:
  void compute_nearest(Filter filter, double scale, int old_size, int from);
  void compute_filtered(Filter filter, std::optional<Span> span, double scale, int old_size, int from);
  void weigh_ends(Span span);
  bool round_weights(int most_used);  // False if one does not fit in 16 bits.
  void reverse();

  std::vector<double> offsets_;    // From each output's centre to its first input's.
  std::vector<double> responses_;  // (taps, outputs)
  std::vector<double> shares_;     // One over the sum of each output's responses.
};

}  // namespace feedline
