#include "rpc/server/block_runner.h"

#include <algorithm>

#include "framework/base/error.h"
#include "framework/ir/roles.h"
#include "framework/ir/structural_ops.h"
#include "framework/tables/table.h"

namespace cleave {
namespace {

void check_named(const Var& var, const Value& value) {
  try {
    check_value(value, var.type);
  } catch (const Error& error) {
    fail("'{}': {}", var.name, error.what());
  }
}

}  // namespace

PserverPlace checked_place(int64_t pserver, int64_t pservers) {
  if (pserver < 0 || pserver >= pservers || pservers > kMaxProcesses) {
    fail("there is no pserver {} of {}", pserver, pservers);
  }
  return {static_cast<int>(pserver), static_cast<int>(pservers)};
}

BlockRunner::BlockRunner(Program program, const OpRegistry& registry)
    : compiled_(std::move(program), registry),
      scope_(compiled_.program()),
      place_(checked_place(compiled_.program().attrs.get<int64_t>("pserver"),
                           compiled_.program().attrs.get<int64_t>("pservers"))),
      counter_(compiled_.program().attrs.get_or<std::string>("counter", kStepVar)) {
  const Program& own = compiled_.program();
  const Service service(own);
  if (own.has_var(counter_) &&
      (own.var(counter_).type != dense({}, DType::kInt64) || !own.var(counter_).persistent())) {
    fail("'{}' must be state of one int64", counter_);
  }
  for (const std::string& phase : service.phases) phases_[phase] = compiled_.block_index(phase);
  for (const auto& [gradient, block] : service.optimize_by_gradient) {
    optimizes_.push_back(optimize_for(gradient, compiled_.block_index(block->name)));
  }
  std::ranges::stable_sort(optimizes_, {}, &Optimize::block);
  for (const auto& [table, block] : service.prefetch_by_table) {
    const Var& ids = own.var(table + "@IDS");
    if (ids.role != Role::kInput) fail("'{}' must be an input", ids.name);
    prefetches_[table] = {compiled_.block_index(block->name), &ids, &own.var(table + "@ROWS")};
  }
  for (const Var& var : own.vars()) {
    if (var.is_table() && var.role == Role::kParameter) tables_.push_back(&var);
    if (var.persistent() && !var.is_table())
      dense_bytes_ += std::ssize(scope_.at(var.name).data.bytes());
  }
}

BlockRunner::Optimize BlockRunner::optimize_for(const std::string& gradient, int block) const {
  const Var& whole = program().var(gradient);
  Names sources{gradient};
  for (const Block& any : program().blocks) {
    const auto merge = std::ranges::find(any.ops, Names{gradient}, &Op::outputs);
    if (merge != any.ops.end()) sources = merge->inputs;
  }
  Optimize optimize{block};
  for (const std::string& name : sources) {
    const Var& part = program().var(name);
    if (part.role != Role::kInput) continue;
    optimize.parts.push_back(program().position_of(name));
    if (part.type == whole.type) optimize.triggers.push_back(optimize.parts.back());
  }
  if (optimize.triggers.empty())
    fail("grad_to_block has '{}', which no trainer can send", gradient);
  return optimize;
}

int64_t BlockRunner::step() const {
  return program().has_var(counter_) ? scope_.at(counter_).data.item<int64_t>() : 0;
}

const BlockRunner::Prefetch& BlockRunner::prefetch_of(const std::string& table) const {
  const auto at = prefetches_.find(table);
  if (at == prefetches_.end()) fail("there is no table '{}'", table);
  return at->second;
}

void BlockRunner::check(const wire::Exchange& exchange, std::span<const Value> values) const {
  if (exchange.phase().empty() != exchange.pushes().empty()) fail("pushes and a phase go together");
  if (!exchange.phase().empty() && !phases_.contains(exchange.phase())) {
    fail("there is no phase '{}'", exchange.phase());
  }
  size_t next = 0;
  const auto check_next = [&](const Var& var) {
    if (next == values.size()) fail("'{}' has no value", var.name);
    check_named(var, values[next++]);
  };
  for (const wire::Push& push : exchange.pushes()) {
    for (const std::string& name : push.names()) {
      const Var& var = program().var(name);
      if (var.role != Role::kInput) fail("'{}' is not an input", name);
      check_next(var);
    }
  }
  for (const std::string& name : exchange.recvs()) {
    if (program().var(name).is_table()) fail("the table '{}' cannot be received whole", name);
  }
  for (const std::string& table : exchange.prefetches()) check_next(*prefetch_of(table).ids);
  if (next != values.size()) fail("there are {} values for {} names", values.size(), next);
}

void BlockRunner::take(const wire::Push& push, std::span<Value>& values) {
  for (const std::string& name : push.names()) {
    scope_.at(taken_.emplace_back(program().position_of(name))) = std::move(values.front());
    values = values.subspan(1);
  }
}

void BlockRunner::run(const std::string& phase) {
  const bool goes_on = compiled_.run(phases_.at(phase), scope_);
  if (phase != kStepPhase) return;
  if (goes_on) {
    const RunOptions options{.updates = guard_.watch()};
    const auto has_arrived = [&](int input) { return scope_.at(input).present(); };
    for (const auto& [block, triggers, parts] : optimizes_) {
      if (std::ranges::none_of(triggers, has_arrived)) continue;
      compiled_.run(block, scope_, options);
      for (const int part : parts) scope_.at(part) = {};
    }
    guard_.check();
  }
  drop_inputs();
}

std::string BlockRunner::try_out(const std::function<void()>& step) {
  std::vector<int> taken = taken_;
  std::string overflow = guard_.try_out(scope_, step);
  taken_ = std::move(taken);
  return overflow;
}

void BlockRunner::drop_inputs() {
  for (const int input : taken_) scope_.at(input) = {};
  taken_.clear();
}

std::vector<Value> BlockRunner::answer(const wire::Exchange& exchange,
                                       std::span<const Value> values) {
  std::vector<Value> answers;
  for (const std::string& name : exchange.recvs()) {
    if (!answers.emplace_back(scope_.at(name)).present()) fail("'{}' has no value", name);
  }
  auto ids = values.last(exchange.prefetches_size()).begin();
  for (const std::string& table : exchange.prefetches()) {
    const Prefetch& prefetch = prefetch_of(table);
    scope_.at(prefetch.ids->name) = *ids++;
    compiled_.run(prefetch.block, scope_, {.training = !exchange.inference()});
    Value& rows = scope_.at(prefetch.rows->name);
    if (prefetch.rows->persistent() || !rows.present()) fail("the block gives no rows");
    answers.push_back(std::exchange(rows, {}));
  }
  return answers;
}

Names BlockRunner::inputs_from(int trainer) const {
  const std::string mark = fmt::format(".trainer_{}.", trainer);
  Names names;
  for (const Var& var : program().vars()) {
    if (var.role == Role::kInput && (var.name + ".").find(mark) != std::string::npos) {
      names.push_back(var.name);
    }
  }
  return names;
}

int64_t BlockRunner::table_bytes() const {
  int64_t bytes = 0;
  for (const Var* table : tables_) bytes += scope_.at(table->name).table->bytes();
  return bytes;
}

std::vector<TableFigures> BlockRunner::table_figures() const {
  std::vector<TableFigures> figures;
  for (const Var* var : tables_) {
    const Table& table = *scope_.at(var->name).table;
    figures.push_back({var->name, table.rows_in_memory(), table.bytes()});
  }
  return figures;
}

Names BlockRunner::describe_tables() const {
  const auto rows_of = [&](const Var* table) { return scope_.at(table->name).table; };
  std::vector<const Var*> tables = tables_;
  std::ranges::stable_sort(tables, std::greater(),
                           [&](auto* var) { return rows_of(var)->bytes(); });
  Names phrases;
  for (const Var* table : tables) {
    phrases.push_back(fmt::format("table '{}' has {} rows in {:.1f} MiB", table->name,
                                  rows_of(table)->size(),
                                  static_cast<double>(rows_of(table)->bytes()) / (1U << 20U)));
  }
  return phrases;
}

}  // namespace cleave
