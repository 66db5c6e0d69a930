#include "jpeg.h"

#include "entropy_hook.h"
#include "indexed_reader.h"
#include "scaled_jpeg.h"
#include "skim.h"

namespace feedline {
namespace {

// Upsampled chroma depends on the next sample, which is up to 4 pixels away.
constexpr int kMargin = 4;
// libjpeg changes its upsampling method when a component is under three samples wide.
constexpr int kNarrowest = 16;
// libjpeg-turbo writes a vector-aligned row around the cache, and reading it back then costs a
// fifth of the whole image's time. So the row starts this far off alignment.
constexpr size_t kSkew = 4;

boolean pass_over_mcu(j_decompress_ptr, JBLOCKROW*) { return TRUE; }

// The first marker that is not a restart.
const uint8_t* end_of_scan(const uint8_t* data, const uint8_t* end) {
  for (; end - data >= 2; ++data) {
    data = static_cast<const uint8_t*>(std::memchr(data, 0xFF, end - data - 1));
    if (!data) break;
    if (data[1] != 0 && data[1] != 0xFF && (data[1] & ~7) != JPEG_RST0) return data;
  }
  return end;
}

// Like Pillow, takes every four-channel JPEG to hold inverted inks, as Adobe's do.
void inks_to_rgb(uint8_t* row, int width) {
  for (int x = 0; x < width; ++x) {
    const int white = row[4 * x + 3];
    for (int channel = 0; channel < 3; ++channel)
      row[3 * x + channel] = uint8_t(white - ((255 - row[4 * x + channel]) * white + 127) / 255);
  }
}

}  // namespace

JpegSource::JpegSource(const uint8_t* data, size_t size, int channels, int scale, IndexStore* indexes,
                       InverseDct transform)
    : JpegFile(data, size, Metadata::kSkipped),
      start_(data),
      end_(data + size),
      scale_(scale),
      indexes_(indexes),
      transform_(transform) {
  if (is_cmyk() && channels == 1) throw Declined{};
  decoder_.out_color_space = is_cmyk() ? JCS_CMYK : channels == 1 ? JCS_GRAYSCALE : JCS_RGB;
  decoder_.scale_num = 1;
  decoder_.scale_denom = scale;
}

void JpegSource::put_blue_first() {
  if (decoder_.out_color_space == JCS_RGB) decoder_.out_color_space = JCS_EXT_BGR;
}

void JpegSource::require_whole() {
  const uint8_t* const marker = end_of_scan(decoder_.src->next_input_byte, end_);
  if (jpeg_has_multiple_scans(&decoder_) || marker == end_ || marker[1] != JPEG_EOI) throw Declined{};
  errors_.guard([&] { jpeg_start_decompress(&decoder_); });
}

void JpegSource::open(Rect window, Buffer& scratch) {
  window_ = window;
  const uint8_t* scan_data = decoder_.src->next_input_byte;
  const size_t row_bytes = size_t(width()) * 4 + kSlack;
  row_ = scratch.reserve(row_bytes + CodedScan::scratch_bytes(end_ - scan_data) + kSkew) + kSkew;
  if (!decoder_.progressive_mode) input_.take_over(decoder_);  // For the scans that libjpeg reads itself.
  if (scale_ > 1) prepare_scaling();
  errors_.guard([&] { jpeg_start_decompress(&decoder_); });
  require_all_scans();

  const int right = std::min(scaled_width(), std::max(window.left + window.width + kMargin, kNarrowest));
  JDIMENSION left = std::max(0, std::min(window.left - kMargin, right - kNarrowest));
  JDIMENSION columns = right - left;
  errors_.guard(
      [&] { jpeg_crop_scanline(&decoder_, &left, &columns); });  // Moves `left` to the edge of an MCU.
  if (scale_ > 1 && int(columns) < scaled_width()) restore_component_widths(decoder_);
  // A file with several scans was read to its end as decompression started.
  if (!jpeg_has_multiple_scans(&decoder_)) {
    scan_.reset(new CodedScan);  // make_unique would zero its tables.
    is_suspect_ = !scan_->prepare(decoder_, scan_data, end_, row_ + row_bytes);
    if (!is_suspect_ && can_take_over_scans()) take_over_scan(left, columns);
  }
  errors_.guard([&] {
    // Skipping leaves the upsampler in a sound state only at the edge of a row of blocks.
    const int block_height = decoder_.max_v_samp_factor * DCTSIZE / scale_;
    const int skipped = window.top / block_height * block_height;
    if (skipped) jpeg_skip_scanlines(&decoder_, skipped);
  });
  columns_before_ = window.left - int(left);
  while (int(decoder_.output_scanline) < window.top) read_row();
}

void JpegSource::prepare_scaling() {
  errors_.guard([&] { jpeg_calc_output_dimensions(&decoder_); });
  if (!jpeg_has_multiple_scans(&decoder_)) {
    copy_quantisers(decoder_, quantisers_);
    return drop_unused_terms(decoder_);
  }
  decoder_.client_data = this;
  decoder_.progress = &progress_;
  // libjpeg calls this before each step through the file, so also between a scan's header and its data.
  progress_.progress_monitor = [](j_common_ptr codec) {
    JpegSource& self = *static_cast<JpegSource*>(codec->client_data);
    const int scan = self.decoder_.input_scan_number;
    if (std::exchange(self.scans_seen_, scan) != scan) self.begin_scaled_scan();
  };
}

// Most of a progressive file is scans of AC terms, which a block that becomes one pixel has no use for.
void JpegSource::begin_scaled_scan() {
  drop_unused_terms(decoder_);
  const bool is_unused =
      decoder_.progressive_mode && decoder_.Ss > 0 && terms_used(*decoder_.cur_comp_info[0]) == 1;
  if (!is_unused || !can_take_over_scans()) return;
  entropy_methods(decoder_).decode_mcu = pass_over_mcu;
  decoder_.src->next_input_byte = end_of_scan(decoder_.src->next_input_byte, end_);
  decoder_.src->bytes_in_buffer = end_ - decoder_.src->next_input_byte;
}

std::unique_ptr<McuReader> JpegSource::new_reader() {
  if (scale_ > 1 && BlockFinder::suits(*scan_)) {
    SkimReader::Terms terms{};
    for (int i = 0; i < decoder_.comps_in_scan; ++i) terms[i] = terms_used(*decoder_.cur_comp_info[i]);
    return std::make_unique<SkimReader>(*scan_, wanted_, terms);
  }
  if (LaneReader::suits(*scan_)) return std::make_unique<LaneReader>(*scan_, wanted_);
  if (indexes_ && wanted_.last_row > 0) {
    if (const auto index = ScanIndex::of(*scan_, start_, end_ - start_, *indexes_))
      return std::make_unique<IndexedReader>(*scan_, wanted_, *index);
  }
  return std::make_unique<ScanReader>(*scan_);
}

void JpegSource::take_over_scan(size_t left, size_t columns) {
  const size_t side = DCTSIZE / scale_;
  const size_t mcu_width = side * (decoder_.num_components == 1 ? 1 : decoder_.max_h_samp_factor);
  const size_t mcu_height = side * (decoder_.num_components == 1 ? 1 : decoder_.max_v_samp_factor);
  wanted_ = {left / mcu_width, (left + columns - 1) / mcu_width,
             (window_.top + window_.height - 1) / mcu_height};
  reader_ = new_reader();
  decoder_.client_data = this;
  if (transform_ && scale_ == 1) return take_over_rows();
  // libjpeg asks for every MCU in turn, with no blocks for those in the rows that it skips.
  entropy_methods(decoder_).decode_mcu = [](j_decompress_ptr decoder, JBLOCKROW* blocks) -> boolean {
    JpegSource& self = *static_cast<JpegSource*>(decoder->client_data);
    const size_t number = self.next_mcu_++, column = self.next_mcu_column_++;
    if (self.next_mcu_column_ == decoder->MCUs_per_row) self.next_mcu_column_ = 0;
    const bool is_wanted =
        blocks && column >= self.wanted_.first_column && column <= self.wanted_.last_column;
    if (is_wanted && !self.reader_->read(number, blocks)) ERREXIT(decoder, JWRN_HIT_MARKER);
    return TRUE;
  };
}

void JpegSource::take_over_rows() {
  block_rows_ = std::make_unique<BlockRows>(decoder_, *reader_, wanted_, transform_);
  entropy_methods(decoder_).decode_mcu = pass_over_mcu;  // It is still called for the rows that are skipped.
  row_methods(decoder_).decompress_data = [](j_decompress_ptr decoder, JSAMPIMAGE planes) {
    JpegSource& self = *static_cast<JpegSource*>(decoder->client_data);
    if (!self.block_rows_->fill(planes)) ERREXIT(decoder, JWRN_HIT_MARKER);
    return finish_row(*decoder);
  };
}

const uint8_t* JpegSource::next_row() {
  read_row();
  if (is_suspect_ && int(decoder_.output_scanline) == window_.top + window_.height) check_remainder();
  uint8_t* pixels = row_ + size_t(columns_before_) * decoder_.output_components;
  if (decoder_.output_components == 4) inks_to_rgb(pixels, window_.width);
  return pixels;
}

void JpegSource::read_row() {
  errors_.guard([&] { jpeg_read_scanlines(&decoder_, &row_, 1); });
}

// Decodes the rest of a suspect file, so that libjpeg can say whether anything is wrong with it.
void JpegSource::check_remainder() {
  Buffer discarded;
  uint8_t* row = discarded.reserve(size_t(width()) * 4);
  errors_.guard([&] {
    while (decoder_.output_scanline < decoder_.output_height) jpeg_read_scanlines(&decoder_, &row, 1);
    jpeg_finish_decompress(&decoder_);
  });
}

}  // namespace feedline
