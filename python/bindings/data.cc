#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "engine/data/array_dataset.h"
#include "engine/data/cell.h"
#include "engine/data/click_logs.h"
#include "engine/data/dataset.h"
#include "engine/data/record_reader.h"
#include "python/bindings/convert.h"

namespace cleave::python {
namespace {

using nb::literals::operator""_a;

// A Python object that may be copied and dropped without the GIL.
using Held = std::shared_ptr<nb::object>;

Held hold(nb::object object) {
  return {new nb::object(std::move(object)), [](const nb::object* held) {
            const nb::gil_scoped_acquire acquired;
            delete held;
          }};
}

// The bytes objects that a Python iterator yields.
class ChunkStream final : public data::ByteStream {
 public:
  explicit ChunkStream(Held chunks) : chunks_(std::move(chunks)) {}

  size_t read(std::span<char> buffer) override {
    while (offset_ == chunk_.size()) {
      const nb::gil_scoped_acquire acquired;
      const nb::object next = nb::module_::import_("builtins").attr("next")(*chunks_, nb::none());
      if (next.is_none()) return 0;
      const auto bytes = nb::cast<nb::bytes>(next);
      chunk_.assign(bytes.c_str(), bytes.size());
      offset_ = 0;
    }
    const size_t count = chunk_.copy(buffer.data(), buffer.size(), offset_);
    offset_ += count;
    return count;
  }

 private:
  Held chunks_;
  std::string chunk_;
  size_t offset_ = 0;
};

// `origin` is the file that the table is read from, or a function that gives its fingerprint.
data::Source table_source(std::string name, Names columns, int64_t rows, nb::object chunks,
                          nb::object origin) {
  data::Source source{.name = std::move(name),
                      .open =
                          [chunks = hold(std::move(chunks))] {
                            const nb::gil_scoped_acquire acquired;
                            return std::make_unique<ChunkStream>(hold((*chunks)()));
                          },
                      .table_columns = std::move(columns),
                      .table_rows = rows};
  if (nb::isinstance<data::Source>(origin)) {
    const auto& file = nb::cast<const data::Source&>(origin);
    source.fingerprint = file.fingerprint;
    source.hash_of_ends = file.hash_of_ends;
  } else {
    source.fingerprint = [fingerprint = hold(std::move(origin))] {
      const nb::gil_scoped_acquire acquired;
      return nb::cast<uint64_t>((*fingerprint)());
    };
  }
  return source;
}

std::unique_ptr<data::Dataset> schema_dataset(data::Sources sources, data::Schema schema,
                                              const data::ReadOptions& read,
                                              const data::Order& order, bool labelled,
                                              const std::map<std::string, std::string>& text_inputs,
                                              const Builder* program) {
  schema.read_with(read);
  std::vector<data::Input> inputs = schema.inputs(labelled);
  for (const auto& [name, column] : text_inputs) {
    inputs.push_back(schema.input(name, {{.name = column, .role = data::ColumnRole::kText}}));
  }
  if (program != nullptr) inputs = data::fit_to(program->program(), inputs);
  return std::make_unique<data::Dataset>(std::move(sources), std::move(schema), std::move(inputs),
                                         order);
}

std::unique_ptr<data::Dataset> selected_dataset(data::Sources sources,
                                                const data::InputColumns& inputs,
                                                const data::Roles& roles,
                                                const data::ReadOptions& read,
                                                const data::Order& order, const Builder* program) {
  data::Selection selection = data::select_columns(
      sources, inputs, program != nullptr ? &program->program() : nullptr, roles, read);
  return std::make_unique<data::Dataset>(std::move(sources), std::move(selection.schema),
                                         std::move(selection.inputs), order);
}

// With no program to give the types, whole numbers are int64 and the rest float32.
Feed untyped_feed(const nb::dict& arrays) {
  Feed feed;
  for (const auto [key, array] : arrays) {
    const std::string name = to_name(key);
    const bool ragged = nb::hasattr(array, "offsets");
    const nb::object values = ragged ? array.attr("values") : nb::borrow(array);
    const auto kind = nb::cast<std::string>(values.attr("dtype").attr("kind"));
    const DType dtype = kind == "i" || kind == "u" ? DType::kInt64 : DType::kFloat32;
    const std::string what = "input '" + name + "'";
    Tensor tensor = to_tensor(values, dtype, what);
    if (!ragged) {
      feed[name] = std::move(tensor);
      continue;
    }
    Type type = dense({kBatch, kDynamic});
    type.kind = VarKind::kRagged;
    type.dtype = dtype;
    for (int axis = 1; axis < tensor.shape().rank(); ++axis) {
      type.shape.push_back(tensor.shape()[axis]);
    }
    feed[name] = to_value(array, type, what);
  }
  return feed;
}

nb::object next_batch(BatchSource& source) {
  const std::optional<Feed> batch = without_gil([&] { return source.next(); });
  if (!batch) return nb::none();
  return to_python(*batch);
}

void bind_options(nb::module_& module) {
  using data::Order, data::ReadOptions, data::Roles;
  nb::class_<ReadOptions>(module, "ReadOptions")
      .def(nb::init())
      .def_rw("format", &ReadOptions::format)
      .def_rw("separator", &ReadOptions::separator)
      .def_rw("header", &ReadOptions::header)
      .def_rw("columns", &ReadOptions::columns)
      .def_rw("decimal", &ReadOptions::decimal)
      .def_rw("list_separator", &ReadOptions::list_separator)
      .def_rw("slot_order", &ReadOptions::slot_order)
      .def_rw("encoding", &ReadOptions::encoding)
      .def_rw("skip_rows", &ReadOptions::skip_rows)
      .def_rw("skip_bad_lines", &ReadOptions::skip_bad_lines)
      .def("check", [](const ReadOptions& options) { data::check(options); });
  nb::class_<Roles>(module, "Roles")
      .def(nb::init())
      .def_rw("label", &Roles::label)
      .def_rw("needs_label", &Roles::needs_label)
      .def_rw("weight", &Roles::weight)
      .def_rw("categorical", &Roles::categorical)
      .def_rw("numeric", &Roles::numeric)
      .def_rw("lists", &Roles::lists)
      .def_rw("ids", &Roles::ids)
      .def_rw("shared", &Roles::shared)
      .def_rw("ignore", &Roles::ignore)
      .def_rw("task", &Roles::task)
      .def_rw("classes", &Roles::classes)
      .def_rw("scaling", &Roles::scaling);
  nb::enum_<data::Split>(module, "Split")
      .value("all", data::Split::kAll)
      .value("train", data::Split::kTrain)
      .value("test", data::Split::kTest);
  nb::class_<Order>(module, "Order")
      .def(nb::init())
      .def_rw("batch_size", &Order::batch_size)
      .def_rw("shuffle", &Order::shuffle_buffer)
      .def_rw("seed", &Order::seed)
      .def_rw("split", &Order::split)
      .def_rw("test_fraction", &Order::test_fraction)
      .def_rw("shard_files", &Order::shard_files)
      .def_rw("even_end", &Order::even_end);
}

void bind_sources(nb::module_& module) {
  const nb::class_<data::Source> source(module, "Source");
  module.def("find_files", &data::find_files, "paths"_a);
  module.def("file_source", &data::file_source, "path"_a);
  module.def("table_source", &table_source, "name"_a, "columns"_a, "rows"_a, "chunks"_a,
             "origin"_a);
}

void bind_schema(nb::module_& module) {
  using data::Schema;
  nb::class_<Schema>(module, "Schema")
      .def_static("from_json", &Schema::from_json, "text"_a)
      .def("to_json", &Schema::to_json)
      .def("describe", &Schema::describe)
      .def("read_options", [](const Schema& self) { return self.read; });
  module.def("infer_schema", &data::infer_schema, "sources"_a, "roles"_a, "read"_a, WithoutGil());
}

void bind_datasets(nb::module_& module) {
  nb::class_<BatchSource>(module, "BatchSource", "Where a trainer gets its batches.")
      .def(
          "start",
          [](BatchSource& self, int64_t epoch, int rank, int world_size, int64_t first_batch) {
            self.start({epoch, rank, world_size, first_batch});
          },
          "epoch"_a, "rank"_a, "world_size"_a, "first_batch"_a, WithoutGil())
      .def("next", &next_batch, nb::sig("def next(self) -> dict[str, typing.Any] | None"))
      .def("identity", &BatchSource::identity, WithoutGil())
      .def("former_identity", &BatchSource::former_identity, WithoutGil());
  nb::class_<data::Dataset, BatchSource>(module, "TextDataset")
      .def("skipped", &data::Dataset::skipped)
      .def("estimated_rows", &data::Dataset::estimated_rows, WithoutGil());
  nb::class_<data::ArrayDataset, BatchSource>(module, "ArrayDataset")
      .def("skipped", [](const data::ArrayDataset&) { return 0; })
      .def("estimated_rows", &data::ArrayDataset::rows);

  module.def("schema_dataset", &schema_dataset, "sources"_a, "schema"_a, "read"_a, "order"_a,
             "labelled"_a, "text_inputs"_a, "program"_a.none(), WithoutGil());
  module.def("selected_dataset", &selected_dataset, "sources"_a, "inputs"_a, "roles"_a, "read"_a,
             "order"_a, "program"_a.none(), WithoutGil());
  module.def(
      "array_dataset",
      [](const nb::dict& arrays, const data::Order& order, const Builder* program) {
        return std::make_unique<data::ArrayDataset>(
            program != nullptr ? to_feed(program->program(), arrays) : untyped_feed(arrays), order);
      },
      "arrays"_a, "order"_a, "program"_a.none());
}

}  // namespace

void bind_data(nb::module_& module) {
  bind_options(module);
  bind_sources(module);
  bind_schema(module);
  bind_datasets(module);
  module.def(
      "category_ids",
      [](const Names& cells, std::string_view column) {
        const uint64_t seed = data::column_seed(column);
        std::vector<int64_t> ids;
        ids.reserve(cells.size());
        for (const std::string& cell : cells) {
          ids.push_back(data::category_id(data::trim(cell), seed));
        }
        return ids;
      },
      "cells"_a, "column"_a);
  module.def("write_click_logs", &data::write_click_logs, "path"_a, "rows"_a, "seed"_a,
             WithoutGil());
}

}  // namespace cleave::python
