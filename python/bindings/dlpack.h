#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

// What DLPack leaves out of another library's array, on the host or on a GPU. Every feed, write
// and collective takes its arrays through these. All need the GIL.
namespace cleave::python {

namespace nb = nanobind;

inline nb::object numpy(const char* name) { return nb::module_::import_("numpy").attr(name); }

// An array whose memory holds the object's values, and which its library will lend.
nb::object to_read(nb::handle object);
// The same over the object's own memory. Throws if there is none.
nb::object to_write(nb::handle object);

// A NumPy array at `first` with the array's dtype, shape and strides. Throws if NumPy lacks the
// dtype.
nb::object numpy_at(const nb::ndarray<nb::ro>& array, void* first, nb::handle owner);
// The values of anything on the host as a NumPy array, which may share their memory.
nb::object to_numpy(nb::handle object);

template <typename Owner>
nb::capsule keep(Owner owner) {
  return {new Owner(std::move(owner)),
          [](void* held) noexcept { delete static_cast<Owner*>(held); }};
}

}  // namespace cleave::python
