#include "scan.h"

#include <array>
#include <cstring>

#define ALWAYS_INLINE __attribute__((always_inline)) inline
#define RARELY(condition) __builtin_expect(bool(condition), 0)

namespace feedline {
namespace {

// Where each coefficient of the zigzag lies in a block. As in libjpeg, all past the end are the last.
constexpr std::array<uint8_t, 128> kUnzigzag = [] {
  std::array<uint8_t, 128> places{};
  size_t index = 0;
  for (int diagonal = 0; diagonal < 15; ++diagonal)
    for (int step = 0; step <= diagonal; ++step) {
      const int row = diagonal % 2 ? step : diagonal - step, column = diagonal - row;
      if (row < 8 && column < 8) places[index++] = uint8_t(row * 8 + column);
    }
  while (index < places.size()) places[index++] = 63;
  return places;
}();

// Looking up before refilling keeps the refill off the chain of dependent loads that sets the pace.
static_assert(2 * HuffmanTable::kMostQuickBits + HuffmanTable::kStrideBits <= 56);

}  // namespace

ALWAYS_INLINE void ScanReader::Bits::refill() {
  uint64_t word;
  std::memcpy(&word, next, sizeof word);
  if (__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__) word = __builtin_bswap64(word);
  window |= word >> count;
  next += (63 - count) >> 3;
  count |= 56;
}

ALWAYS_INLINE void ScanReader::Bits::drop(unsigned bits) {
  window <<= bits & 63;
  count -= bits;
}

ALWAYS_INLINE int ScanReader::Bits::take(Symbol symbol) {
  const int mask = symbol.magnitude_mask();
  const int magnitude = int(window >> (-symbol.bits() & 63)) & mask;
  drop(symbol.bits());
  return magnitude - (mask & ((2 * magnitude - mask) >> 31));  // A leading zero means negative.
}

bool ScanReader::prepare(const jpeg_decompress_struct& decoder, const uint8_t* data, const uint8_t* end,
                         uint8_t* scratch) {
  const size_t mcus = size_t(decoder.MCUs_per_row) * decoder.MCU_rows_in_scan;
  segment_mcus_ = decoder.restart_interval ? decoder.restart_interval : mcus;
  if (!unstuff(data, end, scratch) || segments_.size() - 1 != (mcus + segment_mcus_ - 1) / segment_mcus_)
    return false;

  bool dc_built[NUM_HUFF_TBLS] = {}, ac_built[NUM_HUFF_TBLS] = {};
  block_count_ = decoder.blocks_in_MCU;
  for (int i = 0; i < block_count_; ++i) {
    const int component = decoder.MCU_membership[i];
    const int dc = decoder.cur_comp_info[component]->dc_tbl_no,
              ac = decoder.cur_comp_info[component]->ac_tbl_no;
    if (!std::exchange(dc_built[dc], true)) dc_tables_[dc].build(*decoder.dc_huff_tbl_ptrs[dc], false);
    if (!std::exchange(ac_built[ac], true)) ac_tables_[ac].build(*decoder.ac_huff_tbl_ptrs[ac], true);
    blocks_[i] = {&dc_tables_[dc], &ac_tables_[ac], component};
  }
  met_bad_code_ = false;
  start_segment(0);
  return true;
}

bool ScanReader::unstuff(const uint8_t* data, const uint8_t* end, uint8_t* out) {
  segments_.assign(1, out);
  while (end - data >= 2) {
    const auto* escape = static_cast<const uint8_t*>(std::memchr(data, 0xFF, end - data - 1));
    if (!escape) break;
    out = std::copy(data, escape, out);
    const unsigned code = escape[1];
    data = escape + (code == 0xFF ? 1 : 2);  // Any number of 0xFF may pad a marker.
    if (code == 0) *out++ = 0xFF;
    if (code == 0 || code == 0xFF) continue;
    const unsigned restart = JPEG_RST0 + (segments_.size() - 1) % 8;
    segments_.push_back(out);
    if (code == restart) continue;
    std::memset(out, 0, scratch_bytes(0));
    return code == JPEG_EOI;
  }
  return false;
}

void ScanReader::start_segment(size_t segment) {
  bits_ = {segments_[segment], 0, 0};
  bits_.refill();
  segment_end_ = segments_[segment + 1];
  next_mcu_ = segment * segment_mcus_;
  segment_end_mcu_ = next_mcu_ + segment_mcus_;
  std::fill(std::begin(last_dc_), std::end(last_dc_), 0);
}

// Its symbol may take 31 bits, which still leaves enough for the next look-up.
ALWAYS_INLINE Symbol ScanReader::rare_symbol(Bits& bits, const HuffmanTable& table) {
  bits.refill();
  const Symbol symbol = table.any_symbol(bits.window);
  if (symbol.packed) return symbol;
  met_bad_code_ = true;
  return {1 | 64 << 8};  // One bit, which ends the block.
}

ALWAYS_INLINE unsigned ScanReader::read_dc(Bits& bits, const Block& block) {
  Symbol symbol = block.dc->quick_symbol(bits.window);
  bits.refill();
  if (RARELY(!symbol.packed)) symbol = rare_symbol(bits, *block.dc);
  return last_dc_[block.component] += bits.take(symbol);
}

// Codes for zeros store a zero too, which does no harm and saves a branch.
ALWAYS_INLINE void ScanReader::read_ac(Bits& bits, const HuffmanTable& table, JCOEF* coefficients) {
  size_t last = 0;
  const auto store = [&](Symbol symbol) {
    last += symbol.advance();
    coefficients[kUnzigzag[last]] = JCOEF(bits.take(symbol));
    return last < 63;
  };
  for (;;) {
    Symbol symbol = table.quick_symbol(bits.window);
    bits.refill();
    if (!RARELY(!symbol.packed)) {
      if (!store(symbol)) return;
      symbol = table.quick_symbol(bits.window);
    }
    if (RARELY(!symbol.packed)) symbol = rare_symbol(bits, table);
    if (!store(symbol)) return;
  }
}

ALWAYS_INLINE void ScanReader::skip_ac(Bits& bits, const HuffmanTable& table) {
  for (unsigned last = 0; last < 63;) {
    Stride stride = table.stride(bits.window);
    bits.refill();
    if (last + stride.advance() < 63) {
      last += stride.advance();
      bits.drop(stride.bits());
      stride = table.stride(bits.window);
      if (last + stride.advance() < 63) {
        last += stride.advance();
        bits.drop(stride.bits());
        continue;
      }
    }
    if (last + stride.advance() - Stride::kEndsBlock < 63) return bits.drop(stride.bits());
    // A full block has no end code, so near its end a stride may hold the next block's bits.
    bits.refill();
    Symbol symbol = table.quick_symbol(bits.window);
    if (!symbol.packed) symbol = rare_symbol(bits, table);
    last += symbol.advance();
    bits.drop(symbol.bits());
  }
}

ALWAYS_INLINE bool ScanReader::is_sound(const Bits& bits) const {
  return !met_bad_code_ && bits.next - bits.count / 8 <= segment_end_;
}

ALWAYS_INLINE bool ScanReader::read_mcu(size_t number, JBLOCKROW* blocks) {
  if (number >= segment_end_mcu_) {
    if (number / segment_mcus_ + 1 >= segments_.size()) return false;
    start_segment(number / segment_mcus_);
  }
  Bits bits = bits_;  // A local stays in registers.
  for (; next_mcu_ < number; ++next_mcu_) {
    for (int i = 0; i < block_count_; ++i) {
      read_dc(bits, blocks_[i]);
      skip_ac(bits, *blocks_[i].ac);
    }
    if (!is_sound(bits)) return false;
  }
  for (int i = 0; i < block_count_; ++i) {
    JCOEF* coefficients = *blocks[i];
    coefficients[0] = JCOEF(read_dc(bits, blocks_[i]));
    read_ac(bits, *blocks_[i].ac, coefficients);
  }
  ++next_mcu_;
  bits_ = bits;
  return is_sound(bits);
}

#if defined(__x86_64__)
// The same code with BMI2's shifts, which take their count in any register, is a tenth faster.
__attribute__((target("bmi2"))) bool ScanReader::read_mcu_with_bmi2(size_t number, JBLOCKROW* blocks) {
  return read_mcu(number, blocks);
}
#endif

bool ScanReader::read(size_t number, JBLOCKROW* blocks) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("bmi2")) return read_mcu_with_bmi2(number, blocks);
#endif
  return read_mcu(number, blocks);
}

}  // namespace feedline
