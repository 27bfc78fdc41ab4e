#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "engine/cluster.h"
#include "engine/model_server.h"
#include "engine/predictor.h"
#include "python/bindings/convert.h"
#include "python/bindings/rows.h"

namespace cleave::python {
namespace {

using nb::literals::operator""_a;

void bind_predictor(nb::module_& module) {
  nb::class_<PredictorMemory>(module, "PredictorMemory")
      .def(nb::init<std::optional<int64_t>, std::optional<std::filesystem::path>, bool,
                    std::optional<Cluster>>(),
           "memory_limit"_a.none(), "spill"_a.none(), "int8"_a, "cluster"_a.none());
  nb::class_<Predictor>(module, "Predictor")
      .def(
          "__init__",
          [](Predictor* self, const std::filesystem::path& checkpoint, nb::handle fetch,
             std::optional<int> given, const PredictorMemory& memory,
             const std::optional<data::Schema>& schema) {
            const int threads = given ? *given : Cluster().default_threads();
            const Names names = to_names(fetch);
            new (self) Predictor(
                without_gil([&] { return Predictor(checkpoint, names, threads, memory, schema); }));
          },
          "checkpoint"_a, "fetch"_a, "threads"_a.none(), "memory"_a, "schema"_a.none())
      .def_prop_ro("step", &Predictor::step)
      .def_prop_ro("checkpoint", &Predictor::checkpoint)
      .def("schema", [](const Predictor& self) { return self.row_format().schema(); })
      .def("refresh", &Predictor::refresh, WithoutGil())
      .def(
          "predict",
          [](const Predictor& self, nb::handle mapping) {
            const Feed feed = to_feed(self.program(), mapping);
            return to_python(without_gil([&] { return self.predict(feed); }));
          },
          "feed"_a)
      .def(
          "predict_rows",
          [](const Predictor& self, const nb::list& rows, nb::handle shared) {
            data::RawRows raw(self.row_format());
            gather_rows(rows, shared, raw);
            return to_python(without_gil([&] { return self.predict(raw.batch()); }));
          },
          "rows"_a, "shared"_a.none())
      .def(
          "predict_table",
          [](const Predictor& self, const data::Source& table) {
            return to_python(
                without_gil([&] { return self.predict(self.row_format().batch_of(table)); }));
          },
          "table"_a);
}

void bind_model_server(nb::module_& module) {
  using Options = ModelServerOptions;
  nb::class_<Options>(module, "ModelServerOptions")
      .def(nb::init())
      .def_rw("listen", &Options::listen)
      .def_rw("name", &Options::name)
      .def_rw("threads", &Options::threads)
      .def_rw("memory", &Options::memory)
      .def_rw("refresh_seconds", &Options::refresh_seconds)
      .def_rw("max_bytes", &Options::max_bytes)
      .def_rw("max_rows", &Options::max_rows)
      .def_rw("max_requests", &Options::max_requests)
      .def_rw("max_connections", &Options::max_connections)
      .def_rw("timeout_seconds", &Options::timeout_seconds);
  nb::class_<ModelServer>(module, "ModelServer")
      .def(nb::init<const std::filesystem::path&, const Options&>(), "run"_a, "options"_a,
           WithoutGil())
      .def_prop_ro("address", &ModelServer::address)
      .def("stop", &ModelServer::stop, WithoutGil());
}

}  // namespace

void bind_serving(nb::module_& module) {
  bind_predictor(module);
  bind_model_server(module);
}

}  // namespace cleave::python
