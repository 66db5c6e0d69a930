// Decodes a window of a JPEG to RGB or grey, with exactly the pixels that a full decode has there.
// It may be at a smaller scale, and then has the pixels of a full decode at that scale.
#pragma once

#include "block_rows.h"
#include "index_store.h"
#include "jpeg_file.h"
#include "source.h"
#include "trickled_input.h"

namespace feedline {

class JpegSource final : public JpegFile, public Source {
 public:
  // Reads the header. The data must outlive the source. Its sides are divided by `scale`: 1, 2, 4 or 8.
  // With a store, a file that has been decoded before is decoded sooner. Without a
  // transform, or at a smaller scale, libjpeg's own is used.
  JpegSource(const uint8_t* data, size_t size, int channels, int scale = 1, IndexStore* indexes = nullptr,
             InverseDct transform = nullptr);

  // The size after scaling. Windows lie within it.
  int scaled_height() const { return (height() + scale_ - 1) / scale_; }
  int scaled_width() const { return (width() + scale_ - 1) / scale_; }

  // Has a file that is not CMYK decoded to BGR. Call it before `open`.
  void put_blue_first();

  // Throws unless libjpeg accepts the tables, and one scan runs to the end-of-image marker. Decoding can then
  // meet damage, but nothing that libjpeg treats as an error. The source cannot be opened afterwards.
  void require_whole();

  void open(Rect window, Buffer& scratch) override;
  const uint8_t* next_row() override;

 private:
  void prepare_scaling();
  void begin_scaled_scan();
  std::unique_ptr<McuReader> new_reader();
  void take_over_scan(size_t left, size_t columns);
  void take_over_rows();
  void read_row();
  void check_remainder();

  const uint8_t *const start_, *const end_;
  const int scale_;
  IndexStore* const indexes_;
  const InverseDct transform_;
  TrickledInput input_;
  jpeg_progress_mgr progress_{};
  int scans_seen_ = 0;
  JQUANT_TBL quantisers_[4];  // For each component, when scaling.
  std::unique_ptr<CodedScan> scan_;
  std::unique_ptr<McuReader> reader_;
  std::unique_ptr<BlockRows> block_rows_;
  McuWindow wanted_{};
  size_t next_mcu_ = 0, next_mcu_column_ = 0;
  bool is_suspect_ = false;  // Its markers are irregular, so libjpeg reads all of it.
  uint8_t* row_ = nullptr;
  Rect window_{};
  int columns_before_ = 0;  // Decoded, but left of the window.
};

}  // namespace feedline
