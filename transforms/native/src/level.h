// The inner loops, once for each vector level. All levels give the same bits.
#pragma once

#include <vector>

#include "image.h"
#include "taps.h"

namespace feedline {

struct Level {
  const char* name;
  // Lays the weights out in `packed` as `resample_row` wants them.
  void (*pack_taps)(const Taps& taps, int channels, Buffer& packed);
  // The horizontal pass. Both rows need kSlack.
  void (*resample_row)(const uint8_t* in, uint8_t* out, int channels, const Taps& taps, const Buffer& packed);
  // The vertical pass: makes output row `y` from the rows of `in`. Both need kSlack.
  void (*blend_rows)(const Image& in, uint8_t* out, const Taps& taps, int y);
  // Looks each value up in `table` (channels, 256) and writes planes of 4-byte items. Needs no slack.
  void (*write_planes32)(const Image& in, const uint32_t* table, uint32_t* out);
};

extern const Level kPortable;

// Null if this processor lacks it.
const Level* avx2_level();

// The levels that this processor runs, best first.
inline std::vector<const Level*> usable_levels() {
  if (const Level* avx2 = avx2_level()) return {avx2, &kPortable};
  return {&kPortable};
}

template <typename Item>
void write_planes(const Image& in, const Item* table, Item* out) {
  const size_t pixels = in.pixel_count(), channels = in.channels;
  for (size_t channel = 0; channel < channels; ++channel, table += 256, out += pixels) {
    const uint8_t* values = in.data + channel;
#pragma GCC unroll 4
    for (size_t i = 0; i < pixels; ++i) out[i] = table[values[i * channels]];
  }
}

}  // namespace feedline
