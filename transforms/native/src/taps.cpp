#include "taps.h"

#include <algorithm>
#include <cmath>

#include "vectorised.h"

namespace feedline {
namespace {

// With more bits than this, a sum of 8-bit pixels could overflow 32 bits.
constexpr int kMostBits = 22;

double response(Filter filter, double distance) {
  const double x = std::abs(distance);
  if (filter == Filter::kBilinear) return std::max(0.0, 1.0 - x);
  if (x < 1.0) return (1.5 * x - 2.5) * x * x + 1.0;  // Catmull-Rom.
  return x < 2.0 ? ((-0.5 * x + 2.5) * x - 4.0) * x + 2.0 : 0.0;
}

}  // namespace

void Taps::compute(const Level& level, Filter filter, int old_size, int new_size, int from, int length,
                   bool reversed, std::optional<Span> span) {
  outputs = length;
  first.resize(outputs);
  used.resize(outputs);
  const double scale = (span ? span->length : old_size) / double(new_size);
  if (filter == Filter::kNearest || filter == Filter::kCorner || (old_size == new_size && !span))
    compute_nearest(filter, scale, old_size, from);
  else
    vectorised(level, [&] { compute_filtered(filter, span, scale, old_size, from); });
  begin = first.front();
  end = first.back() + used.back();
  for (int32_t& input : first) input -= begin;
  if (reversed) reverse();
}

void Taps::compute_nearest(Filter filter, double scale, int old_size, int from) {
  count = 2;
  shift = 14;
  weights.assign(size_t(outputs) * count, 0);
  // Summed step by step, not multiplied: on a tie, the rounding error picks the pixel that Pillow picks.
  double centre = scale / 2;
  for (int output = -from; output < outputs; ++output, centre += scale) {
    if (output < 0) continue;
    const int input = filter == Filter::kCorner ? int(float(from + output) * float(scale)) : int(centre);
    first[output] = std::min(input, old_size - 1);
    used[output] = 1;
    weights[size_t(output) * count] = int16_t(1 << shift);
  }
}

// Each inner loop runs along the outputs, so that it is vectorised.
void Taps::compute_filtered(Filter filter, std::optional<Span> span, double scale, int old_size, int from) {
  const double stretch = std::max(scale, 1.0), squeeze = 1.0 / stretch;
  const double reach = stretch * (filter == Filter::kBicubic ? 2 : 1);
  const double start = span ? span->start : 0;
  const int length = outputs;
  int32_t *const firsts = first.data(), *const counts = used.data();
  int most = 0;
  offsets_.resize(length);
  for (int output = 0; output < length; ++output) {
    const double centre = start + (from + output + 0.5) * scale;
    const int low = std::max(int(centre - reach + 0.5), 0);
    const int high = std::min(int(centre + reach + 0.5), old_size);
    firsts[output] = low;
    counts[output] = high - low;
    offsets_[output] = low + 0.5 - centre;
    most = std::max(most, high - low);
  }
  count = (most + 1) & ~1;

  responses_.resize(size_t(most) * length);
  shares_.assign(length, 0.0);
  for (int tap = 0; tap < most; ++tap) {
    double* row = &responses_[size_t(tap) * length];
    for (int output = 0; output < length; ++output) {
      const double value = response(filter, (offsets_[output] + tap) * squeeze);
      shares_[output] += row[output] = double(tap) < double(counts[output]) ? value : 0.0;
    }
  }
  if (span) weigh_ends(*span);
  for (double& share : shares_) share = 1.0 / share;

  // As many bits as fit in 16. The bound is the whole axis's, so a crop has the pixels of the whole.
  const double bound = 1.9 / std::min(stretch, double(old_size));
  for (shift = kMostBits; bound * (1 << shift) > INT16_MAX;) --shift;
  while (!round_weights(most)) --shift;
}

// A pixel that lies only partly in the span counts for that part.
void Taps::weigh_ends(Span span) {
  for (int output = 0; output < outputs; ++output) {
    shares_[output] = 0;
    for (int tap = 0; tap < used[output]; ++tap) {
      const double input = first[output] + tap;
      const double inside = std::min(input + 1, span.start + span.length) - std::max(input, span.start);
      shares_[output] += responses_[size_t(tap) * outputs + output] *= std::max(inside, 0.0);
    }
  }
}

bool Taps::round_weights(int most_used) {
  const double unit = 1 << shift;
  const int length = outputs, stride = count;
  int64_t overflows = 0;
  weights.assign(size_t(length) * stride, 0);
  for (int tap = 0; tap < most_used; ++tap) {
    const double* row = &responses_[size_t(tap) * length];
    for (int output = 0; output < length; ++output) {
      const double weight = row[output] * shares_[output] * unit;
      overflows += weight > INT16_MAX;
      // The offset makes the value positive, so that truncation rounds it.
      weights[size_t(output) * stride + tap] = int16_t(int(weight + 32768.5) - 32768);
    }
  }
  return !overflows;
}

void Taps::reverse() {
  std::reverse(first.begin(), first.end());
  std::reverse(used.begin(), used.end());
  for (size_t low = 0, high = outputs - 1; low < high; ++low, --high) {
    int16_t* row = weights.data() + low * count;
    std::swap_ranges(row, row + count, weights.data() + high * count);
  }
}

}  // namespace feedline
