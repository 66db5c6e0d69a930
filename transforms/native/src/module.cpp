// The Python face of Batch: checks shapes, keeps buffers alive and releases the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "batch.h"
#include "jpeg.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace feedline {
namespace {

template <typename Item, size_t kDimensions>
using Array = nb::ndarray<Item, nb::ndim<kDimensions>, nb::c_contig, nb::device::cpu>;
using Table = nb::ndarray<nb::ro, nb::shape<-1, 256>, nb::c_contig, nb::device::cpu>;
using Out = nb::ndarray<nb::ndim<3>, nb::c_contig, nb::device::cpu>;
using PythonCall = std::tuple<std::string, Array<const double, 2>, Array<const bool, 1>>;

void require(bool holds, const std::string& complaint) {
  if (!holds) throw std::invalid_argument(complaint);
}

const Level& level_named(const std::string& name) {
  for (const Level* level : usable_levels())
    if (name == level->name) return *level;
  throw std::invalid_argument("this processor has no vector level named " + name);
}

class PythonBatch {
 public:
  PythonBatch(size_t count, const std::string& level) : batch_(count, level_named(level)) {}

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

  void set_encoded(size_t row, nb::bytes data) {
    batch_.set_encoded(row, reinterpret_cast<const uint8_t*>(data.c_str()), data.size());
    encoded_.push_back(std::move(data));
  }

  void set_pixels(size_t row, Array<const uint8_t, 3> pixels) {
    const size_t height = pixels.shape(0), width = pixels.shape(1), channels = pixels.shape(2);
    require(pixels.size() > 0 && std::max(height, width) <= 1 << 28 && (channels == 1 || channels == 3),
            "expected an image with 1 or 3 channels and sides from 1 to 2**28");
    // A canvas never writes to its source.
    batch_.set_pixels(row, {const_cast<uint8_t*>(pixels.data()), int(height), int(width), int(channels)});
    pixels_.push_back(std::move(pixels));
  }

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
    std::vector<Destination> destinations;
    for (const Out& out : outs) {
      require(out.itemsize() == format.item_size, "an output's type is not the table's");
      destinations.push_back({out.data(), {out.shape(0), out.shape(1), out.shape(2)}});
    }
    const nb::gil_scoped_release unlocked;
    return batch_.render(calls, format, destinations);
  }

 private:
  Batch batch_;
  // The batch points into these.
  std::vector<nb::bytes> encoded_;
  std::vector<Array<const uint8_t, 3>> pixels_;
};

std::string jpeg_version() {
  constexpr int kNumber = LIBJPEG_TURBO_VERSION_NUMBER;
  return std::to_string(kNumber / 1000000) + "." + std::to_string(kNumber / 1000 % 1000) + "." +
         std::to_string(kNumber % 1000);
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
  module.def("jpeg_version", feedline::jpeg_version);
  module.def("vector_levels", feedline::vector_levels);
  // Converting an output would fill a copy, so those arguments take no conversion.
  nb::class_<PythonBatch>(module, "Batch")
      .def(nb::init<size_t, const std::string&>())
      .def("read_files", &PythonBatch::read_files)
      .def("set_encoded", &PythonBatch::set_encoded)
      .def("set_pixels", &PythonBatch::set_pixels)
      .def("measure", &PythonBatch::measure, "sizes"_a.noconvert(), "pixel_limit"_a)
      .def("render", &PythonBatch::render, "calls"_a, "table"_a.none(), "planar"_a, "outs"_a.noconvert());
}
