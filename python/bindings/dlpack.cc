#include "python/bindings/dlpack.h"

#include <vector>

#include "framework/base/error.h"

namespace cleave::python {
namespace {

using nb::literals::operator""_a;

// PyTorch can put a change of sign off, and DLPack does not pass that on.
bool has_pending_sign(nb::handle object) {
  return nb::hasattr(object, "is_neg") &&
         (nb::cast<bool>(object.attr("is_neg")()) || nb::cast<bool>(object.attr("is_conj")()));
}

nb::object detached(nb::handle object) {
  return nb::hasattr(object, "detach") ? object.attr("detach")() : nb::borrow(object);
}

// NumPy's own from_dlpack gives a read-only array before its version 2.2.
nb::object share_memory(nb::handle object) {
  nb::ndarray<nb::device::cpu> array;
  if (!nb::try_cast(object, array, false)) return numpy("from_dlpack")(object);
  return numpy_at(nb::ndarray<nb::ro>(array), array.data(), keep(array));
}

}  // namespace

nb::object to_read(nb::handle object) {
  nb::object plain = detached(object);
  if (has_pending_sign(plain)) plain = plain.attr("resolve_conj")().attr("resolve_neg")();
  return plain;
}

nb::object to_write(nb::handle object) {
  if (has_pending_sign(object)) fail("a negated or conjugated view cannot be written");
  return detached(object);
}

nb::object numpy_at(const nb::ndarray<nb::ro>& array, void* first, nb::handle owner) {
  using Code = nb::dlpack::dtype_code;
  const auto code = static_cast<Code>(array.dtype().code);
  if (code == Code::Bfloat || code > Code::Bool) {
    fail("it is {}float{}, which NumPy lacks: convert it to float32",
         code == Code::Bfloat ? "b" : "", array.dtype().bits);
  }
  const std::vector<size_t> shape(array.shape_ptr(), array.shape_ptr() + array.ndim());
  return nb::ndarray<nb::numpy>(first, shape.size(), shape.data(), owner, array.stride_ptr(),
                                array.dtype())
      .cast();
}

nb::object to_numpy(nb::handle object) {
  if (!nb::hasattr(object, "__dlpack__") || nb::isinstance(object, numpy("ndarray"))) {
    return numpy("asarray")(object);
  }
  const nb::object plain = to_read(object);
  try {
    return share_memory(plain);
  } catch (const nb::python_error& error) {
    // Arrow's bools, for one, can be converted but not shared.
    if (!error.matches(PyExc_Exception) || !nb::hasattr(plain, "__array__")) throw;
  }
  return numpy("asarray")(plain);
}

void bind_dlpack(nb::module_& module) {
  module.def("to_numpy", to_numpy, "array"_a.none());
  module.def(
      "share_memory", [](nb::handle array) { return share_memory(to_write(array)); }, "array"_a,
      "A NumPy array through which this one is written.");
}

}  // namespace cleave::python
