#include "rpc/protocol/commands.h"

#include <algorithm>

#include "framework/ir/binary.h"
#include "framework/storage/checkpoint_reader.h"
#include "framework/storage/initializer.h"
#include "framework/storage/padding.h"
#include "framework/storage/sharding.h"
#include "framework/storage/table.h"

namespace cleave {
namespace {

namespace fs = std::filesystem;

// Resolves links. It drops each ".." first, since one after a missing folder would hide a link.
fs::path confine(const fs::path& path, const fs::path& storage) {
  const fs::path root = fs::weakly_canonical(fs::absolute(storage) / ".") / "";
  fs::path resolved = fs::weakly_canonical((root / path).lexically_normal());
  if (!(resolved / "").native().starts_with(root.native())) {
    fail("{} is outside the pserver's storage, {}", resolved.native(), root.native());
  }
  return resolved;
}

// The program's rate counts if it differs from the one that the saved job started with.
void apply_edited_rates(Scope& scope, const Program& saved) {
  for (const Var& var : scope.program().vars()) {
    if (!var.attrs.flag("rate") || !saved.has_var(var.whole_name())) continue;
    const Tensor own = initial_value(var, scope.program().seed());
    const Tensor earlier = initial_value(saved.var(var.whole_name()), saved.seed());
    if (!std::ranges::equal(own.bytes(), earlier.bytes())) scope.at(var.name) = own;
  }
}

class Runner {
 public:
  Runner(const Message& request, const CommandTarget& target, Message& reply)
      : command_(&request.header.request().command()),
        values_(request.values),
        target_(&target),
        shard_(target.shard),
        ledger_(target.ledger),
        reply_(reply.header.mutable_reply()),
        answers_(&reply.values) {}

  void run() {
    switch (command_->verb()) {
      case wire::Command::STATE:
        tell_pass();
        break;
      case wire::Command::DEAL:
        *reply_->mutable_pass() =
            ledger_->passes.deal(command_->name(), command_->deal(), command_->restart(),
                                 target_->trainers, target_->living);
        break;
      case wire::Command::NOTE_CALL:
        ledger_->note_call(command_->name());
        break;
      case wire::Command::RECALL:
        reply_->add_counts(ledger_->recall(command_->name()) ? 1 : 0);
        break;
      case wire::Command::PASSES:
        for (const int64_t hash : ids(0)) reply_->add_counts(ledger_->passes.passes_of(hash));
        break;
      case wire::Command::ROOM:
        check_room(table().table->bytes_for(table().table->count_missing(ids(0))));
        break;
      case wire::Command::READ:
        values_.empty() ? read_slices() : read_rows();
        break;
      case wire::Command::WRITE:
        values_.size() == 2 ? write_rows() : write_slice();
        [[fallthrough]];
      case wire::Command::WRITTEN:
        ledger_->unsaved = true;
        break;
      case wire::Command::ROW_COUNT:
        reply_->add_counts(table().table->size());
        break;
      case wire::Command::SAVE:
        reply_->add_texts(write_shard(scopes(), shard_->place(), folder(), save_name()));
        break;
      case wire::Command::COMMIT:
        commit();
        break;
      case wire::Command::DISCARD:
        discard_save(folder(), save_name());
        break;
      case wire::Command::CLAIM:
        reply_->add_counts(ledger_->claim(folder()) ? 1 : 0);
        break;
      case wire::Command::FIND:
        find();
        break;
      case wire::Command::CHECK:
        check_checkpoint(folder(), parse_binary(bytes(0)), shard_->place(), only());
        check_room(bytes_to_load());
        break;
      case wire::Command::LOAD:
        load();
        break;
      default:
        fail("there is no such command");
    }
  }

 private:
  [[nodiscard]] const Tensor& tensor(size_t number, const Type& type) const {
    if (number >= values_.size()) fail("the command lacks a value");
    check_value(values_[number], type);
    return values_[number].data;
  }
  [[nodiscard]] std::string_view bytes(size_t number) const {
    return tensor(number, dense({kDynamic}, DType::kByte)).as_bytes_view();
  }
  [[nodiscard]] std::span<const int64_t> ids(size_t number) const {
    return tensor(number, dense({kDynamic}, DType::kInt64)).read<int64_t>();
  }
  [[nodiscard]] Value& table() const {
    if (!shard_->program().var(command_->name()).is_table()) {
      fail("'{}' is not a table", command_->name());
    }
    return shard_->scope().at(command_->name());
  }
  [[nodiscard]] std::optional<Names> only() const {
    if (!command_->partial()) return std::nullopt;
    return Names(command_->only().begin(), command_->only().end());
  }
  [[nodiscard]] const std::string& save_name() const {
    const std::string& name = command_->name();
    if (name.empty() || name[0] == '.' || name.find('/') != std::string::npos) {
      fail("'{}' cannot be the name of a save", name);
    }
    return name;
  }

  [[nodiscard]] fs::path folder() const {
    if (command_->folder().find('\0') != std::string::npos) fail("a path cannot hold a zero byte");
    const std::optional<fs::path>& storage = target_->storage;
    if (!storage) return command_->folder();
    fs::path folder = confine(command_->folder(), *storage);
    for (const fs::path& link : links_in_checkpoint(folder)) confine(link, *storage);
    return folder;
  }

  [[nodiscard]] std::vector<Scope*> scopes() const {
    std::vector<Scope*> scopes;
    scopes.reserve(target_->covered.size());
    for (Shard* shard : target_->covered) scopes.push_back(&shard->scope());
    return scopes;
  }

  void tell_pass() {
    PassLedger& passes = ledger_->passes;
    if (command_->partial()) {
      reply_->mutable_pass()->set_epoch(passes.latest_epoch());
      return;
    }
    reply_->add_counts(passes.is_interrupted() ? 1 : 0);
    *reply_->mutable_pass() =
        passes.open(command_->name(), command_->former_name(), command_->deal());
  }

  void check_room(int64_t more) const {
    if (more <= 0) return;
    if (const std::string shortage = target_->shortage(more); !shortage.empty()) {
      fail("with {:.1f} MiB of new rows, it {}. Nothing was changed",
           static_cast<double>(more) / (1U << 20U), shortage);
    }
  }

  // Beyond what the tables that are replaced take now.
  [[nodiscard]] int64_t bytes_to_load() const {
    const CheckpointReader reader(folder());
    int64_t more = 0;
    for (const Scope* scope : scopes()) {
      for (const Var& var : scope->program().vars()) {
        if (!var.is_table() || var.role != Role::kParameter || !reader.holds(var.name)) continue;
        if (command_->partial() && std::ranges::count(command_->only(), var.name) == 0) continue;
        const Table& table = *scope->at(var.name).table;
        more +=
            table.bytes_for(reader.row_count(var.name, shard_->place()) - table.rows_in_memory());
      }
    }
    return more;
  }

  [[nodiscard]] bool is_named_slice(const Var& var) const {
    return var.persistent() && !var.is_table() && var.whole_name() == command_->name();
  }

  void read_slices() {
    for (const Var& var : shard_->program().vars()) {
      if (!is_named_slice(var)) continue;
      reply_->add_counts(var.first_row());
      answers_->push_back(shard_->scope().at(var.name));
    }
  }

  // State that has no layout is offered to every pserver, so it is no error to hold none of it.
  void write_slice() {
    bool holds_some = false;
    std::vector<std::pair<const Var*, Tensor>> writes;
    for (const Var& var : shard_->program().vars()) {
      if (!is_named_slice(var)) continue;
      holds_some = true;
      if (var.first_row() == command_->first_row()) writes.emplace_back(&var, tensor(0, var.type));
    }
    if (holds_some && writes.empty()) {
      fail("no slice of '{}' starts at row {} here", command_->name(), command_->first_row());
    }
    for (const auto& [var, value] : writes) {
      shard_->scope().at(var->name) = value;
      shard_->guard().note(value);
    }
  }

  void check_own_row(int64_t id, int64_t bound) const {
    if (bound >= 0 && (id < 0 || id >= bound)) {
      fail("'{}' has {} rows, so it has no id {}", command_->name(), bound, id);
    }
    const int owner = owner_of(id, shard_->place().pservers);
    if (owner != shard_->place().pserver) fail("id {} belongs to pserver {}", id, owner);
  }

  void read_rows() {
    const Value& column = table();
    const auto wanted = ids(0);
    const Var& var = shard_->program().var(command_->name());
    const auto padding = variables::with_padding(shard_->program(), var).padding_id();
    for (const int64_t id : wanted) {
      if (id != padding) check_own_row(id, var.type.shape[0]);
    }
    Tensor rows;
    column.table->read(wanted, column.column, Table::Missing::kInitialValue,
                       rows.reset<float>({std::ssize(wanted), column.table->width(column.column)}));
    variables::zero_padding(var, wanted, rows);
    answers_->emplace_back(std::move(rows));
  }

  void write_rows() {
    const Value& column = table();
    const auto written = ids(1);
    const int64_t bound = shard_->program().var(command_->name()).type.shape[0];
    for (const int64_t id : written) check_own_row(id, bound);
    const int64_t width = column.table->width(column.column);
    const float* from = tensor(0, dense({std::ssize(written), width})).read<float>().data();
    shard_->guard().note(values_[0].data);
    std::vector<float*> rows(written.size());
    column.table->find_or_create(written, rows);
    for (float* row : rows) {
      std::copy_n(std::exchange(from, from + width), width,
                  row + column.table->offset(column.column));
    }
  }

  void commit() {
    std::vector<std::string> records;
    for (size_t i = 1; i < values_.size(); ++i) records.emplace_back(bytes(i));
    ledger_->commit(folder(), {save_name(), parse_binary(bytes(0)), shard_->step()}, records,
                    command_->keep());
  }

  void find() {
    const auto [save, manifest] = find_save(folder());
    answers_->emplace_back(Tensor::of_bytes(save.native()));
    answers_->emplace_back(Tensor::of_bytes(to_binary(read_save_info(save, manifest).source)));
    if (const std::string& name = command_->name(); !name.empty()) {
      const CheckpointReader reader(save);
      const Var& var = reader.variable(name);
      if (var.is_table()) fail("'{}' is a table, and cannot be sent whole", name);
      reader.check_part(name, Part::kValues);
      Tensor value(var.type.dtype, var.type.shape);
      reader.read_dense(name, 0, value);
      answers_->emplace_back(std::move(value));
    }
  }

  void load() {
    const fs::path save = folder();
    const CheckpointInfo info = read_checkpoint_info(save);
    try {
      load_shard(scopes(), shard_->place(), save, only());
      for (Shard* shard : target_->covered) {
        if (!command_->partial()) apply_edited_rates(shard->scope(), info.source);
        shard->guard().survey(shard->scope());
      }
      if (!command_->partial()) ledger_->note_load(save, info);
    } catch (const std::exception& error) {
      throw StateLost(fmt::format("loading stopped half-way: {}", error.what()));
    }
  }

  const wire::Command* command_;
  std::span<const Value> values_;
  const CommandTarget* target_;
  Shard* shard_;
  Ledger* ledger_;
  wire::Reply* reply_;
  std::vector<Value>* answers_;
};

}  // namespace

void run_command(const Message& request, const CommandTarget& target, Message& reply) {
  Runner(request, target, reply).run();
}

}  // namespace cleave
