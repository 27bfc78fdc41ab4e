#include "transpiler/inspect/explain.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "transpiler/analysis/analysis.h"

namespace cleave {
namespace {

using Rows = std::vector<Names>;

std::string counted(int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string size_text(double bytes) {
  static constexpr std::array kUnits{"B", "KiB", "MiB", "GiB", "TiB", "PiB"};
  size_t unit = 0;
  for (; bytes >= 1024 && unit + 1 < kUnits.size(); ++unit) bytes /= 1024;
  return fmt::format("{:.{}f} {}", bytes, unit == 0 ? 0 : 1, kUnits.at(unit));
}

std::string size_text(int64_t bytes) { return size_text(static_cast<double>(bytes)); }

// The first row is the heading. Nothing at all, if there is no other.
std::string section(const std::string& title, const Rows& rows) {
  if (rows.size() == 1) return "";
  std::vector<size_t> widths(rows[0].size());
  for (const Names& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text = "\n" + title + "\n";
  for (const Names& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) text += fmt::format("  {:{}}", row[i], widths[i]);
    text.erase(text.find_last_not_of(' ') + 1);
    text += '\n';
  }
  return text;
}

std::string_view merging_text(const Analysis& plan) {
  if (plan.updates.trained.empty()) return "Nothing is trained.";
  if (plan.options.mode == Mode::kAsync) return "Each push is applied on arrival.";
  if (!plan.options.merges()) return "One trainer's gradients need no merging.";
  if (plan.merging.rule == MergeRule::kSum) return "The trainers' gradients are added.";
  return plan.reduces() ? "The trainers add up their batch sums first, and then their gradients."
                        : "Each trainer's gradient is weighed by its part of the normaliser.";
}

std::string training_text(const Analysis& plan, const std::string& name) {
  if (!plan.source.var(name).trainable()) return "frozen";
  const auto ops = plan.updates.of_parameter.find(name);
  if (ops == plan.updates.of_parameter.end()) return "not trained";
  Names types;
  for (const Op& op : ops->second) types.push_back(op.type);
  return fmt::format("{}", fmt::join(types, ", "));
}

// The bytes of a row of each table: its id, its values and its slots.
std::vector<std::pair<const Var*, int64_t>> row_bytes_of_tables(const Program& source) {
  auto slots = slots_by_parameter(source);
  std::vector<std::pair<const Var*, int64_t>> tables;
  for (const Var& var : source.vars()) {
    if (!var.is_table() || var.role != Role::kParameter) continue;
    int64_t floats = var.type.shape[1];
    for (const Var* slot : slots[var.name]) floats += slot->is_table() ? slot->type.shape[1] : 0;
    tables.emplace_back(&var, sizeof(int64_t) + (floats * sizeof(float)));
  }
  return tables;
}

std::string placement(const Analysis& plan) {
  Rows rows{{"variable", "shape", "pserver", "with slots", "update"}};
  for (const Var& var : plan.source.vars()) {
    if (!plan.layout.contains(var.name)) continue;
    for (const Slice& slice : plan.slices(var.name)) {
      const Shape& shape = var.type.shape;
      rows.push_back(
          {slice.name(), to_string(slice.suffix.empty() ? shape : shape.with_rows(slice.rows)),
           std::to_string(slice.pserver), size_text(slice.bytes), training_text(plan, var.name)});
    }
  }
  for (const auto& [table, bytes] : row_bytes_of_tables(plan.source)) {
    rows.push_back({table->name, to_string(table->type.shape), "all, by id",
                    size_text(bytes) + " a row", training_text(plan, table->name)});
  }
  return section(fmt::format("Placement ({})", to_string(plan.options.placement)), rows);
}

std::string memory(const Analysis& plan) {
  const int pservers = plan.options.pservers;
  std::vector<int64_t> dense_bytes(pservers);
  for (const auto& [parameter, slices] : plan.layout) {
    for (const Slice& slice : slices) dense_bytes[slice.pserver] += slice.bytes;
  }
  Names tables;
  for (const auto& [table, bytes] : row_bytes_of_tables(plan.source)) {
    const int64_t bound = table->type.shape[0];
    const std::string size = size_text(static_cast<double>(bound < 0 ? 1'000'000 : bound) *
                                       static_cast<double>(bytes) / pservers);
    tables.push_back(fmt::format("{}: {} {}", table->name, size,
                                 bound < 0 ? "for each million rows in the job" : "when full"));
  }
  Rows rows{{"pserver", "holds"}};
  for (int pserver = 0; pserver < pservers; ++pserver) {
    rows.push_back({std::to_string(pserver), "dense: " + size_text(dense_bytes[pserver])});
  }
  for (const std::string& table : tables) rows.push_back({"each", table});
  return section("Memory per pserver (ids, values and slots)", rows);
}

std::string bytes_per_step(const Plan& plan, const Workload& workload) {
  const TrafficEstimate traffic = estimate_traffic(plan, workload);
  Rows rows{{"variable", "sent", "received", "distinct ids"}};
  Bytes rest = traffic.total;
  for (const auto& [name, bytes] : traffic.by_parameter) {
    const auto ids = traffic.distinct_ids.find(name);
    rows.push_back({name, size_text(bytes.sent), size_text(bytes.received),
                    ids == traffic.distinct_ids.end() ? "" : std::to_string(ids->second)});
    rest = {rest.sent - bytes.sent, rest.received - bytes.received};
  }
  if (traffic.distinct_ids.empty()) {
    for (Names& row : rows) row.pop_back();
  }
  rows.push_back({"(headers, scalars)", size_text(rest.sent), size_text(rest.received)});
  rows.push_back({"(total)", size_text(traffic.total.sent), size_text(traffic.total.received)});
  std::string text =
      section(fmt::format("Bytes per step of one trainer (batch size {}, {})", workload.batch_size,
                          counted(traffic.round_trips, "round trip")),
              rows);
  if (!workload.other_distinct_ids && traffic.distinct_ids.size() > workload.distinct_ids.size()) {
    text += "  Where distinct_ids is not given, no id repeats and each list has one id.\n";
  }

  Rows pservers{{"pserver", "received", "sent"}};
  const double trainers = plan.options().trainers;
  for (const auto& [sent, received] : traffic.by_pserver) {
    pservers.push_back({std::to_string(pservers.size() - 1),
                        size_text(static_cast<double>(sent) * trainers),
                        size_text(static_cast<double>(received) * trainers)});
  }
  return text + section("Bytes per pserver, for a step of every trainer", pservers);
}

}  // namespace

std::string title_of(const Plan& plan) {
  const PlanOptions& options = plan.options();
  return fmt::format("{}, {}, {}{}", counted(options.trainers, "trainer"),
                     counted(options.pservers, "pserver"), to_string(options.mode),
                     options.max_lead ? fmt::format(", max_lead {}", *options.max_lead) : "");
}

std::string explain(const Plan& plan, const Workload& workload) {
  const Analysis& analysis = plan.analysis();
  return fmt::format("{}. {}\n{}{}{}", title_of(plan), merging_text(analysis), placement(analysis),
                     memory(analysis), bytes_per_step(plan, workload));
}

}  // namespace cleave
