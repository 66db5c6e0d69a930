// Reads the coefficients of a single-scan JPEG in libjpeg's place.
//
// Huffman decoding is most of a JPEG's cost, and libjpeg pays all of it for every block above a
// window's foot. This reader steps over unwanted blocks several codes at a time, and jumps over
// them where restart markers allow. An MCU is the format's unit: the blocks of one patch of pixels.
#pragma once

#include <vector>

#include "huffman_table.h"
#include "image.h"

namespace feedline {

class ScanReader {
 public:
  // The memory that `prepare` needs for `size` bytes of a file: an MCU may read far past the end.
  static size_t scratch_bytes(size_t size) { return size + 256 * (D_MAX_BLOCKS_IN_MCU + 1); }

  // Call once decompression has started. False unless the data runs, with just the restart markers
  // that it should have, to the end-of-image marker: so truncation shows even below a window.
  bool prepare(const jpeg_decompress_struct& decoder, const uint8_t* data, const uint8_t* end,
               uint8_t* scratch);

  // Fills the zeroed `blocks` of MCU `number`, which must grow from call to call. False: damaged data.
  bool read(size_t number, JBLOCKROW* blocks);

 private:
  struct Block {
    const HuffmanTable *dc, *ac;
    int component;
  };

  // Bits with the stuffing removed. After a refill, at least 56 are in `window`.
  struct Bits {
    const uint8_t* next;
    uint64_t window;
    unsigned count;

    void refill();
    void drop(unsigned bits);
    int take(Symbol symbol);
  };

  bool unstuff(const uint8_t* data, const uint8_t* end, uint8_t* out);
  bool read_mcu(size_t number, JBLOCKROW* blocks);
  bool read_mcu_with_bmi2(size_t number, JBLOCKROW* blocks);
  void start_segment(size_t segment);
  Symbol rare_symbol(Bits& bits, const HuffmanTable& table);
  unsigned read_dc(Bits& bits, const Block& block);
  void read_ac(Bits& bits, const HuffmanTable& table, JCOEF* coefficients);
  void skip_ac(Bits& bits, const HuffmanTable& table);
  bool is_sound(const Bits& bits) const;

  HuffmanTable dc_tables_[NUM_HUFF_TBLS], ac_tables_[NUM_HUFF_TBLS];
  Block blocks_[D_MAX_BLOCKS_IN_MCU];
  int block_count_;
  size_t segment_mcus_;                   // Segments lie between restart markers.
  std::vector<const uint8_t*> segments_;  // Where each starts, and where the last ends.

  Bits bits_;
  size_t next_mcu_, segment_end_mcu_;
  const uint8_t* segment_end_;
  unsigned last_dc_[MAX_COMPS_IN_SCAN];
  bool met_bad_code_;
};

}  // namespace feedline
