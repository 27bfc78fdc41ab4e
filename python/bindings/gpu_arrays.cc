#include "python/bindings/gpu_arrays.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>

#include <map>
#include <vector>

#include "framework/runtime/device.h"
#include "python/bindings/convert.h"
#include "python/bindings/dlpack.h"

namespace cleave::python {
namespace {

using nb::literals::operator""_a;
using Array = nb::ndarray<nb::ro>;

// The GIL gives these to one thread at a time. They outlive every array.
Device& courier(int gpu) {
  static auto* const couriers = new std::map<int, std::shared_ptr<Device>>;
  std::shared_ptr<Device>& device = (*couriers)[gpu];
  if (!device) device = open_device({.name = fmt::format("cuda:{}", gpu)});
  return *device;
}

// PyTorch lends only from its current GPU, and may keep its own note of which one that is.
template <typename Call>
nb::object on_gpu_of_torch(nb::handle object, int gpu, const Call& call) {
  const nb::object torch = nb::module_::import_("sys").attr("modules").attr("get")("torch");
  if (torch.is_none() || !nb::isinstance(object, torch.attr("Tensor"))) return call();
  const nb::object guard = torch.attr("cuda").attr("device")(gpu);
  const auto leave = [&] { guard.attr("__exit__")(nb::none(), nb::none(), nb::none()); };
  guard.attr("__enter__")();
  nb::object result;
  try {
    result = call();
  } catch (...) {
    leave();
    throw;
  }
  leave();
  return result;
}

// The courier's stream then follows what the library has queued.
nb::object ask_for_capsule(nb::handle object, const Device& device) {
  try {
    return object.attr("__dlpack__")("stream"_a = device.stream());
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
  }
  nb::object capsule = object.attr("__dlpack__")();  // TensorFlow takes no stream
  device.wait_for_all_streams();
  return capsule;
}

// `object` comes from to_read or to_write.
Array take(nb::handle object) {
  const int gpu = gpu_of(object).value();
  const Device& device = courier(gpu);
  const std::shared_ptr<void> current = device.make_current();
  Array array;
  try {
    array = nb::cast<Array>(
        on_gpu_of_torch(object, gpu, [&] { return ask_for_capsule(object, device); }), false);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    fail("its library would not lend the array: {}", nb::str(error.value()).c_str());
  }
  return array;
}

// The bytes from an array's lowest element to its highest, counted from its first.
struct Extent {
  explicit Extent(const Array& array) {
    if (array.size() == 0) return;
    const auto item = static_cast<int64_t>(array.itemsize());
    bytes = item;
    for (size_t axis = 0; axis < array.ndim(); ++axis) {
      const int64_t reach = (array.shape_ptr()[axis] - 1) * array.stride(axis) * item;
      start += std::min<int64_t>(reach, 0);
      bytes += std::abs(reach);
    }
  }
  [[nodiscard]] std::byte* lowest(const Array& array) const {
    return static_cast<std::byte*>(const_cast<void*>(array.data())) + start;
  }

  int64_t start = 0;
  int64_t bytes = 0;
};

std::vector<size_t> shape_of(const Array& array) {
  return {array.shape_ptr(), array.shape_ptr() + array.ndim()};
}

// `bytes` cover the extent.
nb::object numpy_like(const Array& array, Tensor bytes) {
  std::byte* first = bytes.writable_bytes().data() - Extent(array).start;
  return numpy_at(array, first, keep(std::move(bytes)));
}

// Writing the gaps of another array could undo what its library has written there.
nb::object stand_in(nb::handle object) {
  const Array array = take(to_write(object));
  if (std::cmp_not_equal(Extent(array).bytes, array.nbytes())) {
    fail("on a GPU, it must have no gaps between its elements");
  }
  return numpy_like(array, Tensor(DType::kByte, {Extent(array).bytes}));
}

void copy_bytes(const Array& host, void* address, int gpu) {
  const Extent extent(host);
  courier(gpu).copy_to(
      address, {DType::kByte, {extent.bytes}, Buffer::borrow(extent.lowest(host), nullptr)});
}

void write_back(const Array& stand_in, nb::handle object) {
  const Array array = take(to_write(object));
  if (Extent(array).bytes != Extent(stand_in).bytes) fail("out has changed its size meanwhile");
  copy_bytes(stand_in, Extent(array).lowest(array), array.device_id());
}

class GpuArray {
 public:
  GpuArray(std::vector<size_t> shape, nb::dlpack::dtype dtype, size_t bytes, int gpu)
      : shape_(std::move(shape)), dtype_(dtype), gpu_(gpu), memory_(courier(gpu).allocate(bytes)) {}

  [[nodiscard]] void* data() const { return memory_.get(); }
  [[nodiscard]] std::pair<int, int> device() const { return {nb::device::cuda::value, gpu_}; }
  [[nodiscard]] nb::tuple shape() const {
    nb::list lengths;
    for (const size_t length : shape_) lengths.append(length);
    return nb::tuple(lengths);
  }
  [[nodiscard]] nb::object dtype() const {
    float nothing = 0;
    const size_t length = 0;
    return nb::ndarray<nb::numpy>(&nothing, 1, &length, nb::none(), nullptr, dtype_)
        .cast()
        .attr("dtype");
  }
  // Borrowers work on streams that are unknown here, so the next user waits for all of them. The
  // courier's own copies are complete when they return.
  [[nodiscard]] nb::object capsule(std::optional<int64_t> stream) {
    constexpr int64_t kNoWait = -1;  // DLPack's word for a consumer that sees to the order itself
    const Device& device = courier(gpu_);
    if (is_lent_ && stream != kNoWait) {
      const bool is_back = memory_.use_count() == 1;
      device.wait_for_all_streams();
      is_lent_ = !is_back;
    }
    is_lent_ = is_lent_ || stream != static_cast<int64_t>(device.stream());
    return nb::ndarray<>(data(), shape_.size(), shape_.data(), keep(memory_), nullptr, dtype_,
                         nb::device::cuda::value, gpu_)
        .cast();
  }

 private:
  std::vector<size_t> shape_;
  nb::dlpack::dtype dtype_;
  int gpu_;
  std::shared_ptr<void> memory_;
  bool is_lent_ = false;
};

void construct(GpuArray* self, nb::handle values, int gpu) {
  const nb::object row_major = numpy("asarray")(values, nb::none(), "C");
  Array host;
  if (!nb::try_cast(row_major, host, false)) fail("a GpuArray needs an array of numbers");
  GpuArray made(shape_of(host), host.dtype(), host.nbytes(), gpu);
  copy_bytes(host, made.data(), gpu);
  new (self) GpuArray(std::move(made));
}

nb::object lend(GpuArray& self, std::optional<int64_t> stream, nb::handle /*max_version*/,
                std::optional<std::pair<int, int>> device, std::optional<bool> copy) {
  if (device.value_or(self.device()) != self.device() || copy.value_or(false)) {
    throw nb::buffer_error("a GpuArray is only shared, on its own GPU: copy what you get from it");
  }
  return self.capsule(stream);
}

}  // namespace

std::optional<int> gpu_of(nb::handle object) {
  if (!nb::hasattr(object, "__dlpack_device__")) return std::nullopt;
  // PyTorch would ask CUDA whether the memory is pinned, which fails in a fork.
  if (nb::getattr(object, "is_cpu", nb::none()).is(nb::bool_(true))) return std::nullopt;
  const nb::object place = object.attr("__dlpack_device__")();
  const auto is = [&](int kind) { return nb::object(place[0]).equal(nb::int_(kind)); };
  if (!is(nb::device::cuda::value) && !is(nb::device::cuda_managed::value)) return std::nullopt;
  return nb::cast<int>(place[1]);
}

nb::object copy_to_host(nb::handle object) {
  const Array array = take(to_read(object));
  const Extent extent(array);
  return numpy_like(
      array,
      courier(array.device_id()).copy_from(extent.lowest(array), DType::kByte, {extent.bytes}));
}

std::optional<Tensor> copy_on_gpu(nb::handle object, DType dtype) {
  const Array array = take(to_read(object));
  if (array.dtype() != dlpack_dtype(dtype)) return std::nullopt;
  const Shape shape(std::span(array.shape_ptr(), array.ndim()));
  for (int axis = 0; axis < shape.rank(); ++axis) {
    if (shape[axis] > 1 && array.stride(axis) != shape.elements(axis + 1)) return std::nullopt;
  }
  return courier(array.device_id()).copy_from(array.data(), dtype, shape);
}

nb::object to_gpu_array(const Tensor& tensor, int gpu) {
  GpuArray array({tensor.shape().begin(), tensor.shape().end()}, dlpack_dtype(tensor.dtype()),
                 tensor.size() * size_of(tensor.dtype()), gpu);
  courier(gpu).copy_to(array.data(), tensor);
  return nb::cast(std::move(array));
}

void bind_gpu_arrays(nb::module_& module) {
  module.def("gpu_of", gpu_of, "array"_a.none());
  module.def("copy_to_host", copy_to_host, "array"_a);
  module.def("stand_in", stand_in, "array"_a, "An empty NumPy array with the same layout.");
  module.def("write_back", write_back, "stand_in"_a.noconvert(), "array"_a);
  nb::class_<GpuArray>(module, "GpuArray",
                       "An array on a GPU, which other libraries take with their from_dlpack.")
      .def("__init__", construct, "values"_a, "gpu"_a = 0)
      .def_prop_ro("shape", &GpuArray::shape)
      .def_prop_ro("dtype", &GpuArray::dtype)
      .def("__dlpack__", lend, nb::kw_only(), "stream"_a = nb::none(), "max_version"_a = nb::none(),
           "dl_device"_a = nb::none(), "copy"_a = nb::none())
      .def("__dlpack_device__", &GpuArray::device)
      .def("__array__",
           [](nb::handle self, const nb::args&, const nb::kwargs&) { return copy_to_host(self); })
      .def("__float__", [](nb::handle self) { return nb::float_(copy_to_host(self)); });
}

}  // namespace cleave::python
