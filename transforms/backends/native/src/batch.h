// Takes a batch of images from files to finished arrays. Nothing here touches Python.
#pragma once

#include <string>
#include <vector>

#include "index_store.h"
#include "kernel.h"
#include "upright.h"

namespace feedline {

struct Call {
  const Kernel* kernel;
  const double* parameters;  // (images, kernel->parameter_count)
  const bool* active;
};

// How finished pixels are written.
struct Format {
  const void* table;  // (channels, 256), or null to keep the bytes.
  size_t table_channels;
  size_t item_size;
  bool planar;
};

struct Destination {
  void* data;
  size_t shape[3];
};

// How files are to be decoded.
struct Decoding {
  int channels;         // With 1, only a JPEG's luma is decoded, and only a grey PNG is taken.
  bool follows_pillow;  // If not, CMYK JPEGs and WebPs are declined.
  IndexStore* indexes;  // May be null.
  bool blue_first;      // JPEGs are decoded to BGR. It is not for CMYK, or for other formats.
};

class Batch {
 public:
  Batch(size_t count, const Level& level, Decoding decoding);
  ~Batch();

  size_t size() const { return slots_.size(); }

  // A file that cannot be read stays empty, and so is declined: Python then meets the error itself.
  void read_file(size_t row, const std::string& path);
  // The caller keeps the memory alive for these two.
  void set_encoded(size_t row, const uint8_t* data, size_t size, Orientation orientation);
  void set_pixels(size_t row, StridedImage pixels);
  // Has a JPEG decoded with its sides divided by 1, 2, 4 or 8. `measure` takes no notice.
  void set_scale(size_t row, int scale) { slots_.at(row).scale = scale; }
  bool is_jpeg(size_t row) const;

  // Fills `sizes` (images, 2), and returns the rows that need `set_pixels` first.
  std::vector<size_t> measure(int64_t* sizes, double pixel_limit);

  // Renders the rows not yet done. Returns those that need `set_pixels`, each with the damage found.
  std::vector<std::pair<size_t, std::string>> render(const std::vector<Call>& calls, const Format& format,
                                                     const std::vector<Destination>& outs);

 private:
  struct Slot {
    const uint8_t* encoded = nullptr;  // Null: at `offset` in `files_`, which moves as it grows.
    size_t offset = 0, size = 0;
    StridedImage pixels;
    Orientation orientation;  // Of the encoded image.
    bool done = false;
    int scale = 1;
  };

  const uint8_t* encoded(const Slot& slot) const {
    return slot.encoded ? slot.encoded : files_.data() + slot.offset;
  }
  template <typename Use>
  void with_source(const Slot& slot, int scale, Use use) const;

  const Level& level_;
  const Decoding decoding_;
  std::vector<Slot> slots_;
  Buffer files_;
  size_t files_size_ = 0;
};

}  // namespace feedline
