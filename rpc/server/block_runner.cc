#include "rpc/server/block_runner.h"

#include <algorithm>
#include <array>
#include <set>

#include "framework/base/error.h"
#include "framework/base/thread_pool.h"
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

// A row at a random place costs as much as this many numbers.
constexpr int64_t kPerRow = 32;

int64_t size_of_work(const Value& gradient) {
  return gradient.data.size() + (kPerRow * gradient.index.size());
}

}  // namespace

PserverPlace checked_place(int64_t pserver, int64_t pservers) {
  if (pserver < 0 || pserver >= pservers || pservers > kMaxProcesses) {
    fail("there is no pserver {} of {}", pserver, pservers);
  }
  return {static_cast<int>(pserver), static_cast<int>(pservers)};
}

BlockRunner::BlockRunner(Program program, const OpRegistry& registry, const TableStorage& storage)
    : compiled_(std::move(program), registry),
      scope_(compiled_.program(), storage),
      place_(checked_place(compiled_.program().attrs.get<int64_t>("pserver"),
                           compiled_.program().attrs.get<int64_t>("pservers"))),
      counter_(compiled_.program().attrs.get_or<std::string>("counter", kStepVar)),
      spills_(storage.spill != nullptr) {
  const Program& own = compiled_.program();
  const Service service(own);
  if (own.has_var(counter_) &&
      (own.var(counter_).type != dense({}, DType::kInt64) || !own.var(counter_).persistent())) {
    fail("'{}' must be state of one int64", counter_);
  }
  for (const std::string& phase : service.phases) phases_[phase] = compiled_.block_index(phase);
  for (const auto& [gradient, block] : service.optimize_by_gradient) {
    optimizes_.push_back(optimize_for(gradient, compiled_.block_index(block->name)));
    const std::string whole = gradient.substr(0, gradient.rfind(grad_name("")));
    if (!own.has_var(whole) || !own.var(whole).is_table()) continue;
    for (const int part : optimizes_.back().parts) {
      tables_by_input_[own.vars()[part].name] = scope_.at(whole).table;
    }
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
  runs_side_by_side_ = !spills_ && has_independent_blocks();
}

// Whether no optimize or prefetch block writes what another of its kind uses.
bool BlockRunner::has_independent_blocks() const {
  const auto are_independent = [&](const std::vector<int>& blocks) {
    std::map<std::string, int> writers;
    for (const int block : blocks) {
      for (const Op& op : program().blocks[block].ops) {
        for (const std::string& name : op.outputs) writers.emplace(name, block);
      }
    }
    for (const int block : blocks) {
      for (const Op& op : program().blocks[block].ops) {
        for (const Names* names : {&op.inputs, &op.outputs}) {
          for (const std::string& name : *names) {
            // Even to look rows up leaves a note in their table.
            if (program().var(name).is_table()) writers.emplace(name, block);
            if (writers.contains(name) && writers[name] != block) return false;
          }
        }
      }
    }
    return std::set(blocks.begin(), blocks.end()).size() == blocks.size();
  };
  std::vector<int> optimizes(optimizes_.size());
  std::vector<int> prefetches(prefetches_.size());
  std::ranges::transform(optimizes_, optimizes.begin(), &Optimize::block);
  std::ranges::transform(prefetches_, prefetches.begin(),
                         [](const auto& one) { return one.second.block; });
  return are_independent(optimizes) && are_independent(prefetches);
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
  const uint64_t key = random_key(program().seed(), step(), 0);
  const bool goes_on = compiled_.run(phases_.at(phase), scope_);
  if (phase != kStepPhase) return;
  if (goes_on) run_optimize_blocks(key);
  drop_inputs();
}

void BlockRunner::run_optimize_blocks(uint64_t random_key) {
  const RunOptions options{.random_key = random_key, .updates = guard_.watch()};
  std::vector<Due> due;
  for (const auto& [block, triggers, parts] : optimizes_) {
    if (std::ranges::none_of(triggers, [&](int input) { return scope_.at(input).present(); }))
      continue;
    if (runs_side_by_side_) {
      Due& one = due.emplace_back(Due{block, 0});
      for (const int part : parts) one.size += size_of_work(scope_.at(part));
      continue;
    }
    compiled_.run(block, scope_, options);
    for (const int part : parts) scope_.at(part) = {};
  }
  run_all(due, options);
  guard_.check();
}

void BlockRunner::run_all(std::span<const Due> blocks, const RunOptions& options) {
  const int64_t threads = runs_side_by_side_ ? parallel_threads() : 1;
  int64_t total = 0;
  for (const Due& due : blocks) total += due.size;
  std::vector<Due> small;
  std::vector<Due> large;
  for (const Due& due : blocks)
    (threads > 1 && 2 * threads * due.size < total ? small : large).push_back(due);
  std::ranges::stable_sort(small, std::greater(), &Due::size);
  // In the blocks' own order, so that the same overflow is the first on any number of threads.
  std::map<int, UpdateWatch> watches;
  for (const Due& due : options.updates == nullptr ? blocks.first(0) : blocks) {
    watches[due.block] = {.trial = options.updates->trial};
  }
  const auto run_one = [&](const Due& due) {
    RunOptions own = options;
    own.training = due.training;
    if (own.updates != nullptr) own.updates = &watches.at(due.block);
    compiled_.run(due.block, scope_, own);
  };
  std::ranges::for_each(large, run_one);
  constexpr int64_t kWorthWaking = 16384;
  parallel_ranges(std::ssize(small), total < kWorthWaking ? std::ssize(small) : 1,
                  [&](int64_t first, int64_t end) {
                    std::ranges::for_each(std::span(small).subspan(first, end - first), run_one);
                  });
  for (auto& [block, watch] : watches) {
    options.updates->huge |= watch.huge;
    if (options.updates->overflow.empty()) options.updates->overflow = std::move(watch.overflow);
  }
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

std::vector<std::vector<Value>> BlockRunner::answer(std::span<const Message* const> requests) {
  struct Lookup {
    std::vector<Tensor> ids;
    std::vector<Value*> answers;
  };
  // For training, and for inference.
  std::array<std::map<int, std::pair<const Prefetch*, Lookup>>, 2> lookups;
  std::vector<std::vector<Value>> answers(requests.size());
  for (size_t i = 0; i < requests.size(); ++i) {
    const wire::Exchange& exchange = requests[i]->header.request().exchange();
    answers[i].reserve(exchange.recvs_size() + exchange.prefetches_size());
    for (const std::string& name : exchange.recvs()) {
      if (!answers[i].emplace_back(scope_.at(name)).present()) fail("'{}' has no value", name);
    }
    auto ids = std::span(requests[i]->values).last(exchange.prefetches_size()).begin();
    for (const std::string& table : exchange.prefetches()) {
      const Prefetch& prefetch = prefetch_of(table);
      auto& [of, lookup] =
          lookups[exchange.inference() ? 1 : 0][program().position_of(prefetch.ids->name)];
      of = &prefetch;
      lookup.ids.push_back((ids++)->data);
      lookup.answers.push_back(&answers[i].emplace_back());
    }
  }
  for (const auto& by_table : lookups) {
    std::vector<Due> due;
    for (const auto& [input, entry] : by_table) {
      const auto& [prefetch, lookup] = entry;
      scope_.at(input) = lookup.ids.size() == 1 ? lookup.ids[0] : concat_rows(lookup.ids);
      const int64_t per_id = kPerRow + prefetch->rows->type.shape.row_size();
      due.push_back(
          {prefetch->block, scope_.at(input).data.size() * per_id, &by_table == lookups.data()});
    }
    if (!due.empty()) run_all(due, {});
    for (const auto& [input, entry] : by_table) {
      const auto& [prefetch, lookup] = entry;
      Value& found = scope_.at(prefetch->rows->name);
      if (prefetch->rows->persistent() || !found.present() ||
          found.data.rows() != scope_.at(input).data.size()) {
        fail("the block gives no rows");
      }
      const Tensor rows = std::exchange(found, {}).data;
      for (int64_t i = 0, first = 0; i < std::ssize(lookup.ids); first += lookup.ids[i++].size()) {
        *lookup.answers[i] = rows.slice_rows(first, lookup.ids[i].size());
      }
    }
  }
  return answers;
}

void BlockRunner::want_rows(const std::string& table, const Value& ids, Wanted& wanted) {
  check_named(*prefetch_of(table).ids, ids);
  if (Table* rows = scope_.at(table).table) wanted.emplace_back(rows, ids.data);
}

BlockRunner::Wanted BlockRunner::wanted_by(const wire::Exchange& exchange,
                                           std::span<const Value> values) {
  check(exchange, values);
  Wanted wanted;
  auto value = values.begin();
  for (const wire::Push& push : exchange.pushes()) {
    for (const std::string& name : push.names()) {
      const Value& gradient = *value++;
      const auto table = tables_by_input_.find(name);
      if (table != tables_by_input_.end() && gradient.kind == VarKind::kSparseRows) {
        wanted.emplace_back(table->second, gradient.index);
      }
    }
  }
  for (const std::string& table : exchange.prefetches()) want_rows(table, *value++, wanted);
  return wanted;
}

BlockRunner::Wanted BlockRunner::wanted_by(const wire::Expect& expect,
                                           std::span<const Value> values) {
  if (expect.tables_size() != std::ssize(values)) fail("each table needs a list of ids");
  Wanted wanted;
  for (size_t i = 0; const std::string& table : expect.tables())
    want_rows(table, values[i++], wanted);
  return wanted;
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
    figures.push_back({var->name, table.rows_held(), table.bytes()});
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
                                  spills_ ? rows_of(table)->rows_held() : rows_of(table)->size(),
                                  static_cast<double>(rows_of(table)->bytes()) / (1U << 20U)));
    if (spills_) phrases.back() += fmt::format(", with {} on disk", rows_of(table)->rows_on_disk());
  }
  return phrases;
}

}  // namespace cleave
