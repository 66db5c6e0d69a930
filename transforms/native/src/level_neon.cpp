// The loops that compilers vectorise badly, for 64-bit ARM. Every such processor has these instructions.
#include "level.h"

#if defined(__aarch64__) && defined(__AARCH64EL__)

#include <arm_neon.h>

namespace feedline {
namespace {

// A negative `shift` shifts right, and rounds.
inline uint8x16_t to_bytes(const int32x4_t (&sums)[4], int32x4_t shift) {
  const auto halve = [=](int32x4_t low, int32x4_t high) {
    return vqmovun_high_s32(vqmovun_s32(vrshlq_s32(low, shift)), vrshlq_s32(high, shift));
  };
  return vqmovn_high_u16(vqmovn_u16(halve(sums[0], sums[1])), halve(sums[2], sums[3]));
}

// Each weight four times, once for each lane of a pixel.
void pack_taps(const Taps& taps, int channels, Buffer& packed) {
  if (channels != 3) return;
  int16_t* at = reinterpret_cast<int16_t*>(packed.reserve(taps.weights.size() * sizeof(int16x4_t)));
  for (const int16_t weight : taps.weights) vst1_s16(std::exchange(at, at + 4), vdup_n_s16(weight));
}

// One output pixel, and a fourth lane of no use. `kCount` is the number of taps, or 0 for any number.
template <int kCount>
inline int32x4_t weighted_pixel(const uint8_t* in, const int16_t* weights, int any_count) {
  // Two neighbouring pixels in 16 bits: r0 g0 b0 0 r1 g1 b1 0. A place out of range gives zero.
  const uint8x16_t near = {0, 99, 1, 99, 2, 99, 99, 99, 3, 99, 4, 99, 5, 99, 99, 99};
  const uint8x16_t far = {6, 99, 7, 99, 8, 99, 99, 99, 9, 99, 10, 99, 11, 99, 99, 99};
  const int count = kCount ? kCount : any_count;
  int32x4_t sum = vdupq_n_s32(0);
#pragma GCC unroll 4
  for (int tap = 0; tap < count; tap += 2, weights += 8) {
    const int16x8_t pixels =
        vreinterpretq_s16_u8(vqtbl1q_u8(vld1q_u8(in + tap / 4 * 12), tap % 4 ? far : near));
    const int16x8_t both = vld1q_s16(weights);
    sum = vmlal_high_s16(vmlal_s16(sum, vget_low_s16(pixels), vget_low_s16(both)), pixels, both);
  }
  return sum;
}

template <int kCount>
void resample_rgb(const uint8_t* in, uint8_t* out, const Taps& taps, const int16_t* weights) {
  const uint8x16_t drop_fourth = {0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, 99, 99, 99, 99};
  const int32x4_t shift = vdupq_n_s32(-taps.shift);
  const int count = kCount ? kCount : taps.count;
  const int32_t* first = taps.first.data();
  const auto write = [&](auto constant) {
    constexpr int kPixels = decltype(constant)::value;
    int32x4_t sums[4] = {};
#pragma GCC unroll 4
    for (int i = 0; i < kPixels; ++i, weights += 4 * count)
      sums[i] = weighted_pixel<kCount>(in + size_t(*first++) * 3, weights, count);
    vst1q_u8(out, vqtbl1q_u8(to_bytes(sums, shift), drop_fourth));
    out += 3 * kPixels;
  };
  int left = taps.outputs;
  for (; left >= 4; left -= 4) write(std::integral_constant<int, 4>());
  for (; left > 0; --left) write(std::integral_constant<int, 1>());
}

void resample_row(const uint8_t* in, uint8_t* out, int channels, const Taps& taps, const Buffer& packed) {
  if (!can_read_padding(taps, channels)) return kPortable.resample_row(in, out, channels, taps, packed);
  const int16_t* weights = reinterpret_cast<const int16_t*>(packed.data());
  with_constant<2, 4, 6, 8>(taps.count, [&](auto count) { resample_rgb<count()>(in, out, taps, weights); });
}

// `kUsed` is the number of rows to blend, or 0 for any number.
template <int kUsed>
void blend(const Image& in, uint8_t* __restrict out, const Taps& taps, int y) {
  const size_t stride = in.row_bytes();
  const int used = kUsed ? kUsed : taps.used[y];
  const int16_t* weights = &taps.weights[size_t(y) * taps.count];
  const uint8_t* top = in.row(taps.first[y]);
  const int32x4_t shift = vdupq_n_s32(-taps.shift);
  for (size_t x = 0; x < stride; x += 16) {
    int32x4_t sums[4] = {};
#pragma GCC unroll 4
    for (int tap = 0; tap < used; ++tap) {
      const uint8x16_t bytes = vld1q_u8(top + tap * stride + x);
      const int16x8_t left = vreinterpretq_s16_u16(vmovl_u8(vget_low_u8(bytes)));
      const int16x8_t right = vreinterpretq_s16_u16(vmovl_high_u8(bytes));
      const int16x8_t weight = vdupq_n_s16(weights[tap]);
      sums[0] = vmlal_s16(sums[0], vget_low_s16(left), vget_low_s16(weight));
      sums[1] = vmlal_high_s16(sums[1], left, weight);
      sums[2] = vmlal_s16(sums[2], vget_low_s16(right), vget_low_s16(weight));
      sums[3] = vmlal_high_s16(sums[3], right, weight);
    }
    vst1q_u8(out + x, to_bytes(sums, shift));
  }
}

void blend_rows(const Image& in, uint8_t* out, const Taps& taps, int y) {
  with_constant<2, 3, 4>(taps.used[y], [&](auto used) { blend<used()>(in, out, taps, y); });
}

// Writes values while reading 16 bytes stays inside the image. Returns where it stopped.
size_t write_by_formula(const Image& in, uint32_t channel, ValueFormula formula, uint32_t* out) {
  const uint32x4_t places = {channel, channel + 3, channel + 6, channel + 9};
  const uint8x16_t spread =
      vreinterpretq_u8_u32(vmlaq_n_u32(vdupq_n_u32(formula.empty_bytes()), places, formula.factor));
  const uint8_t* pixels = in.data;
  size_t i = 0;
#pragma GCC unroll 4
  for (const size_t end = in.pixel_count() - std::min<size_t>(in.pixel_count(), 5); i < end; i += 4) {
    const float32x4_t levels =
        vcvtq_f32_u32(vreinterpretq_u32_u8(vqtbl1q_u8(vld1q_u8(pixels + 3 * i), spread)));
    const float32x4_t centred = vsubq_f32(vfmaq_n_f32(vdupq_n_f32(formula.tie_breaker), levels, formula.unit),
                                          vdupq_n_f32(formula.mean));
    const float32x4_t values =
        vfmaq_n_f32(vmulq_n_f32(centred, formula.gain_remainder), centred, formula.gain);
    vst1q_u32(out + i, vreinterpretq_u32_f32(values));
  }
  return i;
}

void write_planes32(const Image& in, const Table32& table, uint32_t* out) {
  if (in.channels != 3 || !table.has_all_formulas()) return write_planes(in, table.items, out);
  const size_t pixels = in.pixel_count();
  for (uint32_t channel = 0; channel < 3; ++channel, out += pixels)
    for (size_t i = write_by_formula(in, channel, *table.formulas[channel], out); i < pixels; ++i)
      out[i] = table.items[256 * channel + in.data[3 * i + channel]];
}

}  // namespace

const Level* neon_level() {
  static const Level level = {"neon",     nullptr,        pack_taps,           resample_row,
                              blend_rows, write_planes32, kPortable.split_rgb, kPortable.join_rgb};
  return &level;
}

}  // namespace feedline

#else

const feedline::Level* feedline::neon_level() { return nullptr; }

#endif
