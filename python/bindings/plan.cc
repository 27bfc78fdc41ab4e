#include <nanobind/nanobind.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "engine/transpile.h"
#include "framework/base/error.h"
#include "framework/ir/text.h"
#include "python/bindings/convert.h"
#include "transpiler/analysis/analysis.h"
#include "transpiler/inspect/dot.h"
#include "transpiler/inspect/explain.h"
#include "transpiler/inspect/plan_verifier.h"

namespace cleave::python {
namespace {

using nb::literals::operator""_a;
using Dump = std::function<void(const std::string& pass, const std::string& text)>;
using DistinctIds = std::optional<std::variant<int64_t, std::map<std::string, int64_t>>>;

void construct_plan(Plan* self, const Builder& program, int trainers, int pservers,
                    std::string_view mode, std::string_view placement, int64_t min_block_size,
                    std::optional<int64_t> max_lead, const std::optional<Dump>& dump) {
  PassObserver observer;
  if (dump) {
    observer = [&](const std::string& pass, const Program& after) {
      (*dump)(pass, to_text(after));
    };
  }
  const PlanOptions options{trainers,       pservers, parse_mode(mode), parse_placement(placement),
                            min_block_size, max_lead};
  new (self) Plan(transpile(program.program(), options, observer));
}

Workload to_workload(int64_t batch_size, const DistinctIds& distinct_ids) {
  Workload workload{.batch_size = batch_size};
  if (!distinct_ids) return workload;
  if (const auto* for_all = std::get_if<int64_t>(&*distinct_ids)) {
    workload.other_distinct_ids = *for_all;
  } else {
    workload.distinct_ids = std::get<1>(*distinct_ids);
  }
  return workload;
}

std::vector<Program> programs_of(const std::vector<Builder>& builders) {
  std::vector<Program> programs;
  programs.reserve(builders.size());
  for (const Builder& builder : builders) programs.push_back(builder.program());
  return programs;
}

void bind_roles(nb::class_<Plan>& plan) {
  plan.def_prop_ro("trainers", [](const Plan& self) { return self.options().trainers; })
      .def_prop_ro("pservers", [](const Plan& self) { return self.options().pservers; })
      .def_prop_ro("mode", [](const Plan& self) { return to_string(self.options().mode); })
      .def_prop_ro(
          "fingerprint",
          [](const Plan& self) { return self.analysis().plan_attrs.get<std::string>("plan"); },
          "Differs if the program or any option does. Processes compare it on joining.")
      .def(
          "trainer_program",
          [](const Plan& self, int trainer) { return Builder(self.trainer_program(trainer)); },
          "trainer"_a, "That trainer's part of a step, op by op as the source has them.")
      .def(
          "optimized_program",
          [](const Plan& self, int trainer, nb::handle fetch, std::string_view device) {
            if (device != "cpu" && device != "cuda")
              fail("the device must be cpu or cuda, not '{}'", device);
            return Builder(self.optimized_program(trainer, {to_names(fetch), device == "cuda"}));
          },
          "trainer"_a, "fetch"_a = nb::tuple(), "device"_a = "cpu",
          "What that trainer runs, if it is to give the values `fetch`.")
      .def(
          "pserver_program",
          [](const Plan& self, int pserver) { return Builder(self.pserver_program(pserver)); },
          "pserver"_a, "What that pserver holds and runs.")
      .def(
          "trainer_side_table_grad_list",
          [](const Plan& self, nb::handle table, int trainer) {
            return self.trainer_side_table_grad_list(to_name(table), trainer);
          },
          "table"_a, "trainer"_a, "The gradients that the trainer sends, one to each pserver.")
      .def(
          "pserver_side_table_grad_list",
          [](const Plan& self, nb::handle table, int pserver) {
            return self.pserver_side_table_grad_list(to_name(table), pserver);
          },
          "table"_a, "pserver"_a,
          "The gradients that the pserver merges, one from each trainer. Empty in async mode.");
}

void bind_inspection(nb::class_<Plan>& plan) {
  plan.def("__repr__", [](const Plan& self) { return "<Plan: " + title_of(self) + ">"; })
      .def("verify", &Plan::verify, "Makes every role's program, and raises unless they all fit.")
      .def("dot", to_dot, "A Graphviz graph of the programs and the messages between them.")
      .def(
          "explain",
          [](const Plan& self, int64_t batch_size, const DistinctIds& distinct_ids) {
            return explain(self, to_workload(batch_size, distinct_ids));
          },
          "batch_size"_a = Workload().batch_size, "distinct_ids"_a = nb::none(),
          "Placement, memory per pserver and bytes per step. `distinct_ids` is the number in one "
          "trainer's batch, for every table or by name; by default no id repeats.")
      .def(
          "bytes_per_step",
          [](const Plan& self, int64_t batch_size, const DistinctIds& distinct_ids) {
            const Bytes total = estimate_traffic(self, to_workload(batch_size, distinct_ids)).total;
            return std::pair(total.sent, total.received);
          },
          "batch_size"_a = Workload().batch_size, "distinct_ids"_a = nb::none(),
          "What one trainer sends and what it receives: the totals of `explain`.");
}

}  // namespace

// cleave/plan.py documents the constructor.
void bind_plan(nb::module_& module) {
  nb::class_<Plan> plan(module, "Plan");
  plan.def("__init__", construct_plan, "program"_a, "trainers"_a, "pservers"_a, "mode"_a,
           "placement"_a, "min_block_size"_a, "max_lead"_a.none(), "dump"_a.none());
  bind_roles(plan);
  bind_inspection(plan);
  module.def(
      "verify_plan",
      [](const Builder& source, const std::vector<Builder>& trainers,
         const std::vector<Builder>& pservers) {
        verify_plan(source.program(), programs_of(trainers), programs_of(pservers));
      },
      "source"_a, "trainers"_a, "pservers"_a,
      "What `Plan.verify` does, for programs that were edited or read from files.");
}

}  // namespace cleave::python
