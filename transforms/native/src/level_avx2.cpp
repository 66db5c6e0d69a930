// AVX2 is switched on function by function, so no code shared with other files can come to need it.
#include "level.h"

#if defined(__x86_64__)

#include <immintrin.h>

#include <cstring>

#define AVX2 __attribute__((target("avx2,fma")))

namespace feedline {
namespace {

// Eight output pixels: vector i holds pixel i in its low half and pixel i + 4 in its high half.
// After each Group come its weights, four vectors for each pair of taps.
struct Group {
  int32_t offsets[8];
};

AVX2 inline __m256i load(const void* from) { return _mm256_loadu_si256(static_cast<const __m256i*>(from)); }

AVX2 inline __m256i load_halves(const uint8_t* low, const uint8_t* high) {
  return _mm256_loadu2_m128i(reinterpret_cast<const __m128i*>(high), reinterpret_cast<const __m128i*>(low));
}

AVX2 inline __m256i weight_pair(const int16_t* weights) {
  int32_t pair;
  std::memcpy(&pair, weights, sizeof pair);
  return _mm256_set1_epi32(pair);
}

AVX2 inline __m256i to_bytes(const __m256i (&sums)[4], __m256i shift) {
  return _mm256_packus_epi16(
      _mm256_packs_epi32(_mm256_srav_epi32(sums[0], shift), _mm256_srav_epi32(sums[1], shift)),
      _mm256_packs_epi32(_mm256_srav_epi32(sums[2], shift), _mm256_srav_epi32(sums[3], shift)));
}

inline uint8_t* aligned(uint8_t* bytes) { return bytes + (-reinterpret_cast<uintptr_t>(bytes) & 31); }

// Padding taps are read too, and at a row's end they must stay within the slack.
bool suits(const Taps& taps, int channels) {
  const int last = std::max(taps.first.front(), taps.first.back());
  return channels == 3 && size_t(last + taps.count) * 3 + 16 <= size_t(taps.end - taps.begin) * 3 + kSlack;
}

AVX2 void pack_taps(const Taps& taps, int channels, Buffer& packed) {
  if (channels != 3) return;
  const size_t groups = (taps.outputs + 7) / 8, group_bytes = sizeof(Group) + size_t(taps.count) * 64;
  uint8_t* at = aligned(packed.reserve(groups * group_bytes));
  for (size_t group = 0; group < groups; ++group) {
    const int16_t* weights[8];
    for (size_t i = 0; i < 8; ++i) {
      const size_t output = std::min<size_t>(group * 8 + i, taps.outputs - 1);
      reinterpret_cast<Group*>(at)->offsets[i] = taps.first[output] * 3;
      weights[i] = &taps.weights[output * taps.count];
    }
    at += sizeof(Group);
    for (int tap = 0; tap < taps.count; tap += 2)
      for (int i = 0; i < 4; ++i, at += 32)
        _mm256_store_si256(
            reinterpret_cast<__m256i*>(at),
            _mm256_blend_epi32(weight_pair(weights[i] + tap), weight_pair(weights[i + 4] + tap), 0xF0));
  }
}

// `kCount` is the number of taps, or 0 for any number.
template <int kCount>
AVX2 void resample_rgb(const uint8_t* in, uint8_t* out, const Taps& taps, const uint8_t* packed) {
  // Two neighbouring pixels as 16-bit pairs, ready for multiply-add: r0 r1 g0 g1 b0 b1 0 0.
  const __m256i near =
      _mm256_broadcastsi128_si256(_mm_setr_epi8(0, -1, 3, -1, 1, -1, 4, -1, 2, -1, 5, -1, -1, -1, -1, -1));
  const __m256i far =
      _mm256_broadcastsi128_si256(_mm_setr_epi8(6, -1, 9, -1, 7, -1, 10, -1, 8, -1, 11, -1, -1, -1, -1, -1));
  const __m256i drop_fourth =
      _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, -1, -1, -1, -1));
  const __m256i shift = _mm256_set1_epi32(taps.shift), half = _mm256_set1_epi32(1 << (taps.shift - 1));
  const int count = kCount ? kCount : taps.count;

  for (int left = taps.outputs; left > 0; left -= 8, out += 24) {
    const int32_t* offsets = reinterpret_cast<const Group*>(packed)->offsets;
    packed += sizeof(Group);
    __m256i sums[4] = {half, half, half, half};
    for (int tap = 0; tap < count; tap += 4) {
      const bool two_pairs = tap + 2 < count;
      for (int i = 0; i < 4; ++i) {
        const __m256i pixels = load_halves(in + offsets[i] + tap * 3, in + offsets[i + 4] + tap * 3);
        sums[i] = _mm256_add_epi32(
            sums[i], _mm256_madd_epi16(_mm256_shuffle_epi8(pixels, near), load(packed + 32 * i)));
        if (two_pairs)
          sums[i] = _mm256_add_epi32(
              sums[i], _mm256_madd_epi16(_mm256_shuffle_epi8(pixels, far), load(packed + 128 + 32 * i)));
      }
      packed += two_pairs ? 256 : 128;
    }
    const __m256i bytes = _mm256_shuffle_epi8(to_bytes(sums, shift), drop_fourth);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(out), _mm256_castsi256_si128(bytes));
    _mm_storeu_si128(reinterpret_cast<__m128i*>(out + 12), _mm256_extracti128_si256(bytes, 1));
  }
}

void resample_row(const uint8_t* in, uint8_t* out, int channels, const Taps& taps, const Buffer& packed) {
  if (!suits(taps, channels)) return kPortable.resample_row(in, out, channels, taps, packed);
  const uint8_t* groups = aligned(packed.data());
  switch (taps.count) {
    case 2:
      return resample_rgb<2>(in, out, taps, groups);
    case 4:
      return resample_rgb<4>(in, out, taps, groups);
    case 6:
      return resample_rgb<6>(in, out, taps, groups);
    case 8:
      return resample_rgb<8>(in, out, taps, groups);
    default:
      return resample_rgb<0>(in, out, taps, groups);
  }
}

// `kUsed` is the number of rows to blend, or 0 for any number.
template <int kUsed>
AVX2 void blend(const Image& in, uint8_t* __restrict out, const Taps& taps, int y) {
  const size_t stride = in.row_bytes();
  const int used = kUsed ? kUsed : taps.used[y];
  const int16_t* weights = &taps.weights[size_t(y) * taps.count];
  const uint8_t* top = in.row(taps.first[y]);
  const __m256i shift = _mm256_set1_epi32(taps.shift), half = _mm256_set1_epi32(1 << (taps.shift - 1));
  const __m256i zero = _mm256_setzero_si256();
  for (size_t x = 0; x < stride; x += 32) {
    __m256i sums[4] = {half, half, half, half};
    for (int tap = 0; tap < used; tap += 2) {
      const __m256i upper = load(top + tap * stride + x);
      const __m256i lower = tap + 1 < used ? load(top + (tap + 1) * stride + x) : zero;
      const __m256i pair = weight_pair(weights + tap);
      const __m256i left = _mm256_unpacklo_epi8(upper, lower), right = _mm256_unpackhi_epi8(upper, lower);
      sums[0] = _mm256_add_epi32(sums[0], _mm256_madd_epi16(_mm256_unpacklo_epi8(left, zero), pair));
      sums[1] = _mm256_add_epi32(sums[1], _mm256_madd_epi16(_mm256_unpackhi_epi8(left, zero), pair));
      sums[2] = _mm256_add_epi32(sums[2], _mm256_madd_epi16(_mm256_unpacklo_epi8(right, zero), pair));
      sums[3] = _mm256_add_epi32(sums[3], _mm256_madd_epi16(_mm256_unpackhi_epi8(right, zero), pair));
    }
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(out + x), to_bytes(sums, shift));
  }
}

void blend_rows(const Image& in, uint8_t* out, const Taps& taps, int y) {
  switch (taps.used[y]) {
    case 2:
      return blend<2>(in, out, taps, y);
    case 3:
      return blend<3>(in, out, taps, y);
    case 4:
      return blend<4>(in, out, taps, y);
    default:
      return blend<0>(in, out, taps, y);
  }
}

// Streams values from `first` on, while reading 32 bytes stays inside the image. Returns where it stopped.
AVX2 size_t stream_by_formula(const Image& in, size_t channel, ValueFormula formula, size_t first,
                              uint32_t* out) {
  const __m256i spread = _mm256_add_epi32(_mm256_setr_epi32(0, 3, 6, 9, 0, 3, 6, 9),
                                          _mm256_set1_epi32(int(0x80808000 + channel)));
  const __m256 unit = _mm256_set1_ps(formula.unit), remainder = _mm256_set1_ps(formula.unit_remainder);
  const __m256 mean = _mm256_set1_ps(formula.mean), deviation = _mm256_set1_ps(formula.deviation);
  const uint8_t* const pixels = in.data;
  size_t i = first;
#pragma GCC unroll 2
  for (const size_t count = in.pixel_count(); i + 11 <= count; i += 8) {
    const __m256 levels =
        _mm256_cvtepi32_ps(_mm256_shuffle_epi8(load_halves(pixels + 3 * i, pixels + 3 * i + 12), spread));
    const __m256 scaled = _mm256_fmadd_ps(levels, unit, _mm256_mul_ps(levels, remainder));
    _mm256_stream_ps(reinterpret_cast<float*>(out + i),
                     _mm256_div_ps(_mm256_sub_ps(scaled, mean), deviation));
  }
  return i;
}

// The result is read much later, so it is written around the cache. One plane at a time is nearly
// three times as fast as all at once, and plain loads beat a gather.
template <size_t kChannels>
AVX2 void stream_planes(const Image& in, const Table32& tables, uint32_t* out) {
  const size_t pixels = in.pixel_count();
  const uint32_t* table = tables.items;
  for (size_t channel = 0; channel < kChannels; ++channel, table += 256, out += pixels) {
    const uint8_t* values = in.data + channel;
    const auto item = [=](size_t i) { return int(table[values[i * kChannels]]); };
    size_t i = 0;
    for (; i < pixels && reinterpret_cast<uintptr_t>(out + i) % 32; ++i) out[i] = item(i);
    if (kChannels == 3 && tables.formulas[channel])
      i = stream_by_formula(in, channel, *tables.formulas[channel], i, out);
    for (; i + 8 <= pixels; i += 8)
      _mm256_stream_si256(reinterpret_cast<__m256i*>(out + i),
                          _mm256_setr_epi32(item(i), item(i + 1), item(i + 2), item(i + 3), item(i + 4),
                                            item(i + 5), item(i + 6), item(i + 7)));
    for (; i < pixels; ++i) out[i] = item(i);
  }
  _mm_sfence();
}

void write_planes32(const Image& in, const Table32& table, uint32_t* out) {
  constexpr size_t kFewestStreamed = 4096;  // Small planes would be mostly partial cache lines.
  if (in.pixel_count() < kFewestStreamed) return write_planes(in, table.items, out);
  in.channels == 3 ? stream_planes<3>(in, table, out) : stream_planes<1>(in, table, out);
}

// Sixteen pixels fill three half-vectors, in which a channel never takes the same place twice. So two blends
// collect a channel, and one shuffle sorts it. Takes each byte from the argument that its place modulo 3
// names.
AVX2 inline __m256i by_thirds(__m256i first, __m256i second, __m256i third) {
  const __m256i seconds =
      _mm256_broadcastsi128_si256(_mm_setr_epi8(0, -1, 0, 0, -1, 0, 0, -1, 0, 0, -1, 0, 0, -1, 0, 0));
  return _mm256_blendv_epi8(_mm256_blendv_epi8(first, second, seconds), third, _mm256_slli_si256(seconds, 1));
}

// Byte i of each half comes from its byte (factor * i + offset) % 16.
AVX2 inline __m256i strided(__m256i bytes, int factor, int offset) {
  const auto at = [=](int i) { return char((factor * i + offset) % 16); };
  return _mm256_shuffle_epi8(
      bytes,
      _mm256_setr_epi8(at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7), at(8), at(9), at(10), at(11),
                       at(12), at(13), at(14), at(15), at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7),
                       at(8), at(9), at(10), at(11), at(12), at(13), at(14), at(15)));
}

AVX2 inline void store(void* to, __m256i bytes) { _mm256_storeu_si256(static_cast<__m256i*>(to), bytes); }

AVX2 inline void store_halves(uint8_t* low, uint8_t* high, __m256i bytes) {
  _mm256_storeu2_m128i(reinterpret_cast<__m128i*>(high), reinterpret_cast<__m128i*>(low), bytes);
}

AVX2 void split_rgb(const uint8_t* in, Planes& out, size_t count) {
  size_t i = 0;
  for (const uint8_t* at = in; i + 32 <= count; i += 32, at += 96) {
    const __m256i a = load_halves(at, at + 48), b = load_halves(at + 16, at + 64),
                  c = load_halves(at + 32, at + 80);
    store(out.red + i, strided(by_thirds(a, c, b), 3, 0));
    store(out.green + i, strided(by_thirds(b, a, c), 3, 1));
    store(out.blue + i, strided(by_thirds(c, b, a), 3, 2));
  }
  split_pixels(in, out, i, count);
}

AVX2 void join_rgb(const Planes& in, uint8_t* out, size_t count) {
  size_t i = 0;
  for (uint8_t* at = out; i + 32 <= count; i += 32, at += 96) {
    // 11 undoes 3, modulo 16.
    const __m256i r = strided(load(in.red + i), 11, 0), g = strided(load(in.green + i), 11, 5),
                  b = strided(load(in.blue + i), 11, 10);
    store_halves(at, at + 48, by_thirds(r, g, b));
    store_halves(at + 16, at + 64, by_thirds(g, b, r));
    store_halves(at + 32, at + 80, by_thirds(b, r, g));
  }
  join_pixels(in, out, i, count);
}

const Level kAvx2 = {"avx2", pack_taps, resample_row, blend_rows, write_planes32, split_rgb, join_rgb};

}  // namespace

const Level* avx2_level() {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? &kAvx2 : nullptr;
}

}  // namespace feedline

#else

const feedline::Level* feedline::avx2_level() { return nullptr; }

#endif
