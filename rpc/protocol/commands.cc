#include "rpc/protocol/commands.h"

#include <algorithm>

#include "framework/ir/binary.h"
#include "framework/storage/checkpoint_reader.h"
#include "framework/storage/file.h"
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

class Runner {
 public:
  Runner(const Message& request, Shard& shard, std::span<Scope* const> scopes, Ledger& ledger,
         const std::optional<fs::path>& storage, Message& reply)
      : command_(&request.header.request().command()),
        values_(request.values),
        shard_(&shard),
        scopes_(scopes),
        ledger_(&ledger),
        storage_(&storage),
        reply_(reply.header.mutable_reply()),
        answers_(&reply.values) {}

  void run() {
    switch (command_->verb()) {
      case wire::Command::STATE:
        list_positions();
        break;
      case wire::Command::READ:
        values_.empty() ? read_slices() : read_rows();
        break;
      case wire::Command::WRITE:
        values_.size() == 2 ? write_rows() : write_slice();
        break;
      case wire::Command::ROW_COUNT:
        reply_->add_counts(table().table->size());
        break;
      case wire::Command::SAVE:
        reply_->add_texts(write_shard(scopes_, shard_->place(), folder(), save_name()));
        break;
      case wire::Command::COMMIT:
        commit();
        break;
      case wire::Command::DISCARD:
        discard_save(folder(), save_name());
        break;
      case wire::Command::HAS_SAVE:
        adopt_folder();
        break;
      case wire::Command::FIND:
        find();
        break;
      case wire::Command::CHECK:
        check_checkpoint(folder(), parse_binary(bytes(0)), shard_->place(), only());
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
    if (!*storage_) return command_->folder();
    fs::path folder = confine(command_->folder(), **storage_);
    for (const fs::path& link : links_in_checkpoint(folder)) confine(link, **storage_);
    return folder;
  }

  void list_positions() {
    for (const DataPosition& position : ledger_->positions) {
      wire::Position& listed = *reply_->add_positions();
      listed.set_source(position.source);
      listed.set_epoch(position.epoch);
      listed.set_batch(position.batch);
      listed.set_rank(position.rank);
      listed.set_world_size(position.world_size);
    }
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
    for (const auto& [var, value] : writes) shard_->scope().at(var->name) = value;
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
    std::vector<float*> rows(written.size());
    column.table->find_or_create(written, rows);
    for (float* row : rows) {
      std::copy_n(std::exchange(from, from + width), width,
                  row + column.table->offset(column.column));
    }
  }

  void commit() {
    const CheckpointInfo info{.save_name = save_name(),
                              .source = parse_binary(bytes(0)),
                              .step = shard_->step(),
                              .positions = ledger_->positions,
                              .samples = ledger_->samples};
    std::vector<std::string> records;
    for (size_t i = 1; i < values_.size(); ++i) records.emplace_back(bytes(i));
    const fs::path to = folder();
    commit_checkpoint(to, info, records, command_->keep());
    if (std::error_code ignored; !fs::equivalent(to, ledger_->own_folder, ignored)) return;
    ledger_->own_save = info.save_name;
    ledger_->saved_step = info.step;
  }

  void adopt_folder() {
    const fs::path own = folder();
    const bool has_save = has_checkpoint(own);
    // Better to hear of it now than at the first save. A finished job's folder may be read-only.
    if (!has_save) check_can_write(own);
    ledger_->own_save = has_save ? read_checkpoint_info(own).save_name : "";
    ledger_->own_folder = own;
    reply_->add_counts(has_save ? 1 : 0);
  }

  void find() {
    const auto [save, manifest] = find_save(folder());
    answers_->emplace_back(Tensor::of_bytes(save.native()));
    answers_->emplace_back(Tensor::of_bytes(to_binary(read_save_info(save, manifest).source)));
  }

  void load() {
    const fs::path save = folder();
    const CheckpointInfo info = read_checkpoint_info(save);
    try {
      load_shard(scopes_, shard_->place(), save, only());
    } catch (const std::exception& error) {
      throw StateLost(fmt::format("loading stopped half-way: {}", error.what()));
    }
    if (command_->partial()) return;
    ledger_->samples = info.samples;
    ledger_->positions = info.positions;
    ledger_->saved_step = info.save_name == ledger_->own_save ? info.step : -1;
  }

  const wire::Command* command_;
  std::span<const Value> values_;
  Shard* shard_;
  std::span<Scope* const> scopes_;
  Ledger* ledger_;
  const std::optional<fs::path>* storage_;
  wire::Reply* reply_;
  std::vector<Value>* answers_;
};

}  // namespace

void Ledger::record(DataPosition position) {
  const auto is_of_source = [&](const DataPosition& old) { return old.source == position.source; };
  // A trainer that is lost before its first word must still find where it was to start.
  if (std::ranges::none_of(positions, [&](const DataPosition& old) {
        return is_of_source(old) && old.world_size == position.world_size;
      })) {
    std::erase_if(positions, is_of_source);
    for (int rank = 0; rank < position.world_size; ++rank) {
      positions.push_back({position.source, rank, position.world_size, position.epoch, 0});
    }
  }
  std::erase_if(positions, [&](const DataPosition& old) {
    return is_of_source(old) && old.rank == position.rank;
  });
  positions.push_back(std::move(position));
}

void run_command(const Message& request, Shard& shard, std::span<Scope* const> scopes,
                 Ledger& ledger, const std::optional<std::filesystem::path>& storage,
                 Message& reply) {
  Runner(request, shard, scopes, ledger, storage, reply).run();
}

}  // namespace cleave
