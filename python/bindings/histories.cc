#include "engine/data/histories.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "engine/cluster.h"
#include "engine/data/windows.h"
#include "framework/base/thread_pool.h"
#include "operators/math/top_k.h"
#include "python/bindings/convert.h"

namespace cleave::python {
namespace {

using nb::literals::operator""_a;
using Integers = HostArray<int64_t, 1>;
using ColumnNames = std::tuple<std::string, std::string, std::string>;

std::span<const int64_t> span_of(const Integers& array) { return {array.data(), array.size()}; }

nb::dict read_histories(const data::Sources& sources, data::Schema schema,
                        const ColumnNames& columns, const data::ReadOptions& read,
                        bool keeps_missing) {
  schema.read_with(read);
  const data::Log log{std::move(schema), std::make_from_tuple<data::LogColumns>(columns)};
  const data::Histories histories =
      without_gil([&] { return data::read_histories(sources, log, keeps_missing); });
  const auto array_of = [](const std::vector<int64_t>& all) {
    return Tensor::of<int64_t>({std::ssize(all)}, all);
  };
  nb::dict parts = to_python(Feed{{"user_ids", array_of(histories.users.ids)},
                                  {"users", histories.users.names},
                                  {"item_ids", array_of(histories.items.ids)},
                                  {"items", histories.items.names},
                                  {"events", array_of(histories.events)},
                                  {"offsets", array_of(histories.offsets)}});
  parts["skipped"] = histories.skipped;
  return parts;
}

template <Feed (*kPack)(const data::Runs&, int64_t)>
nb::dict windows(const Integers& ids, const Integers& starts, const Integers& ends, int64_t width) {
  return to_python(
      without_gil([&] { return kPack({span_of(ids), span_of(starts), span_of(ends)}, width); }));
}

nb::dict top_k(const HostArray<float, 2>& queries, const HostArray<float, 2>& items, int64_t k,
               const Integers& had, const Integers& starts, const Integers& ends,
               std::optional<int> threads) {
  const auto matrix_of = [](const HostArray<float, 2>& array) {
    return math::Matrix{array.data(), static_cast<int64_t>(array.shape(0)),
                        static_cast<int64_t>(array.shape(1))};
  };
  const data::Runs runs{span_of(had), span_of(starts), span_of(ends)};
  runs.check();
  if (starts.size() != queries.shape(0))
    fail("each query needs a run of the items that it has had");
  const math::TopK top = without_gil([&] {
    ThreadPool pool(threads ? *threads : Cluster().default_threads());
    const ThreadPool::Use use(&pool);
    return math::top_k(matrix_of(queries), matrix_of(items), k, [&](int64_t query) {
      return runs.ids.subspan(runs.starts[query], runs.ends[query] - runs.starts[query]);
    });
  });
  return to_python(Feed{{"places", top.places}, {"scores", top.scores}});
}

}  // namespace

void bind_histories(nb::module_& module) {
  module.def(
      "infer_log",
      [](const data::Sources& sources, const ColumnNames& named, const data::ReadOptions& read,
         bool is_lenient, std::optional<bool> has_lists) {
        const auto [schema, found] = data::infer_log(
            sources, {get<0>(named), get<1>(named), get<2>(named), has_lists}, read, is_lenient);
        return std::tuple(schema, ColumnNames(found.user, found.item, found.time));
      },
      "sources"_a, "named"_a, "read"_a, "is_lenient"_a, "has_lists"_a.none(), WithoutGil());
  module.def("usual_names", [] { return std::tuple(data::kUserNames, data::kItemNames); });
  module.def("read_histories", &read_histories, "sources"_a, "schema"_a, "columns"_a, "read"_a,
             "keeps_missing"_a);
  module.def("windows_to_learn", &windows<data::windows_to_learn>, "ids"_a, "starts"_a, "ends"_a,
             "width"_a);
  module.def("latest_windows", &windows<data::latest_windows>, "ids"_a, "starts"_a, "ends"_a,
             "width"_a);
  module.def("top_k", &top_k, "queries"_a, "items"_a, "k"_a, "had"_a, "starts"_a, "ends"_a,
             "threads"_a.none());
}

}  // namespace cleave::python
