#include "rpc/protocol/shard.h"

#include <algorithm>
#include <charconv>

#include "framework/base/error.h"
#include "framework/ir/roles.h"
#include "framework/ir/structural_ops.h"
#include "framework/storage/table.h"

namespace cleave {
namespace {

// "emb@GRAD:3"
std::pair<std::string, int> parse_entry(const Program& program, const std::string& entry) {
  const size_t colon = entry.rfind(':');
  int block = 0;
  if (colon != std::string::npos) std::from_chars(&entry[colon + 1], &entry[entry.size()], block);
  if (block < 1 || block >= std::ssize(program.blocks)) fail("'{}' names no block", entry);
  return {entry.substr(0, colon), block};
}

ShardPlace place_of(const Program& program) {
  const int64_t pserver = program.attrs.get<int64_t>("pserver");
  const int64_t pservers = program.attrs.get<int64_t>("pservers");
  if (pserver < 0 || pserver >= pservers || pservers > kMaxProcesses) {
    fail("there is no pserver {} of {}", pserver, pservers);
  }
  return {static_cast<int>(pserver), static_cast<int>(pservers)};
}

void check_named(const Var& var, const Value& value) {
  try {
    check_value(value, var.type);
  } catch (const Error& error) {
    fail("'{}': {}", var.name, error.what());
  }
}

}  // namespace

Shard::Shard(Program program, const OpRegistry& registry)
    : compiled_(std::move(program), registry),
      scope_(compiled_.program()),
      place_(place_of(compiled_.program())),
      counter_(compiled_.program().attrs.get_or<std::string>("counter", kStepVar)) {
  const Program& own = compiled_.program();
  const std::vector<Op>& serve = own.ops(kServeBlock);
  if (serve.size() != 1 || serve[0].type != ops::kListenAndServe) {
    fail("a pserver program starts with a block '{}' of one listen_and_serve", kServeBlock);
  }
  if (own.has_var(counter_) &&
      (own.var(counter_).type != dense({}, DType::kInt64) || !own.var(counter_).persistent())) {
    fail("'{}' must be state of one int64", counter_);
  }
  const Attrs& attrs = serve[0].attrs;
  for (const std::string& phase : attrs.get<Names>("phases")) {
    phases_[phase] = compiled_.block_index(phase);
  }
  for (const std::string& entry : attrs.get<Names>("grad_to_block")) {
    optimize_blocks_.push_back(parse_entry(own, entry).second);
  }
  for (const std::string& entry : attrs.get<Names>("prefetch")) {
    const auto [table, block] = parse_entry(own, entry);
    const Var& ids = own.var(table + "@IDS");
    if (ids.role != Role::kInput) fail("'{}' must be an input", ids.name);
    prefetches_[table] = {block, &ids, &own.var(table + "@ROWS")};
  }
  for (const Var& var : own.vars()) {
    if (var.is_table() && var.role == Role::kParameter) tables_.push_back(&var);
    if (var.persistent() && !var.is_table())
      dense_bytes_ += std::ssize(scope_.at(var.name).data.bytes());
  }
}

int64_t Shard::step() const {
  return program().has_var(counter_) ? scope_.at(counter_).data.item<int64_t>() : 0;
}

const Shard::Prefetch& Shard::prefetch_of(const std::string& table) const {
  const auto at = prefetches_.find(table);
  if (at == prefetches_.end()) fail("there is no table '{}'", table);
  return at->second;
}

void Shard::check(const wire::Exchange& exchange, std::span<const Value> values) const {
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

void Shard::take(const wire::Push& push, std::span<Value>& values) {
  for (const std::string& name : push.names()) {
    scope_.at(taken_.emplace_back(program().position_of(name))) = std::move(values.front());
    values = values.subspan(1);
  }
}

void Shard::run(const std::string& phase) {
  const bool goes_on = compiled_.run(phases_.at(phase), scope_);
  if (phase != kStepPhase) return;
  if (goes_on) {
    const RunOptions options{.updates = guard_.watch()};
    for (const int block : optimize_blocks_) compiled_.run(block, scope_, options);
    guard_.check();
  }
  drop_inputs();
}

std::string Shard::try_out(const std::function<void()>& step) {
  std::vector<int> taken = taken_;
  std::string overflow = guard_.try_out(scope_, step);
  taken_ = std::move(taken);
  return overflow;
}

void Shard::drop_inputs() {
  for (const int input : taken_) scope_.at(input) = {};
  taken_.clear();
}

std::vector<Value> Shard::answer(const wire::Exchange& exchange, std::span<const Value> values) {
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

Names Shard::inputs_from(int trainer) const {
  const std::string mark = fmt::format(".trainer_{}.", trainer);
  Names names;
  for (const Var& var : program().vars()) {
    if (var.role == Role::kInput && (var.name + ".").find(mark) != std::string::npos) {
      names.push_back(var.name);
    }
  }
  return names;
}

int64_t Shard::table_bytes() const {
  int64_t bytes = 0;
  for (const Var* table : tables_) bytes += scope_.at(table->name).table->bytes();
  return bytes;
}

std::vector<TableFigures> Shard::table_figures() const {
  std::vector<TableFigures> figures;
  for (const Var* var : tables_) {
    const Table& table = *scope_.at(var->name).table;
    figures.push_back({var->name, table.rows_in_memory(), table.bytes()});
  }
  return figures;
}

Names Shard::describe_tables() const {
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
