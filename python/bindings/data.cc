#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "engine/data/array_dataset.h"
#include "engine/data/click_logs.h"
#include "engine/data/dataset.h"
#include "python/bindings/convert.h"

namespace cleave::python {
namespace {

using nb::literals::operator""_a;

// A dataset as Python holds it.
class Reader final : public BatchSource {
 public:
  // `origin` is the reader whose map it shares.
  explicit Reader(std::unique_ptr<BatchSource> source, const Reader* origin = nullptr)
      : source_(std::move(source)),
        files_(dynamic_cast<data::Dataset*>(source_.get())),
        origin_(origin == nullptr ? this : origin) {}
  Reader(const Reader&) = delete;
  Reader& operator=(const Reader&) = delete;
  // The threads that this waits for may need the GIL.
  ~Reader() override {
    if (origin_ != this) return;  // a fork lives and dies without the GIL
    without_gil([&] { source_.reset(); });
  }

  void start(const Pass& pass) override { source_->start(pass); }
  std::optional<Feed> next() override {
    std::optional<Feed> batch = source_->next();
    if (!batch || !origin_->program_) return batch;
    const nb::gil_scoped_acquire acquired;
    const int64_t samples = batch->begin()->second.samples();
    batch = to_feed(*origin_->program_, origin_->change_(to_python(*batch)));
    keeps_samples_ = batch->empty() || batch->begin()->second.samples() == samples;
    return batch;
  }
  [[nodiscard]] Origins origins() const override {
    return keeps_samples_ ? source_->origins() : nullptr;
  }
  [[nodiscard]] std::string identity() const override { return source_->identity(); }
  [[nodiscard]] Batching batching() const override { return source_->batching(); }
  [[nodiscard]] std::string former_identity() const override { return source_->former_identity(); }
  [[nodiscard]] std::unique_ptr<BatchSource> fork() const override {
    return std::make_unique<Reader>(source_->fork(), this);
  }
  [[nodiscard]] bool can_fork() const override { return source_->can_fork(); }
  [[nodiscard]] bool rewinds() const override { return source_->rewinds(); }
  [[nodiscard]] std::string stream_name() const override { return source_->stream_name(); }
  [[nodiscard]] Marks moved_marks() const override { return source_->moved_marks(); }
  void end_pass() override { source_->end_pass(); }

  // Each batch goes through this function, which gives a feed for the program.
  void map(nb::object change, const Builder& program) {
    change_ = std::move(change);
    program_ = program.program();
  }

  [[nodiscard]] const data::Dataset* files() const { return files_; }
  [[nodiscard]] int64_t estimated_rows() const {
    return files_ != nullptr ? files_->estimated_rows()
                             : dynamic_cast<data::ArrayDataset&>(*source_).rows();
  }

  // For a reader that has no program to go by: the inputs as a program would have them read.
  std::function<std::vector<data::Input>(const Program&)> inputs_for;

 private:
  std::unique_ptr<BatchSource> source_;
  const data::Dataset* files_;
  const Reader* origin_;
  nb::object change_;
  std::optional<Program> program_;
  bool keeps_samples_ = true;
};

template <typename Source, typename... Args>
std::unique_ptr<Reader> reader_of(Args&&... args) {
  return std::make_unique<Reader>(std::make_unique<Source>(std::forward<Args>(args)...));
}

// Of the stream if there is one, and otherwise of the sources.
std::unique_ptr<Reader> dataset_of(data::Sources sources, const data::Stream* stream,
                                   data::Schema schema, std::vector<data::Input> inputs,
                                   const data::Order& order) {
  if (stream != nullptr)
    return reader_of<data::Dataset>(*stream, std::move(schema), std::move(inputs), order);
  return reader_of<data::Dataset>(std::move(sources), std::move(schema), std::move(inputs), order);
}

std::unique_ptr<Reader> schema_dataset(data::Sources sources, const data::Stream* stream,
                                       data::Schema schema, const data::ReadOptions& read,
                                       const data::Order& order, bool labelled,
                                       const std::optional<std::string>& group,
                                       const std::map<std::string, std::string>& text_inputs,
                                       const Builder* program) {
  schema.read_with(read);
  std::vector<data::Input> inputs = schema.inputs(labelled);
  if (group) inputs.push_back(data::Schema::group_input(*group));
  if (program != nullptr) inputs = data::fit_to(program->program(), inputs);
  for (const auto& [name, column] : text_inputs) {
    inputs.push_back(
        data::Schema::input(name, {{.name = column, .role = data::ColumnRole::kText}}));
  }
  return dataset_of(std::move(sources), stream, std::move(schema), std::move(inputs), order);
}

std::unique_ptr<Reader> selected_dataset(const data::Sources& sources, const data::Stream* stream,
                                         const data::InputColumns& inputs, const data::Roles& roles,
                                         const data::ReadOptions& read, const data::Order& order,
                                         const Builder* program, bool is_final) {
  data::Selection selection = data::select_columns(
      sources, inputs, program != nullptr ? &program->program() : nullptr, roles, read, is_final);
  auto reader =
      dataset_of(sources, stream, std::move(selection.schema), std::move(selection.inputs), order);
  using Known = std::pair<std::optional<Program>, std::vector<data::Input>>;
  reader->inputs_for = [=, known = std::make_shared<Known>()](const Program& other) {
    if (known->first != other) {
      *known = {other, data::select_columns(sources, inputs, &other, roles, read, false).inputs};
    }
    return known->second;
  };
  return reader;
}

// Of the reader's latest batch, for the inputs that Python has left as they were.
void check_reading(const Reader& reader, const Names& gaps, const Names& inputs,
                   const ProgramView& program) {
  data::check_read_alike(reader.files()->inputs(), reader.inputs_for(*program.program), inputs,
                         gaps);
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

nb::object next_batch(Reader& source) {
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
      .def_rw("quotes", &ReadOptions::quotes)
      .def("check", [](const ReadOptions& options) { data::check(options); });
  nb::class_<Roles>(module, "Roles")
      .def(nb::init())
      .def_rw("label", &Roles::label)
      .def_rw("more_labels", &Roles::more_labels)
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
      .def_rw("scaling", &Roles::scaling)
      .def_rw("scaling_of", &Roles::scaling_of)
      .def_rw("task_of", &Roles::task_of)
      .def_rw("classes_of", &Roles::classes_of)
      .def_rw("weight_of", &Roles::weight_of);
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

void bind_schema(nb::module_& module) {
  using data::Schema;
  nb::class_<Schema>(module, "Schema")
      .def_static("from_json", &Schema::from_json, "text"_a)
      .def("to_json", [](const Schema& self) { return self.to_json(); })
      .def("with_label", &Schema::with_label, "name"_a)
      .def("describe", &Schema::describe)
      .def("read_options", [](const Schema& self) { return self.read; })
      .def("input_names", [](const Schema& self) {
        std::map<std::string, std::string> names;
        for (const auto role : {data::ColumnRole::kList, data::ColumnRole::kLabel}) {
          for (const data::Column& each : self.with_role(role))
            names[each.name] = self.input_name(each);
        }
        return names;
      });
  module.def(
      "grow_schema",
      [](Schema schema, const data::Sources& sources, const data::Roles& roles,
         const data::ReadOptions& read) {
        const data::ReadOptions kept = std::exchange(schema.read, read);
        schema = data::grow_schema(std::move(schema), sources, roles);
        schema.read = kept;
        return schema;
      },
      "schema"_a, "sources"_a, "roles"_a, "read"_a, WithoutGil());
  module.def("infer_schema", &data::infer_schema, "sources"_a, "roles"_a, "read"_a, WithoutGil());
}

void bind_datasets(nb::module_& module) {
  const nb::class_<BatchSource> source(module, "BatchSource", "Where a trainer gets its batches.");
  const nb::class_<ProgramView> view(module, "ProgramView");
  nb::class_<Reader, BatchSource>(module, "Reader")
      .def(
          "start",
          [](Reader& self, int64_t epoch, int rank, int world_size, int64_t first_batch) {
            self.start({epoch, rank, world_size, first_batch});
          },
          "epoch"_a, "rank"_a, "world_size"_a, "first_batch"_a, WithoutGil())
      .def("next", &next_batch, nb::sig("def next(self) -> dict[str, typing.Any] | None"))
      .def("map", &Reader::map, "change"_a, "program"_a)
      .def(
          "identity",
          [](const Reader& self) {
            return self.files() != nullptr ? self.files()->fingerprint() : self.identity();
          },
          WithoutGil())
      .def("stream_name", &Reader::stream_name)
      .def("end_pass", &Reader::end_pass, WithoutGil())
      .def("former_identity", &Reader::former_identity, WithoutGil())
      .def("estimated_rows", &Reader::estimated_rows, WithoutGil())
      .def("skipped",
           [](const Reader& self) { return self.files() != nullptr ? self.files()->skipped() : 0; })
      .def("unknown_columns",
           [](const Reader& self) {
             return self.files() != nullptr ? self.files()->unknown_columns() : Names();
           })
      .def("gaps",
           [](const Reader& self) {
             return self.files() != nullptr ? self.files()->gaps() : Names();
           })
      .def("is_guess", [](const Reader& self) { return static_cast<bool>(self.inputs_for); })
      .def("check_reading", &check_reading, "gaps"_a, "inputs"_a, "program"_a);

  module.def("schema_dataset", &schema_dataset, "sources"_a, "stream"_a.none(), "schema"_a,
             "read"_a, "order"_a, "labelled"_a, "group"_a.none(), "text_inputs"_a,
             "program"_a.none(), WithoutGil());
  module.def("selected_dataset", &selected_dataset, "sources"_a, "stream"_a.none(), "inputs"_a,
             "roles"_a, "read"_a, "order"_a, "program"_a.none(), "is_final"_a, WithoutGil());
  module.def(
      "array_dataset",
      [](const nb::dict& arrays, const data::Order& order, const Builder* program) {
        return reader_of<data::ArrayDataset>(
            program != nullptr ? to_feed(program->program(), arrays) : untyped_feed(arrays), order);
      },
      "arrays"_a, "order"_a, "program"_a.none());
}

}  // namespace

void bind_data(nb::module_& module) {
  bind_options(module);
  bind_schema(module);
  bind_datasets(module);
  module.def("write_click_logs", &data::write_click_logs, "path"_a, "rows"_a, "seed"_a,
             WithoutGil());
}

}  // namespace cleave::python
