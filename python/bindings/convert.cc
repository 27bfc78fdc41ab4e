#include "python/bindings/convert.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>

#include "framework/base/error.h"
#include "framework/runtime/compiled_program.h"
#include "framework/runtime/device.h"
#include "python/bindings/dlpack.h"
#include "python/bindings/gpu_arrays.h"

namespace cleave::python {
namespace {

nb::object value_class(const char* name) {
  return nb::module_::import_("cleave.values").attr(name);
}

// What each call of a small batch needs of NumPy, where a look-up by name would cost as much as a
// layer. It is never released.
struct NumPy {
  static const NumPy& get() {
    // An import lets other threads run, so the guard of a static could deadlock with the GIL.
    static const NumPy* known = nullptr;
    if (known == nullptr) known = new NumPy;
    return *known;
  }

  nb::object array = numpy("ndarray");
  nb::object empty = numpy("empty");
  nb::object float32 = numpy("dtype")("float32");
};

// The memory of an object, unless it is not in one piece and in C's order.
class BufferView {
 public:
  explicit BufferView(nb::handle object) {
    if (PyObject_GetBuffer(object.ptr(), &view_, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) != 0)
      PyErr_Clear();
  }
  BufferView(const BufferView&) = delete;
  BufferView& operator=(const BufferView&) = delete;
  ~BufferView() { PyBuffer_Release(&view_); }

  [[nodiscard]] bool holds(DType dtype) const {
    if (view_.obj == nullptr) return false;
    const std::string_view format = view_.format;
    return (dtype == DType::kFloat32 && format == "f") || (dtype == DType::kInt64 && format == "l");
  }
  [[nodiscard]] Shape shape() const {
    return Shape(std::span<const int64_t>(view_.shape, view_.ndim));
  }
  [[nodiscard]] std::byte* data() const { return static_cast<std::byte*>(view_.buf); }

 private:
  Py_buffer view_{};
};

Tensor copy_of(const std::byte* data, DType dtype, const Shape& shape) {
  Tensor tensor(dtype, shape);
  const std::span<std::byte> bytes = tensor.writable_bytes();
  std::copy_n(data, bytes.size(), bytes.data());
  return tensor;
}

bool is_plain_array(nb::handle object) { return object.type().is(NumPy::get().array); }

std::string text_of(nb::handle object) { return nb::cast<std::string>(nb::str(object)); }
std::string class_of(nb::handle object) { return text_of(object.type().attr("__name__")); }

nb::object as_array(nb::handle object, DType dtype) {
  nb::object array;
  try {
    array = to_numpy(object);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    fail("expected an array, got a {} that is not one: {}", class_of(object),
         text_of(error.value()));
  }
  const bool integers = dtype == DType::kInt64 || dtype == DType::kByte;
  const std::string_view kinds = integers ? "biu" : "biuf";
  // An empty list has NumPy's default type, which says nothing.
  const std::string kind = text_of(array.attr("dtype").attr("kind"));
  if (kinds.find(kind) == std::string_view::npos && nb::cast<int64_t>(array.attr("size")) > 0) {
    const bool opaque =
        text_of(array.attr("dtype")) == "object" && nb::cast<int>(array.attr("ndim")) == 0;
    // NumPy's name for a type of text ends in its bits, as in "str160".
    const bool is_text = kind == "U";
    const std::string given = is_text ? "str" : text_of(array.attr("dtype").attr("name"));
    fail("expected {} values, got {}", to_string(dtype), opaque ? class_of(object) : given);
  }
  const std::string name(dtype == DType::kByte ? "uint8" : to_string(dtype));
  array = numpy("asarray")(array, name, "C");
  if (dtype == DType::kFloat32 && kind == "i") {
    const auto numbers = nb::cast<nb::ndarray<const float, nb::c_contig>>(array);
    const auto is_a_hash = [](float x) { return std::abs(x) > 0x1p56F; };
    if (std::any_of(numbers.data(), numbers.data() + numbers.size(), is_a_hash)) {
      fail(
          "expected numbers, got integers as large as hashed categories. If they come from a "
          "dataset, loop over dataset.batches(program=program); if they are meant, give floats");
    }
  }
  return array;
}

Tensor copy_of(nb::handle object, DType dtype) {
  if (is_plain_array(object)) {
    if (const BufferView view(object); view.holds(dtype))
      return copy_of(view.data(), dtype, view.shape());
  } else if (gpu_of(object)) {
    std::optional<Tensor> copy = copy_on_gpu(object, dtype);
    return copy ? *copy : copy_of(copy_to_host(object), dtype);
  }
  const auto array = nb::cast<nb::ndarray<nb::ro, nb::c_contig>>(as_array(object, dtype));
  return copy_of(static_cast<const std::byte*>(array.data()), dtype,
                 Shape(std::span(array.shape_ptr(), array.ndim())));
}

Value unchecked_value(nb::handle object, const Type& type) {
  if (type.kind == VarKind::kDense && is_plain_array(object)) return copy_of(object, type.dtype);
  if (nb::isinstance(object, value_class("Ragged"))) {
    return Value::ragged(copy_of(object.attr("values"), type.dtype),
                         copy_of(object.attr("offsets"), DType::kInt64));
  }
  if (type.kind == VarKind::kRagged) {
    fail("expected {} as a cleave.Ragged(values, offsets), got {}", to_string(type),
         class_of(object));
  }
  if (nb::isinstance(object, value_class("SparseRows"))) {
    return Value::sparse(copy_of(object.attr("ids"), DType::kInt64),
                         copy_of(object.attr("rows"), type.dtype));
  }
  return copy_of(object, type.dtype);
}

template <typename Convert>
auto naming(std::string_view what, const Convert& convert) {
  try {
    return convert();
  } catch (const DeviceError& error) {
    throw DeviceError(fmt::format("{}: {}", what, error.what()));
  } catch (const Error& error) {
    fail("{}: {}", what, error.what());
  }
}

}  // namespace

nb::dlpack::dtype dlpack_dtype(DType dtype) {
  switch (dtype) {
    case DType::kFloat32:
      return nb::dtype<float>();
    case DType::kInt64:
      return nb::dtype<int64_t>();
    case DType::kFloat64:
      return nb::dtype<double>();
    default:
      return nb::dtype<uint8_t>();
  }
}

Tensor to_tensor(nb::handle object, DType dtype, std::string_view what) {
  return naming(what, [&] { return copy_of(object, dtype); });
}

Value to_value(nb::handle object, const Type& type, std::string_view what) {
  return naming(what, [&] {
    Value value = unchecked_value(object, type);
    check_value(value, type);
    return value;
  });
}

Feed to_feed(const Program& program, nb::handle mapping) {
  Feed feed;
  const auto add = [&](nb::handle key, nb::handle object) {
    const std::string name = to_name(key);
    if (!program.has_var(name) || program.var(name).role != Role::kInput) {
      (void)check_feed(program, {{name, Value()}});  // throws, listing the inputs
    }
    feed[name] = to_value(object, program.var(name).type, "input '" + name + "'");
  };
  if (PyDict_CheckExact(mapping.ptr()) != 0) {
    for (const auto [key, object] : nb::borrow<nb::dict>(mapping))
      add(nb::borrow(key), nb::borrow(object));
    return feed;
  }
  if (!nb::hasattr(mapping, "items")) {
    fail("a feed is a dict from the inputs' names to arrays, got {}", class_of(mapping));
  }
  if (nb::hasattr(mapping, "check_for")) mapping.attr("check_for")(ProgramView{&program});
  for (const nb::handle item : mapping.attr("items")()) add(item[0], item[1]);
  return feed;
}

std::optional<Initializer> to_initializer(nb::handle init, std::string_view name) {
  if (init.is_none()) return std::nullopt;
  if (nb::isinstance<Initializer>(init)) return nb::cast<Initializer>(init);
  if (nb::isinstance<nb::float_>(init) || nb::isinstance<nb::int_>(init))
    return Initializer(nb::cast<double>(init));
  const Tensor values = to_tensor(init, DType::kFloat32, fmt::format("init of '{}'", name));
  return values.shape().rank() == 0 ? Initializer(values.item<float>()) : Initializer(values);
}

std::string to_name(nb::handle object) {
  if (nb::isinstance<Variable>(object)) return nb::cast<const Variable&>(object).name();
  std::string name;
  if (!nb::try_cast(object, name)) fail("expected a name or a Variable, got {}", class_of(object));
  return name;
}

Names to_names(nb::handle objects) {
  if (objects.is_none()) return {};
  if (nb::isinstance<nb::str>(objects) || nb::isinstance<Variable>(objects) ||
      !nb::isinstance<nb::iterable>(objects)) {
    return {to_name(objects)};
  }
  Names names;
  for (const nb::handle object : objects) names.push_back(to_name(object));
  return names;
}

nb::object to_python(Tensor tensor) {
  if (!tensor.defined()) return nb::none();
  // A few predictions are quicker to copy than to lend.
  if (tensor.dtype() == DType::kFloat32 && tensor.size() <= 1024 && tensor.shape().rank() == 2) {
    const NumPy& known = NumPy::get();
    nb::object array =
        known.empty(nb::make_tuple(tensor.shape()[0], tensor.shape()[1]), known.float32);
    std::ranges::copy(tensor.bytes(), BufferView(array).data());
    return array;
  }
  std::byte* data = tensor.writable_bytes().data();  // copies only if the memory is shared
  const std::vector<size_t> shape(tensor.shape().begin(), tensor.shape().end());
  const nb::dlpack::dtype dtype = dlpack_dtype(tensor.dtype());
  const nb::capsule owner = keep(std::move(tensor));
  return nb::ndarray<nb::numpy>(data, shape.size(), shape.data(), owner, nullptr, dtype).cast();
}

std::optional<int> gpu_of_feed(nb::handle mapping) {
  for (const nb::handle item : mapping.attr("items")()) {
    const nb::object value = item[1];
    if (is_plain_array(value)) continue;
    const bool is_ragged = nb::hasattr(value, "offsets");
    if (const auto gpu = gpu_of(is_ragged ? nb::object(value.attr("values")) : value)) return gpu;
  }
  return std::nullopt;
}

nb::object to_python(const Value& value, std::optional<int> gpu) {
  const auto array = [&](const Tensor& tensor) {
    return gpu && tensor.defined() ? to_gpu_array(tensor, *gpu) : to_python(tensor);
  };
  switch (value.kind) {
    case VarKind::kDense:
      return array(value.data);
    case VarKind::kRagged:
      return value_class("Ragged")(array(value.data), array(value.index));
    case VarKind::kSparseRows:
      return value_class("SparseRows")(array(value.index), array(value.data));
    default:
      fail("a table has no array of its own; read its rows with ids=");
  }
}

nb::dict to_python(const Feed& values, std::optional<int> gpu) {
  nb::dict result;
  for (const auto& [name, value] : values) result[nb::cast(name)] = to_python(value, gpu);
  return result;
}

}  // namespace cleave::python
