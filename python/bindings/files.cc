#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <optional>

#include "framework/base/error.h"
#include "framework/base/file.h"
#include "python/bindings/convert.h"

namespace cleave::python {
namespace {

struct ClosableFile {
  File& get() {
    if (!file) fail("the file has been closed");
    return *file;
  }
  std::optional<File> file;
};

nb::bytes read_bytes_at(ClosableFile& self, int64_t offset, int64_t most) {
  const File& file = self.get();
  const int64_t count = std::max<int64_t>(std::min(most, file.size() - offset), 0);
  auto bytes = nb::steal<nb::bytes>(PyBytes_FromStringAndSize(nullptr, count));
  if (!bytes.is_valid()) throw nb::python_error();
  const std::span room(PyBytes_AsString(bytes.ptr()), count);
  without_gil([&] { file.read(offset, std::as_writable_bytes(room)); });
  return bytes;
}

}  // namespace

nb::typed<nb::object, std::filesystem::path> to_python_path(const std::filesystem::path& path) {
  const nb::object as_path = nb::module_::import_("cleave._storage").attr("as_path");
  return nb::typed<nb::object, std::filesystem::path>(as_path(path));
}

void bind_files(nb::module_& module) {
  using nb::literals::operator""_a;
  using Path = std::filesystem::path;
  nb::class_<ClosableFile>(module, "File")
      .def_static(
          "open_if_there",
          [](const Path& path) -> std::optional<ClosableFile> {
            std::optional<File> file = File::open_if_there(path);
            if (!file) return std::nullopt;
            return ClosableFile{std::move(file)};
          },
          "path"_a, WithoutGil())
      .def_static(
          "open_folder", [](const Path& path) { return ClosableFile{File::open_folder(path)}; },
          "path"_a)
      .def_prop_ro("size", [](ClosableFile& self) { return self.get().size(); })
      .def("read", &read_bytes_at, "offset"_a, "most"_a)
      .def(
          "lock",
          [](ClosableFile& self, double patience) {
            return self.get().lock(File::Lock::kExclusive, patience);
          },
          "patience"_a, WithoutGil())
      .def("close", [](ClosableFile& self) { self.file.reset(); }, WithoutGil());
  nb::enum_<PathKind>(module, "PathKind")
      .value("MISSING", PathKind::kMissing)
      .value("FILE", PathKind::kFile)
      .value("FOLDER", PathKind::kFolder)
      .value("OTHER", PathKind::kOther);
  module.def("is_remote", &is_remote, "path"_a);
  module.def("absolute_path", &absolute_path, "path"_a);
  module.def("kind_of", &kind_of, "path"_a, WithoutGil());
  module.def("remove_path", &remove_path, "path"_a, WithoutGil());
  module.def(
      "list_folder",
      [](const Path& folder) {
        std::vector<Path> paths;
        for (FolderEntry& entry : list_folder(folder)) paths.push_back(std::move(entry.path));
        return paths;
      },
      "folder"_a, WithoutGil());
  module.def(
      "replace_file",
      [](const Path& path, const nb::bytes& content) {
        const std::string_view bytes(content.c_str(), content.size());
        without_gil([&] { replace_file(path, bytes); });
      },
      "path"_a, "content"_a);
}

}  // namespace cleave::python
