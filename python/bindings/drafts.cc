#include "framework/base/drafts.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/vector.h>

#include <optional>

#include "framework/base/error.h"
#include "python/bindings/convert.h"

namespace cleave::python {

void bind_drafts(nb::module_& module) {
  using nb::literals::operator""_a;
  using Path = std::filesystem::path;  // also for names, which need not be UTF-8
  struct Open {
    explicit Open(const Path& folder) : drafts(std::in_place, folder) {}
    [[nodiscard]] const Drafts& get() const {
      if (!drafts) fail("the drafts have been removed");
      return *drafts;
    }
    std::optional<Drafts> drafts;
  };
  nb::class_<Open>(module, "Drafts",
                   "Files that take their places in a folder once they are whole.")
      .def(nb::init<const Path&>(), "folder"_a, WithoutGil())
      .def(
          "path_of", [](const Open& self, const Path& name) { return self.get().path_of(name); },
          "name"_a)
      .def(
          "publish",
          [](const Open& self, const std::vector<Path>& names) {
            self.get().publish(Names(names.begin(), names.end()));
          },
          "names"_a, WithoutGil())
      .def("close", [](Open& self) { self.drafts.reset(); }, WithoutGil());
}

}  // namespace cleave::python
