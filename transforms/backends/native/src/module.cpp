// The Python bindings of Batch. They check shapes, keep buffers alive and release the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "array_functions.h"
#include "batch.h"
#include "entropy_hook.h"
#include "gluon_rotate.h"
#include "gpu_jpegs_module.h"
#include "jpeg.h"
#include "restarts.h"
#include "shuffle.h"
#include "tensor_values.h"
#include "torch_numbers.h"
#include "webp_source.h"
#include "weight_tables.h"

#if defined(FEEDLINE_PNG)
#include <libdeflate.h>
#endif

namespace nb = nanobind;
using namespace nb::literals;

namespace feedline {
namespace {

template <typename Item, size_t kDimensions>
using Array = nb::ndarray<Item, nb::ndim<kDimensions>, nb::c_contig, nb::device::cpu>;
using Table = nb::ndarray<nb::ro, nb::shape<-1, 256>, nb::c_contig, nb::device::cpu>;
template <size_t kDimensions>
using Pixels = nb::ndarray<const uint8_t, nb::ndim<kDimensions>, nb::device::cpu>;
using Out = nb::ndarray<nb::c_contig, nb::device::cpu>;  // One image, or several along a first axis.
using PythonCall = std::tuple<std::string, Array<const double, 2>, Array<const bool, 1>>;

template <typename Text>
void require(bool holds, const Text& complaint) {
  if (!holds) throw std::invalid_argument(complaint);
}

template <typename Strided>
StridedImage last_axes(const Strided& pixels) {
  const size_t first = pixels.ndim() - 3;
  const size_t height = pixels.shape(first), width = pixels.shape(first + 1);
  const size_t channels = pixels.shape(first + 2);
  require(height > 0 && width > 0 && std::max(height, width) <= 1 << 28 && (channels == 1 || channels == 3),
          "expected an image with 1 or 3 channels and sides from 1 to 2**28");
  return {pixels.data(),           int(height),          int(width),
          int(channels),           pixels.stride(first), pixels.stride(first + 1),
          pixels.stride(first + 2)};
}

std::vector<Destination> destinations_in(const std::vector<Out>& outs, size_t item_size) {
  std::vector<Destination> destinations;
  for (const Out& out : outs) {
    require(out.ndim() == 3 || out.ndim() == 4, "an output must have 3 or 4 axes");
    require(out.itemsize() == item_size, "an output's type is not the table's");
    const size_t first = out.ndim() - 3, count = first ? out.shape(0) : 1;
    for (size_t row = 0; row < count; ++row)
      destinations.push_back({static_cast<uint8_t*>(out.data()) + row * (out.nbytes() / count),
                              {out.shape(first), out.shape(first + 1), out.shape(first + 2)}});
  }
  return destinations;
}

const Level& level_named(const std::string& name) {
  for (const Level* level : usable_levels())
    if (name == level->name) return *level;
  throw std::invalid_argument("this processor has no vector level named " + name);
}

class PythonBatch {
 public:
  PythonBatch(size_t count, const std::string& level, int channels, bool follows_pillow, IndexStore* indexes,
              bool blue_first)
      : batch_(count, level_named(level), {channels, follows_pillow, indexes, blue_first}) {
    require(channels == 1 || channels == 3, "expected 1 or 3 channels");
  }

  void read_files(Array<const uint8_t, 1> blob, Array<const int64_t, 1> starts,
                  Array<const int64_t, 1> ends) {
    require(starts.size() == batch_.size() && ends.size() == batch_.size(),
            "expected one path for each image");
    const char* text = reinterpret_cast<const char*>(blob.data());
    const nb::gil_scoped_release unlocked;
    for (size_t row = 0; row < batch_.size(); ++row) {
      const size_t start = starts(row), end = ends(row);
      require(start <= end && end <= blob.size(), "a path lies outside its table");
      batch_.read_file(row, std::string(text + start, text + end));
    }
  }

  void set_encoded(size_t row, Array<const uint8_t, 1> data, int orientation) {
    require(orientation >= 1 && orientation <= 8, "expected an orientation from 1 to 8");
    batch_.set_encoded(row, data.data(), data.size(), {orientation});
    owners_.emplace_back(data);
  }

  void set_pixels(size_t row, Pixels<3> pixels) {
    batch_.set_pixels(row, last_axes(pixels));
    owners_.emplace_back(pixels);
  }

  void gather(Pixels<4> images, Array<const int64_t, 1> rows) {
    require(rows.size() == batch_.size(), "expected one row for each image");
    StridedImage image = last_axes(images);
    for (size_t row = 0; row < batch_.size(); ++row) {
      require(size_t(rows(row)) < images.shape(0), "a row lies outside its array");
      image.data = images.data() + rows(row) * images.stride(0);
      batch_.set_pixels(row, image);
    }
    owners_.emplace_back(images);
  }

  void set_scales(Array<const int64_t, 1> scales) {
    require(scales.size() == batch_.size(), "expected one scale for each image");
    for (size_t row = 0; row < batch_.size(); ++row) {
      const int64_t scale = scales(row);
      require(scale == 1 || scale == 2 || scale == 4 || scale == 8, "expected a scale of 1, 2, 4 or 8");
      batch_.set_scale(row, int(scale));
    }
  }

  bool is_jpeg(size_t row) const { return batch_.is_jpeg(row); }

  std::vector<size_t> measure(Array<int64_t, 2> sizes, double pixel_limit) {
    require(sizes.shape(0) == batch_.size() && sizes.shape(1) == 2, "expected two sides for each image");
    const nb::gil_scoped_release unlocked;
    return batch_.measure(sizes.data(), pixel_limit);
  }

  auto render(const std::vector<PythonCall>& python_calls, std::optional<Table> table, bool planar,
              const std::vector<Out>& outs) {
    std::vector<Call> calls;
    for (const auto& [name, parameters, active] : python_calls) {
      const auto found = Kernel::registry().find(name);
      require(found != Kernel::registry().end(), "there is no native kernel named " + name);
      require(parameters.shape(0) == batch_.size() && active.size() == batch_.size() &&
                  parameters.shape(1) == found->second->parameter_count,
              "the parameters of " + name + " have the wrong shape");
      calls.push_back({found->second, parameters.data(), active.data()});
    }
    require(table || !planar, "planes are written through a table");
    const Format format = table ? Format{table->data(), table->shape(0), table->itemsize(), planar}
                                : Format{nullptr, 0, 1, false};
    const std::vector<Destination> destinations = destinations_in(outs, format.item_size);
    require(destinations.size() == batch_.size(), "expected one output for each image");
    const nb::gil_scoped_release unlocked;
    return batch_.render(calls, format, destinations);
  }

 private:
  Batch batch_;
  // The batch points into these.
  std::vector<nb::ndarray<nb::ro>> owners_;
};

void rotate_planes(Array<const float, 3> in, Array<float, 3> out, double cosine, double sine) {
  require(std::equal(in.shape_ptr(), in.shape_ptr() + 3, out.shape_ptr()) &&
              std::max(in.shape(1), in.shape(2)) <= 1 << 28,
          "expected two images of one shape, with sides up to 2**28");
  const nb::gil_scoped_release unlocked;
  gluon_rotate(in.data(), out.data(), in.shape(0), int(in.shape(1)), int(in.shape(2)), cosine, sine);
}

std::optional<nb::bytes> with_restarts(nb::bytes data, size_t spacing) {
  const auto* start = reinterpret_cast<const uint8_t*>(data.c_str());
  const size_t size = data.size();
  std::vector<uint8_t> rewritten;
  try {
    const nb::gil_scoped_release unlocked;
    rewritten = JpegRewriter(start, size).with_restarts(spacing);
  } catch (const Declined&) {
    return {};
  }
  return nb::bytes(rewritten.data(), rewritten.size());
}

std::optional<std::pair<int, int>> size_of_whole_jpeg(Array<const uint8_t, 1> data) {
  try {
    JpegSource jpeg(data.data(), data.size(), 3);
    jpeg.require_whole();
    return std::pair(jpeg.height(), jpeg.width());
  } catch (const Declined&) {
    return {};
  }
}

template <typename Item>
nb::object to_numpy(std::vector<Item>&& items) {
  auto* kept = new std::vector<Item>(std::move(items));
  const nb::capsule owner(kept,
                          [](void* vector) noexcept { delete static_cast<std::vector<Item>*>(vector); });
  return nb::ndarray<nb::numpy, Item>(kept->data(), {kept->size()}, owner).cast();
}

template <typename Weights>
nb::tuple weights_of(Array<const double, 2> axes) {
  require(axes.shape(1) == Weights::kParameters,
          "expected " + std::to_string(Weights::kParameters) + " parameters for each axis");
  BatchWeights<Weights> table = [&] {
    const nb::gil_scoped_release unlocked;
    return BatchWeights<Weights>(axes.data(), axes.shape(0));
  }();
  return nb::make_tuple(to_numpy(std::move(table.records)), to_numpy(std::move(table.starts)),
                        to_numpy(std::move(table.sizes)));
}

std::map<std::string, std::string> kernel_parameters() {
  std::map<std::string, std::string> names;
  for (const auto& [name, kernel] : Kernel::registry()) names[name] = kernel->parameter_names;
  return names;
}

// A version whose three numbers are the digits of `number` in `base`.
std::string dotted(int number, int base) {
  return std::to_string(number / base / base) + "." + std::to_string(number / base % base) + "." +
         std::to_string(number % base);
}

// The library behind each format that this build decodes.
std::map<std::string, std::string> decoders() {
  std::map<std::string, std::string> libraries;
  libraries["JPEG"] = "libjpeg-turbo " + dotted(LIBJPEG_TURBO_VERSION_NUMBER, 1000);
#if defined(FEEDLINE_PNG)
  libraries["PNG"] = "libdeflate " LIBDEFLATE_VERSION_STRING;
#endif
#if defined(FEEDLINE_WEBP)
  libraries["WebP"] = "libwebp " + dotted(WebpSource::library_version(), 256);
#endif
  return libraries;
}

std::vector<std::string> vector_levels() {
  std::vector<std::string> names;
  for (const Level* level : usable_levels()) names.push_back(level->name);
  return names;
}

}  // namespace
}  // namespace feedline

NB_MODULE(_engine, module) {
  using feedline::PythonBatch;
  nb::set_leak_warnings(false);  // A traceback kept until exit holds a batch, and that is no leak.
  module.def("decoders", feedline::decoders);
  module.def("can_take_over_scans", feedline::can_take_over_scans);
  module.def("vector_levels", feedline::vector_levels);
  module.def("resize_weights", feedline::weights_of<feedline::WeightTable>);
  module.def("opencv_weights", feedline::weights_of<feedline::OpenCvWeightTable>);
  module.def("blur_weights", feedline::weights_of<feedline::BlurWeightTable>);
  module.def("kernel_parameters", feedline::kernel_parameters);
  module.def("with_restarts", feedline::with_restarts);
  module.def("size_of_whole_jpeg", feedline::size_of_whole_jpeg, "data"_a.noconvert());
  // Converting an output would fill a copy, so those arguments take no conversion.
  module.def("gluon_rotate", feedline::rotate_planes, "planes"_a, "out"_a.noconvert(), "cosine"_a, "sine"_a);
  feedline::add_array_functions(module);
  feedline::add_gpu_jpegs(module);
  feedline::add_shuffle(module);
  feedline::add_tensor_values(module);
  feedline::add_torch_numbers(module);
  nb::class_<feedline::IndexStore>(module, "IndexStore")
      .def(nb::init<size_t>())
      .def_prop_ro("used_bytes", &feedline::IndexStore::used_bytes);
  nb::class_<PythonBatch>(module, "Batch")
      .def(nb::init<size_t, const std::string&, int, bool, feedline::IndexStore*, bool>(),
           nb::keep_alive<1, 6>())
      .def("read_files", &PythonBatch::read_files)
      .def("set_encoded", &PythonBatch::set_encoded, "row"_a, "data"_a.noconvert(), "orientation"_a = 1)
      .def("set_pixels", &PythonBatch::set_pixels)
      .def("gather", &PythonBatch::gather, "images"_a.noconvert(), "rows"_a)
      .def("set_scales", &PythonBatch::set_scales)
      .def("is_jpeg", &PythonBatch::is_jpeg)
      .def("measure", &PythonBatch::measure, "sizes"_a.noconvert(), "pixel_limit"_a)
      .def("render", &PythonBatch::render, "calls"_a, "table"_a.none(), "planar"_a, "outs"_a.noconvert());
}
