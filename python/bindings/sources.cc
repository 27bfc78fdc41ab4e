// Sources, and among them the tables that Python decodes for the reader's threads.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <pthread.h>

#include <atomic>
#include <thread>

#include "engine/data/stream.h"
#include "formats/category.h"
#include "formats/column_names.h"
#include "formats/pipe.h"
#include "formats/row_reader.h"
#include "python/bindings/convert.h"

namespace cleave::python {
namespace {

using nb::literals::operator""_a;

// Python kills a thread that asks for the GIL while it shuts down, in a way that C++ cannot
// survive. So calls from other threads end before that.
class Gate {
 public:
  // Runs the call with the GIL. False if Python is ending.
  template <typename Call>
  static bool pass(const Call& call) {
    ++inside_;
    const std::unique_ptr<std::atomic<int>, void (*)(std::atomic<int>*)> leave(
        &inside_, [](std::atomic<int>* count) { --*count; });
    if (is_closed_) return false;
    const nb::gil_scoped_acquire acquired;
    call();
    return true;
  }

  static void install() {
    pthread_atfork(nullptr, nullptr, [] { inside_ = 0; });
    const auto close = [] {
      is_closed_ = true;
      while (inside_ > 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    };
    nb::module_::import_("atexit").attr("register")(nb::cpp_function(close, WithoutGil()));
  }

 private:
  static inline std::atomic<int> inside_ = 0;
  static inline std::atomic<bool> is_closed_ = false;
};

// A Python object that any thread may copy and drop.
using Held = std::shared_ptr<nb::object>;

Held hold(nb::object object) {
  return {new nb::object(std::move(object)),
          [](const nb::object* held) { Gate::pass([&] { delete held; }); }};
}

// A Python error needs the GIL wherever it goes, so only an interrupt stays one.
template <typename Call>
void call_python(const Call& call) {
  const bool was_made = Gate::pass([&] {
    try {
      call();
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_Exception)) throw;
      throw Error(nb::str(error.value()).c_str());
    }
  });
  if (!was_made) fail("a table cannot be read while Python exits");
}

template <typename Record>
const Record* record_in(nb::handle capsule, const char* name) {
  const void* record = PyCapsule_GetPointer(capsule.ptr(), name);
  if (record == nullptr) throw nb::python_error();
  return static_cast<const Record*>(record);
}

// The record batches that a Python iterator yields.
class Batches final : public data::ArrowStream {
 public:
  explicit Batches(Held iterator) : iterator_(std::move(iterator)) {}

  std::optional<data::ArrowBatch> next() override {
    std::optional<data::ArrowBatch> batch;
    call_python([&] {
      const nb::object next = nb::module_::import_("builtins").attr("next")(*iterator_, nb::none());
      if (next.is_none()) return;
      const nb::object capsules = next.attr("__arrow_c_array__")();
      batch = {record_in<ArrowSchema>(capsules[0], "arrow_schema"),
               record_in<ArrowArray>(capsules[1], "arrow_array"), hold(capsules)};
    });
    return batch;
  }

 private:
  Held iterator_;
};

// `origin` gives the name, and if it is a file also the fingerprints and the partitions.
data::Source table_source(data::Source origin, nb::handle schema, int64_t rows,
                          nb::object batches) {
  data::Source source = std::move(origin);
  source.table_rows = rows;
  source.table_columns = data::arrow_columns(
      *record_in<ArrowSchema>(schema.attr("__arrow_c_schema__")(), "arrow_schema"));
  if (source.table_columns.empty()) fail("{} has no columns", source.name);
  source.open_table = [batches = hold(std::move(batches))](const Names& columns,
                                                           const data::Opening& opening) {
    Held iterator;
    call_python([&] { iterator = hold((*batches)(columns, opening.is_pass)); });
    return std::make_unique<Batches>(std::move(iterator));
  };
  if (!source.fingerprint) {
    source.fingerprint = [table = source, known = std::make_shared<std::atomic<uint64_t>>(0)] {
      if (*known == 0) *known = data::hash_of_cells(table);
      return known->load();
    };
  }
  return source;
}

data::Source memory_source(std::string name, nb::object former_fingerprint) {
  return {.name = std::move(name),
          .former_fingerprint = [call = hold(std::move(former_fingerprint))] {
            uint64_t value = 0;
            call_python([&] { value = nb::cast<uint64_t>((*call)()); });
            return value;
          }};
}

void construct_stream(data::Stream* self, Names paths, nb::object open_table) {
  new (self)
      data::Stream(std::move(paths), [call = hold(std::move(open_table))](data::Source file) {
        call_python([&] { file = nb::cast<data::Source>((*call)(data::Source(file))); });
        return file;
      });
}

// Each value is text or bytes.
std::vector<int64_t> category_ids(const nb::list& values, std::string_view column) {
  const uint64_t seed = data::column_seed(column);
  std::vector<int64_t> ids;
  ids.reserve(values.size());
  for (const nb::handle value : values) {
    nb::bytes bytes;
    const data::Cell cell =
        nb::try_cast(value, bytes)
            ? data::Cell::of_bytes({bytes.c_str(), bytes.size()})
            : data::Cell::of_text(data::trim(nb::cast<std::string_view>(value)));
    ids.push_back(data::category_id(cell, seed));
  }
  return ids;
}

}  // namespace

void bind_sources(nb::module_& module) {
  Gate::install();
  nb::class_<data::Source>(module, "Source")
      .def_ro("name", &data::Source::name)
      .def_ro("is_pipe", &data::Source::is_pipe)
      .def("table_format", &data::table_format, WithoutGil())
      .def("read_all", [](const data::Source& self) {
        const std::string bytes =
            without_gil([&] { return data::read_up_to(*self.open({}), SIZE_MAX); });
        return nb::bytes(bytes.data(), bytes.size());
      });
  nb::class_<data::Stream>(module, "Stream")
      .def("__init__", &construct_stream, "paths"_a, "open_table"_a)
      .def_ro_static("EVENTS_FOR_ROLES", &data::Stream::kEventsForRoles)
      .def("first_events", &data::Stream::first_events, "wanted"_a, WithoutGil());
  module.def("formats", &data::format_names);
  module.def("find_files", &data::find_files, "paths"_a, WithoutGil());
  module.def("is_pipe", &data::is_pipe, "path"_a);
  module.def("file_source", &data::file_source, "path"_a, WithoutGil());
  module.def("memory_source", &memory_source, "name"_a, "former_fingerprint"_a);
  module.def("table_source", &table_source, "origin"_a, "schema"_a, "rows"_a, "batches"_a);
  module.def("are_maps", &data::are_maps, "objects"_a, "keys"_a, "entries"_a);
  module.def("column_key", &data::column_key, "name"_a);
  module.def("category_ids", &category_ids, "values"_a, "column"_a);
}

}  // namespace cleave::python
