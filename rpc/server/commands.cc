#include "rpc/server/commands.h"

#include <algorithm>

#include "framework/checkpoints/checkpoint_reader.h"
#include "framework/ir/binary.h"
#include "framework/runtime/variables.h"
#include "framework/tables/sharding.h"
#include "framework/tables/table.h"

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

class CommandRunner {
 public:
  CommandRunner(const Message& request, const CommandTarget& target, Message& reply)
      : values_(request.values),
        target_(&target),
        blocks_(&target.plan->blocks()),
        ledger_(&target.plan->ledger()),
        reply_(&reply.as_reply()),
        answers_(&reply.values) {}

  void run(const wire::Command& command) {
    switch (command.verb_case()) {
      case wire::Command::kReadSlices:
        return read_slices(command.read_slices());
      case wire::Command::kReadRows:
        return read_rows(command.read_rows());
      case wire::Command::kCountRows:
        return reply_->set_count(column(command.count_rows()).table->size());
      case wire::Command::kWriteSlice:
        return write_slice(command.write_slice());
      case wire::Command::kCheckRoom: {
        const Table& table = *column(command.check_room()).table;
        return check_room(table.bytes_for(table.count_missing(own_ids())));
      }
      case wire::Command::kWriteRows:
        return write_rows(command.write_rows());
      case wire::Command::kSave:
        return save(command.save());
      case wire::Command::kDiscard:
        return discard_save(folder(command.discard().folder()), name_of(command.discard()));
      case wire::Command::kCheckLoad:
        return check_load(command.check_load());
      case wire::Command::kLoad:
        return load(command.load());
      case wire::Command::VERB_NOT_SET:
        fail("there is no such command");
    }
  }

  void run(const wire::Query& query) {
    if (!target_->plan->is_coordinator()) fail("only the coordinator answers queries");
    PassLedger& passes = ledger_->passes;
    switch (query.verb_case()) {
      case wire::Query::kClaim:
        return reply_->set_yes(ledger_->claim(folder(query.claim())));
      case wire::Query::kCommit:
        return commit(query.commit());
      case wire::Query::kFindSave:
        return find(query.find_save());
      case wire::Query::kReadSaved:
        return read_saved(query.read_saved());
      case wire::Query::kNoteWrite:
        ledger_->unsaved = true;
        return;
      case wire::Query::kNoteCall:
        return ledger_->note_call(query.note_call());
      case wire::Query::kRecall:
        return reply_->set_yes(ledger_->recall(query.recall()));
      case wire::Query::kOpenPass:
        *reply_->mutable_pass() = passes.open(query.open_pass());
        return;
      case wire::Query::kDealPass:
        *reply_->mutable_pass() =
            passes.deal(query.deal_pass(), target_->plan->trainers(), target_->plan->living());
        return;
      case wire::Query::kLatestEpoch:
        return reply_->set_count(passes.latest_epoch());
      case wire::Query::kPassesOf:
        return reply_->set_count(passes.passes_of(query.passes_of()));
      case wire::Query::VERB_NOT_SET:
        fail("there is no such query");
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
  // The first value. Throws if one of them is another pserver's.
  [[nodiscard]] std::span<const int64_t> own_ids() const {
    const auto ids = tensor(0, dense({kDynamic}, DType::kInt64)).read<int64_t>();
    for (const int64_t id : ids) {
      const int owner = owner_of(id, blocks_->place().pservers);
      if (owner != blocks_->place().pserver) fail("id {} belongs to pserver {}", id, owner);
    }
    return ids;
  }
  Value& column(const std::string& table) const {
    if (!blocks_->program().var(table).is_table()) fail("'{}' is not a table", table);
    return blocks_->scope().at(table);
  }
  static std::optional<Names> only(const wire::Load& load) {
    if (!load.has_only()) return std::nullopt;
    return Names(load.only().variables().begin(), load.only().variables().end());
  }
  static const std::string& name_of(const wire::SaveName& save) {
    const std::string& name = save.name();
    if (name.empty() || name[0] == '.' || name.find('/') != std::string::npos) {
      fail("'{}' cannot be the name of a save", name);
    }
    return name;
  }

  [[nodiscard]] fs::path folder(const std::string& given) const {
    if (given.find('\0') != std::string::npos) fail("a path cannot hold a zero byte");
    const std::optional<fs::path>& storage = target_->storage;
    if (!storage) return given;
    fs::path folder = confine(given, *storage);
    for (const fs::path& link : links_in_checkpoint(folder)) confine(link, *storage);
    return folder;
  }

  // Of a save or a load.
  [[nodiscard]] std::vector<Scope*> scopes(const auto& command) const {
    std::vector<Scope*> scopes{&blocks_->scope()};
    for (const uint64_t plan : command.with_plans()) {
      scopes.push_back(&target_->other_plan(plan).blocks().scope());
    }
    return scopes;
  }

  void check_room(int64_t more) const {
    if (more <= 0) return;
    if (const std::string shortage = target_->shortage(more); !shortage.empty()) {
      fail("with {:.1f} MiB of new rows, it {}. Nothing was changed",
           static_cast<double>(more) / (1U << 20U), shortage);
    }
  }

  [[nodiscard]] std::vector<const Var*> slices_of(const std::string& name) const {
    std::vector<const Var*> slices;
    for (const Var& var : blocks_->program().vars()) {
      if (var.persistent() && !var.is_table() && var.whole_name() == name) slices.push_back(&var);
    }
    return slices;
  }

  void read_slices(const std::string& name) {
    for (const Var* slice : slices_of(name)) {
      reply_->mutable_slices()->add_first_rows(slice->first_row());
      answers_->push_back(blocks_->scope().at(slice->name));
    }
  }

  // State that has no layout is offered to every pserver, so it is no error to hold none of it.
  void write_slice(const wire::WriteSlice& write) {
    std::vector<const Var*> slices = slices_of(write.variable());
    const auto is_elsewhere = [&](const Var* var) { return var->first_row() != write.first_row(); };
    if (std::erase_if(slices, is_elsewhere) > 0 && slices.empty()) {
      fail("no slice of '{}' starts at row {} here", write.variable(), write.first_row());
    }
    // There are several only of a counter, and so they have one type.
    for (const Var* slice : slices) {
      const Tensor& value = tensor(0, slice->type);
      blocks_->scope().at(slice->name) = value;
      blocks_->guard().note(value);
    }
  }

  void read_rows(const std::string& table) {
    column(table);
    answers_->emplace_back(variables::read_rows(blocks_->scope(), table, own_ids()));
  }

  void write_rows(const std::string& name) {
    const auto [table, number] = std::pair(column(name).table, column(name).column);
    const auto ids = own_ids();
    check_ids(ids, name, blocks_->program().var(name).type.shape[0], std::nullopt);
    const int64_t width = table->width(number);
    const Tensor& given = tensor(1, dense({std::ssize(ids), width}));
    blocks_->guard().note(given);
    std::vector<float*> rows(ids.size());
    table->find_or_create(ids, rows);
    for (const float* from = given.read<float>().data(); float* row : rows) {
      std::copy_n(std::exchange(from, from + width), width, row + table->offset(number));
    }
  }

  void save(const wire::Save& save) {
    answers_->emplace_back(Tensor::of_bytes(save_pserver(
        scopes(save), blocks_->place(), folder(save.save().folder()), name_of(save.save()))));
    for (const uint32_t rank : save.idle()) {
      reply_->mutable_saved()->add_pushes(target_->plan->steps_of(rank));
    }
  }

  void commit(const wire::Commit& commit) {
    target_->plan->check_stayed_idle(commit);
    std::vector<std::string> records;
    for (size_t i = 1; i < values_.size(); ++i) records.emplace_back(bytes(i));
    ledger_->commit(folder(commit.save().folder()),
                    {name_of(commit.save()), parse_binary(bytes(0)), blocks_->step()}, records,
                    commit.keep());
  }

  void find(const std::string& given) {
    const auto [save, manifest] = find_save(folder(given));
    answers_->emplace_back(Tensor::of_bytes(save.native()));
    answers_->emplace_back(Tensor::of_bytes(to_binary(read_save_info(save, manifest).source)));
  }

  void read_saved(const wire::ReadSaved& read) {
    const CheckpointReader reader(folder(read.folder()));
    const Var& var = reader.variable(read.variable());
    if (var.is_table()) fail("'{}' is a table, and cannot be sent whole", var.name);
    answers_->emplace_back(reader.read_dense(var.name));
  }

  void check_load(const wire::Load& load) {
    const fs::path save = folder(load.folder());
    const std::optional<Names> names = only(load);
    check_checkpoint(save, parse_binary(bytes(0)), blocks_->place(), names);
    const CheckpointReader reader(save);
    int64_t more = 0;  // than the tables that are replaced take now
    for (const Scope* scope : scopes(load)) {
      for (const Var& var : scope->program().vars()) {
        if (!var.is_table() || var.role != Role::kParameter || !reader.holds(var.name)) continue;
        if (names && std::ranges::count(*names, var.name) == 0) continue;
        const Table& table = *scope->at(var.name).table;
        more +=
            table.bytes_for(reader.row_count(var.name, blocks_->place()) - table.rows_in_memory());
      }
    }
    check_room(more);
  }

  void load(const wire::Load& load) {
    const fs::path save = folder(load.folder());
    const CheckpointInfo info = read_checkpoint_info(save);
    const std::vector<Scope*> loaded = scopes(load);
    try {
      load_pserver(loaded, blocks_->place(), save, only(load));
      if (!load.has_only()) {
        for (Scope* scope : loaded) apply_edited_rates(*scope, info.source);
        ledger_->note_load(save, info);
      }
      blocks_->survey();
      for (const uint64_t plan : load.with_plans()) target_->other_plan(plan).blocks().survey();
    } catch (const std::exception& error) {
      throw StateLost(fmt::format("loading stopped half-way: {}", error.what()));
    }
  }

  std::span<const Value> values_;
  const CommandTarget* target_;
  BlockRunner* blocks_;
  Ledger* ledger_;
  wire::Reply* reply_;
  std::vector<Value>* answers_;
};

}  // namespace

void run_command(const Message& request, const CommandTarget& target, Message& reply) {
  const wire::Request& header = request.header.request();
  CommandRunner runner(request, target, reply);
  header.has_query() ? runner.run(header.query()) : runner.run(header.command());
}

}  // namespace cleave
