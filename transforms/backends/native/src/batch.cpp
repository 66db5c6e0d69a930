#include "batch.h"

#include <sys/stat.h>

#include <stdexcept>

#include "jpeg.h"
#include "open_file.h"
#include "png_source.h"
#include "webp_source.h"

namespace feedline {
namespace {

// The most memory that a thread keeps between batches: enough for a 12-megapixel image and its file.
constexpr size_t kKeptBytes = size_t(52) << 20;

thread_local Buffer idle_files, packed_input;
thread_local Workspace workspace;

template <typename Item>
void write_items(const Image& in, const void* table, bool planar, void* destination) {
  const Item* items = static_cast<const Item*>(table);
  Item* out = static_cast<Item*>(destination);
  if (planar || in.channels == 1) return write_planes(in, items, out);
  if (in.channels != 3) throw std::invalid_argument("expected an image with 1 or 3 channels");
#pragma GCC unroll 4
  for (const uint8_t *pixel = in.data, *end = pixel + in.bytes(); pixel != end; pixel += 3, out += 3) {
    out[0] = items[pixel[0]];
    out[1] = items[256 + pixel[1]];
    out[2] = items[512 + pixel[2]];
  }
}

// A thread mostly sees one table, and often with one image at a time, so it remembers the last.
Table32 with_formulas(const uint32_t* items, size_t channels) {
  thread_local uint32_t last_items[3 * 256];
  thread_local Table32 last;
  if (channels != 3) return {items, {}};
  if (std::memcmp(items, last_items, sizeof last_items) != 0) {
    std::memcpy(last_items, items, sizeof last_items);
    for (size_t channel = 0; channel < 3; ++channel)
      last.formulas[channel] = ValueFormula::behind(items + 256 * channel);
  }
  last.items = items;
  return last;
}

void write_out(Canvas& canvas, const Format& format, const Destination& out) {
  const size_t* size = out.shape + format.planar;
  const size_t channels = out.shape[format.planar ? 0 : 2];
  if (size[0] != size_t(canvas.height()) || size[1] != size_t(canvas.width()) ||
      channels != size_t(canvas.channels()) || (format.table && format.table_channels != channels))
    throw std::invalid_argument("the kernels made an image of another shape than their steps declared");
  if (!format.table) return canvas.finish({out.data, nullptr});
  if (format.item_size == 4 && format.planar) {
    const Table32 table = with_formulas(static_cast<const uint32_t*>(format.table), channels);
    return canvas.finish({out.data, &table});
  }
  const Image in = canvas.result();
  switch (format.item_size) {
    case 1:
      return write_items<uint8_t>(in, format.table, format.planar, out.data);
    case 2:
      return write_items<uint16_t>(in, format.table, format.planar, out.data);
    case 4:
      return write_items<uint32_t>(in, format.table, format.planar, out.data);
    case 8:
      return write_items<uint64_t>(in, format.table, format.planar, out.data);
    default:
      throw std::invalid_argument("a table's items must have 1, 2, 4 or 8 bytes");
  }
}

}  // namespace

Batch::Batch(size_t count, const Level& level, Decoding decoding)
    : level_(level), decoding_(decoding), slots_(count), files_(std::move(idle_files)) {}

Batch::~Batch() {
  idle_files = std::move(files_);
  size_t kept = 0;
  for (Buffer* buffer : {&workspace.between_passes, &workspace.source_row, &idle_files, &packed_input,
                         &workspace.images[0], &workspace.images[1]}) {
    if (kept + buffer->capacity() > kKeptBytes) *buffer = Buffer();
    kept += buffer->capacity();
  }
}

void Batch::read_file(size_t row, const std::string& path) {
  if (path.find('\0') != std::string::npos) return;
  const OpenFile file(path);
  struct stat status;
  if (file.descriptor < 0 || fstat(file.descriptor, &status) != 0 || !S_ISREG(status.st_mode)) return;
  const size_t size = status.st_size;
  if (!file.read(files_.reserve(files_size_ + size) + files_size_, size)) return;
  slots_.at(row) = {nullptr, files_size_, size, {}, {}, false};
  files_size_ += size;
}

void Batch::set_encoded(size_t row, const uint8_t* data, size_t size, Orientation orientation) {
  slots_.at(row) = {data, 0, size, {}, orientation, false};
}

void Batch::set_pixels(size_t row, StridedImage pixels) {
  slots_.at(row) = {nullptr, 0, 0, pixels, {}, false};
}

bool Batch::is_jpeg(size_t row) const {
  const Slot& slot = slots_.at(row);
  return JpegFile::recognises(encoded(slot), slot.size);
}

// Reads an encoded image's header, and calls `use(source, height, width)`.
template <typename Use>
void Batch::with_source(const Slot& slot, int scale, Use use) const {
  const uint8_t* const data = encoded(slot);
#if defined(FEEDLINE_PNG)
  if (PngSource::recognises(data, slot.size)) {
    PngSource png(data, slot.size, decoding_.channels, level_);
    return use(png, png.height(), png.width());
  }
#endif
#if defined(FEEDLINE_WEBP)
  if (WebpSource::recognises(data, slot.size) && decoding_.channels == 3 && decoding_.follows_pillow) {
    WebpSource webp(data, slot.size);
    return use(webp, webp.height(), webp.width());
  }
#endif
  JpegSource jpeg(data, slot.size, decoding_.channels, scale, decoding_.indexes, level_.inverse_dct);
  if (jpeg.is_cmyk() && !decoding_.follows_pillow) throw Declined{};
  if (decoding_.blue_first) jpeg.put_blue_first();
  use(jpeg, jpeg.scaled_height(), jpeg.scaled_width());
}

std::vector<size_t> Batch::measure(int64_t* sizes, double pixel_limit) {
  std::vector<size_t> declined;
  for (size_t row = 0; row < size(); ++row, sizes += 2) {
    const Slot& slot = slots_[row];
    sizes[0] = slot.pixels.height;
    sizes[1] = slot.pixels.width;
    if (slot.pixels.data) continue;
    try {
      with_source(slot, 1, [&](Source&, int height, int width) {
        sizes[0] = height;
        sizes[1] = width;
      });
      if (slot.orientation.swaps_sides()) std::swap(sizes[0], sizes[1]);
      if (double(sizes[0] * sizes[1]) > pixel_limit) declined.push_back(row);
    } catch (const Declined&) {
      declined.push_back(row);
    }
  }
  return declined;
}

std::vector<std::pair<size_t, std::string>> Batch::render(const std::vector<Call>& calls,
                                                          const Format& format,
                                                          const std::vector<Destination>& outs) {
  std::vector<std::pair<size_t, std::string>> declined;
  for (size_t row = 0; row < size(); ++row) {
    Slot& slot = slots_[row];
    if (slot.done) continue;
    const auto render_from = [&](Source& source, int height, int width, int channels) {
      Canvas canvas(source, height, width, channels, level_, workspace);
      for (const Call& call : calls)
        if (call.active[row]) call.kernel->run(canvas, call.parameters + row * call.kernel->parameter_count);
      write_out(canvas, format, outs.at(row));
      slot.done = true;
    };
    try {
      if (slot.pixels.data) {
        PixelSource source(slot.pixels.packed(packed_input));
        render_from(source, slot.pixels.height, slot.pixels.width, slot.pixels.channels);
      } else {
        with_source(slot, slot.scale, [&](Source& stored, int height, int width) {
          UprightSource upright(stored, height, width, decoding_.channels, slot.orientation, packed_input);
          Source& source = slot.orientation.code == 1 ? stored : upright;
          render_from(source, upright.height(), upright.width(), decoding_.channels);
        });
      }
    } catch (const Declined& reason) {
      declined.emplace_back(row, reason.damage);
    }
  }
  return declined;
}

}  // namespace feedline
