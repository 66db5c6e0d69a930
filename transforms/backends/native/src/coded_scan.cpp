#include "coded_scan.h"

#include <algorithm>

#include "declined.h"

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

namespace feedline {
namespace {

// Copies up to a 0xFF before `end`, moving both pointers on. Any that it passes are stuffed ones, whose zero
// it drops. May write to all the room that the data up to `end` would take.
ALWAYS_INLINE bool copy_to_escape(const uint8_t*& data, const uint8_t* end, uint8_t*& out) {
#if defined(__SSE2__)
  // Escapes come every few hundred bytes, too often for two calls to the library.
  constexpr int kBytes = 64;
  for (; end - data > 2 * kBytes; data += kBytes, out += kBytes) {
    uint64_t escapes = 0;
    for (int i = 0; i < kBytes; i += 16) {
      const __m128i some = _mm_loadu_si128(reinterpret_cast<const __m128i*>(data + i));
      _mm_storeu_si128(reinterpret_cast<__m128i*>(out + i), some);
      escapes |= uint64_t(_mm_movemask_epi8(_mm_cmpeq_epi8(some, _mm_set1_epi8(-1)))) << i;
    }
    __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(out) + 16 * kBytes), 1);
    for (; escapes; escapes &= escapes - 1, --out) {
      const int at = __builtin_ctzll(escapes);
      if (RARELY(data[at + 1] != 0 || at == kBytes - 1)) {
        data += at;
        out += at;
        return true;
      }
      std::memcpy(out + at + 1, data + at + 2, kBytes);
    }
  }
#endif
  const auto* escape = static_cast<const uint8_t*>(std::memchr(data, 0xFF, end - data));
  if (!escape) return false;
  out = std::copy(data, escape, out);
  data = escape;
  return true;
}

}  // namespace

bool unstuff(const uint8_t* data, const uint8_t* end, uint8_t* out, std::vector<size_t>& segments) {
  const uint8_t* const first = out;
  segments.assign(1, 0);
  while (end - data >= 2 && copy_to_escape(data, end - 1, out)) {
    const unsigned code = data[1];
    data += code == 0xFF ? 1 : 2;  // Any number of 0xFF may pad a marker.
    // The format forbids this, and libjpeg-turbo's pixels then depend on how much of the file it has at hand.
    if (code == 0xFF && end - data >= 2 && data[1] == 0) throw Declined{"its data has a run of 0xFF bytes"};
    if (code == 0) *out++ = 0xFF;
    if (code == 0 || code == 0xFF) continue;
    const unsigned restart = JPEG_RST0 + (segments.size() - 1) % 8;
    segments.push_back(out - first);
    if (code != restart) return code == JPEG_EOI;
  }
  return false;
}

bool CodedScan::prepare(const jpeg_decompress_struct& decoder, const uint8_t* data, const uint8_t* end,
                        uint8_t* scratch) {
  bytes = scratch;
  mcus_per_row = decoder.MCUs_per_row;
  mcu_count = mcus_per_row * decoder.MCU_rows_in_scan;
  segment_mcus = decoder.restart_interval ? decoder.restart_interval : mcu_count;
  const size_t expected = (mcu_count + segment_mcus - 1) / segment_mcus;
  segments.reserve(std::min(expected, size_t(end - data) / 2) + 1);
  if (!unstuff(data, end, scratch, segments) || segment_count() != expected) return false;
  std::memset(scratch + segments.back(), 0, scratch_bytes(0));

  const JHUFF_TBL* built[kMostTables];
  table_count = 0;
  const auto table_for = [&](const JHUFF_TBL* source, bool is_ac) {
    const size_t index = std::find(built, built + table_count, source) - built;
    if (index == table_count) tables[table_count++].build(*(built[index] = source), is_ac);
    return index;
  };
  block_count = decoder.blocks_in_MCU;
  for (size_t i = 0; i < block_count; ++i) {
    const int component = decoder.MCU_membership[i];
    const jpeg_component_info& info = *decoder.cur_comp_info[component];
    blocks[i] = {table_for(decoder.dc_huff_tbl_ptrs[info.dc_tbl_no], false),
                 table_for(decoder.ac_huff_tbl_ptrs[info.ac_tbl_no], true), component};
  }
  return true;
}

}  // namespace feedline
