// The Huffman-coded data of a single-scan JPEG, made ready for readers that stand in for libjpeg's.
//
// An MCU is the format's unit: the blocks of one patch of pixels. Segments lie between restart markers.
#pragma once

#include <array>
#include <cstring>
#include <vector>

#include "huffman_table.h"

#define ALWAYS_INLINE __attribute__((always_inline)) inline
#define RARELY(condition) __builtin_expect(bool(condition), 0)

// The same code with BMI2's shifts, which take their count in any register, is a tenth faster.
#if defined(__x86_64__)
#define WITH_BMI2 __attribute__((target("bmi2")))
#else
#define WITH_BMI2
#endif

namespace feedline {

inline bool has_bmi2() {
#if defined(__x86_64__)
  return __builtin_cpu_supports("bmi2");
#else
  return false;
#endif
}

ALWAYS_INLINE uint64_t big_endian_word(const uint8_t* bytes) {
  uint64_t word;
  std::memcpy(&word, bytes, sizeof word);
  return __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? __builtin_bswap64(word) : word;
}

// At least 57 bits from `position` on, the first highest.
ALWAYS_INLINE uint64_t window_at(const uint8_t* bytes, size_t position) {
  return big_endian_word(bytes + position / 8) << position % 8;
}

// Keeps the compiler from working ahead on a lane, which takes more registers than there are.
template <typename Word>
ALWAYS_INLINE void settle(uint64_t& window, Word& state) {
  asm volatile("" : "+r"(window), "+r"(state)::"memory");
}

// Where each coefficient of the zigzag lies in a block. As in libjpeg, all past the end are the last.
inline constexpr std::array<uint8_t, 128> kUnzigzag = [] {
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

// Copies a scan to `out`, which needs as much room as the data, without its stuffing and restart markers.
// `segments` gets where each starts, and where the last ends. False unless an end-of-image marker ends it.
// Throws `Declined` for padding that no marker follows.
bool unstuff(const uint8_t* data, const uint8_t* end, uint8_t* out, std::vector<size_t>& segments);

struct CodedScan {
  static constexpr size_t kMostTables = 2 * NUM_HUFF_TBLS;

  struct Block {
    size_t dc, ac;  // In `tables`.
    int component;
  };

  // The memory that `prepare` needs for `size` bytes of a file: an MCU may read far past the end.
  static size_t scratch_bytes(size_t size) { return size + 256 * (D_MAX_BLOCKS_IN_MCU + 1); }

  // Call once decompression has started. False unless the data runs, with just the restart markers
  // that it should have, to the end-of-image marker: so truncation shows even below a window.
  bool prepare(const jpeg_decompress_struct& decoder, const uint8_t* data, const uint8_t* end,
               uint8_t* scratch);

  size_t segment_count() const { return segments.size() - 1; }

  const uint8_t* bytes;          // Without markers or stuffing.
  std::vector<size_t> segments;  // Where each starts in `bytes`, and where the last ends.
  size_t mcu_count, mcus_per_row, segment_mcus;
  size_t block_count, table_count;
  Block blocks[D_MAX_BLOCKS_IN_MCU];
  HuffmanTable tables[kMostTables];
};

// All that a reader needs to start at an MCU.
struct Checkpoint {
  size_t position;  // In bits.
  std::array<unsigned, MAX_COMPS_IN_SCAN> last_dc;
};

// The longest segment that is read in a lane.
constexpr size_t kMostLaneBlocks = 192;

// The MCUs under a window of pixels, bounds included.
struct McuWindow {
  size_t first_column, last_column, last_row;
};

class McuReader {
 public:
  virtual ~McuReader() = default;
  // Fills the zeroed `blocks` of MCU `number`, which must grow from call to call, or points them at filled
  // ones, which libjpeg may then zero. False: damaged data.
  virtual bool read(size_t number, JBLOCKROW* blocks) = 0;
};

}  // namespace feedline
