#include "engine/checkpoint.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "framework/base/error.h"
#include "python/bindings/convert.h"

namespace cleave::python {
namespace {

using nb::literals::operator""_a;

nb::object read(const Checkpoint& checkpoint, nb::handle variable, nb::handle ids) {
  return read_variable(variable, ids,
                       [&](const auto&... what) { return checkpoint.read(what...); });
}

}  // namespace

void bind_checkpoint(nb::module_& module) {
  nb::class_<Checkpoint>(module, "Checkpoint",
                         "Reads a checkpoint with no trainer. It stays at the save that it opened, "
                         "even when a running job replaces that.")
      .def(nb::init<const std::filesystem::path&>(), "path"_a, WithoutGil(),
           "Opens the latest save of a folder, or the subfolder of one save.")
      .def_prop_ro(
          "path", [](const Checkpoint& self) { return to_python_path(self.path()); },
          "The subfolder of the save.")
      .def_prop_ro(
          "program", [](const Checkpoint& self) { return Builder(self.program()); },
          "A copy of the program that was trained.")
      .def_prop_ro("step", &Checkpoint::step, "The steps that had been applied.")
      .def_prop_ro("samples", &Checkpoint::samples,
                   "The samples of those steps, over all trainers.")
      .def_prop_ro("epoch", &Checkpoint::epoch, "The passes over the data that were complete.")
      .def_prop_ro("names", &Checkpoint::names,
                   "The names of the parameters, tables, optimizer slots and counters.")
      .def("read", &read, "name"_a, "ids"_a = nb::none(),
           nb::sig("def read(self, name: str | Variable, ids: numpy.typing.ArrayLike | None = None)"
                   " -> numpy.typing.NDArray[typing.Any]"),
           "A dense value, or the rows of these ids as training would read them. A call scans the "
           "table's ids, so ask for many rows at once.")
      .def(
          "ids",
          [](const Checkpoint& self, nb::handle table) {
            const std::string name = to_name(table);
            return to_python(without_gil([&] { return self.ids(name); }));
          },
          "table"_a,
          nb::sig("def ids(self, table: str | Variable) -> numpy.typing.NDArray[numpy.int64]"),
          "The ids that have a row, in increasing order.")
      .def(
          "row_count",
          [](const Checkpoint& self, nb::handle table) { return self.row_count(to_name(table)); },
          "table"_a, nb::sig("def row_count(self, table: str | Variable) -> int"),
          "How many ids have a row.")
      .def(
          "fold",
          [](const Checkpoint& self, const std::filesystem::path& folder) {
            return to_python_path(without_gil([&] { return self.fold(folder); }));
          },
          "folder"_a,
          "Writes a copy that stands alone, as a new save in that folder. Returns its subfolder.")
      .def("__repr__", [](const Checkpoint& self) {
        return fmt::format("<cleave.Checkpoint at step {}>", self.step());
      });
}

}  // namespace cleave::python
