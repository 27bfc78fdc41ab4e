#include "rpc/server/commands.h"

#include <algorithm>

#include "framework/checkpoints/checkpoint_reader.h"
#include "framework/ir/binary.h"
#include "framework/runtime/variables.h"
#include "framework/tables/memory_watch.h"
#include "framework/tables/row_layout.h"
#include "framework/tables/sharding.h"
#include "framework/tables/table.h"

namespace cleave {
namespace {

namespace fs = std::filesystem;

// Resolves links. It drops each ".." first, since one after a missing folder would hide a link.
fs::path confine(const fs::path& path, const fs::path& storage) {
  const fs::path root = resolved_path(storage / ".") / "";
  fs::path resolved = resolved_path((is_remote(path) ? path : root / path).lexically_normal());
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

}  // namespace

fs::path allowed_folder(const std::string& given, const std::optional<fs::path>& storage) {
  if (given.find('\0') != std::string::npos) fail("a path cannot hold a zero byte");
  if (!storage) return given;
  fs::path folder = confine(given, *storage);
  for (const fs::path& way : ways_out_of_checkpoint(folder)) confine(way, *storage);
  return folder;
}

class CommandRunner::Work {
 public:
  Work(Message given, CommandTarget target)
      : request(std::move(given)), target_(std::move(target)), plans_{target_.plan} {
    reply_->set_id(header().id());
    if (header().has_query() && !target_.plan->is_coordinator())
      fail("only the coordinator answers queries");
    const wire::Command& command = header().command();
    const wire::Query& query = header().query();
    if (query.has_commit()) save_ = target_.plan->save_under_way(query.commit().name());
    for (const auto* others : {&command.freeze().with_plans(), &command.check_load().with_plans(),
                               &command.load().with_plans()}) {
      for (const uint64_t plan : *others) plans_.push_back(&target_.other_plan(plan));
    }
    for (const uint32_t rank :
         (query.has_begin_save() ? query.begin_save() : command.freeze()).idle())
      reply_->mutable_saving()->add_pushes(target_.plan->steps_of(rank));
  }

  [[nodiscard]] const wire::Request& header() const { return request.header.request(); }

  [[nodiscard]] bool changes_values() const {
    return header().command().has_load() || header().command().has_write_rows();
  }

  Message finish(std::future<void>& outcome) {
    // Even if the folder is refused.
    if (header().command().has_discard()) end_discarded_save(header().command().discard());
    try {
      share(outcome);
      note_outcome();
      check_room();
      target_.plan->fill(*reply_->mutable_progress());
    } catch (const StateLost&) {
      throw;
    } catch (const std::exception& error) {
      answers_->clear();
      refuse(*reply_, error.what());
    }
    return std::move(answer_);
  }

  void run(const wire::Command& command) {
    switch (command.verb_case()) {
      case wire::Command::kReadSlices:
        return read_slices(command.read_slices());
      case wire::Command::kReadRows:
        return read_rows(command.read_rows());
      case wire::Command::kCountRows:
        return reply_->set_count(column(command.count_rows()).table->size());
      case wire::Command::kCountShards:
        return reply_->set_count(column(command.count_shards()).table->layout().shards);
      case wire::Command::kWriteSlice:
        return write_slice(command.write_slice());
      case wire::Command::kCheckRoom: {
        const Table& table = *column(command.check_room()).table;
        more_bytes_ = table.bytes_for(table.count_missing(own_ids(table)));
        return;
      }
      case wire::Command::kWriteRows:
        return write_rows(command.write_rows());
      case wire::Command::kFreeze:
        return freeze(command.freeze());
      case wire::Command::kWrite:
        answers_->emplace_back(Tensor::of_bytes(target_.plan->saver().write(command.write())));
        return;
      case wire::Command::kDiscard: {
        const wire::SaveName& save = command.discard().save();
        target_.plan->saver().drop(save.name());
        return discard_save(folder(save.folder()), name_of(save));
      }
      case wire::Command::kCheckLoad:
        return check_load(command.check_load());
      case wire::Command::kLoad:
        return load(command.load());
      case wire::Command::VERB_NOT_SET:
        fail("there is no such command");
    }
  }

  void run(const wire::Query& query) {
    PassLedger& passes = ledger_->passes;
    switch (query.verb_case()) {
      case wire::Query::kClaim:
        return reply_->set_yes(ledger_->claim(folder(query.claim())));
      case wire::Query::kBeginSave:
        return begin_save(query.begin_save().save());
      case wire::Query::kCommit:
        return commit(query.commit());
      case wire::Query::kFindSave:
        return find(query.find_save());
      case wire::Query::kLetGo:
        return ledger_->found_save.reset();
      case wire::Query::kReadSaved:
        return read_saved(query.read_saved());
      case wire::Query::kReadAttachment:
        answers_->emplace_back(Tensor::of_bytes(read_attachment(folder(query.read_attachment()))));
        return;
      case wire::Query::kNoteWrite:
        return ledger_->note_write();
      case wire::Query::kNoteCall:
        return ledger_->note_call(query.note_call());
      case wire::Query::kRecall:
        return reply_->set_yes(ledger_->recall(query.recall()));
      case wire::Query::kOpenPass:
        *reply_->mutable_pass() = passes.open(query.open_pass());
        return;
      case wire::Query::kDealPass:
        *reply_->mutable_pass() =
            passes.deal(query.deal_pass(), target_.plan->trainers(), target_.plan->living());
        return;
      case wire::Query::kReadMarks: {
        const wire::Position position = passes.marks_of(query.read_marks());
        answers_->emplace_back(Tensor::of_bytes(position.SerializeAsString()));
        return reply_->set_yes(position.marks().empty() && passes.has_streams());
      }
      case wire::Query::kBeginTrain:
        return target_.plan->calls().begin(query.begin_train(), target_.plan->describe_now());
      case wire::Query::kNoteLastEpoch:
        return target_.plan->calls().note_last_epoch(query.note_last_epoch());
      case wire::Query::kLatestEpoch:
        return reply_->set_count(passes.latest_epoch());
      case wire::Query::kPassesOf:
        return reply_->set_count(passes.passes_of(query.passes_of()));
      case wire::Query::VERB_NOT_SET:
        fail("there is no such query");
    }
  }

  Message request;

 private:
  // Throws what `run` threw on the primary.
  void share(std::future<void>& outcome) {
    if (target_.tape == nullptr) return outcome.get();
    std::optional<std::string> error;
    try {
      outcome.get();
    } catch (const StateLost&) {
      throw;
    } catch (const std::exception& thrown) {
      error = thrown.what();
    }
    const std::optional<std::string> own = error;
    target_.tape->note(error, *reply_, *answers_, more_bytes_);
    if (changes_values() && own.has_value() != error.has_value())
      throw StateLost(own.value_or("only the primary failed to change its values"));
    const wire::Query& query = header().query();
    if (query.has_claim() || query.has_begin_save() || header().command().has_load())
      target_.tape->note(*ledger_, save_);
    if (error) throw Error(*error);
  }

  [[nodiscard]] const Tensor& tensor(size_t number, const Type& type) const {
    if (number >= values_.size()) fail("the command lacks a value");
    check_value(values_[number], type);
    return values_[number].data;
  }
  [[nodiscard]] std::string_view bytes(size_t number) const {
    return tensor(number, dense({kDynamic}, DType::kByte)).as_bytes_view();
  }
  // The first value. Throws if one of them is another pserver's.
  [[nodiscard]] std::span<const int64_t> own_ids(const Table& table) const {
    const auto ids = tensor(0, dense({kDynamic}, DType::kInt64)).read<int64_t>();
    for (const int64_t id : ids) {
      const int owner = owner_of(id, blocks_->place().pservers, table.layout().shards);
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
    return allowed_folder(given, target_.storage);
  }

  [[nodiscard]] std::vector<Scope*> scopes() const {
    std::vector<Scope*> scopes;
    scopes.reserve(plans_.size());
    for (ServedPlan* plan : plans_) scopes.push_back(&plan->blocks().scope());
    return scopes;
  }

  void check_room() const {
    if (more_bytes_ <= 0) return;
    if (const std::string shortage = target_.shortage(more_bytes_); !shortage.empty()) {
      fail("with {:.1f} MiB of new rows, it {}. Nothing was changed. {}",
           static_cast<double>(more_bytes_) / (1U << 20U), shortage, kSpillAdvice);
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
      blocks_->guard().note(*slice, value);
    }
  }

  void read_rows(const std::string& table) {
    answers_->emplace_back(
        variables::read_rows(blocks_->scope(), table, own_ids(*column(table).table)));
  }

  void write_rows(const std::string& name) {
    const auto [table, number] = std::pair(column(name).table, column(name).column);
    const auto ids = own_ids(*table);
    check_ids(ids, name, blocks_->program().var(name).type.shape[0], std::nullopt);
    const int64_t width = table->width(number);
    const Tensor& given = tensor(1, dense({std::ssize(ids), width}));
    blocks_->guard().note(blocks_->program().var(name), given);
    table->write(ids, number, given.read<float>());
  }

  void begin_save(const wire::SaveName& name) {
    save_ = ledger_->begin_save(folder(name.folder()), name_of(name), blocks_->step());
    if (save_->parent) reply_->mutable_saving()->set_parent(*save_->parent);
  }

  void freeze(const wire::Save& save) {
    const auto parent = save.has_parent() ? std::optional(save.parent()) : std::nullopt;
    reply_->mutable_saving()->set_is_large(target_.plan->saver().freeze(
        scopes(), blocks_->place(), folder(save.save().folder()), name_of(save.save()), parent));
  }

  void commit(const wire::Commit& commit) {
    if (!save_) return;
    std::vector<std::string> records;
    for (size_t i = 2; i < values_.size(); ++i) records.emplace_back(bytes(i));
    save_->info.source = parse_binary(bytes(0));
    save_->options.keep = commit.keep();
    save_->options.attachment = bytes(1);
    commit_checkpoint(folder(save_->folder), save_->info, records, save_->options);
    reply_->set_yes(true);
  }

  // These two are for the pserver's own thread, which may lose a trainer at any time.
  void note_outcome() {
    ServedPlan& plan = *target_.plan;
    if (header().command().has_load()) plan.end_save();
    if (!save_) return;
    if (header().query().has_begin_save()) return plan.begin_save(target_.rank, std::move(*save_));
    ledger_->note_commit(*save_);
    plan.end_save();
  }

  void end_discarded_save(const wire::Discard& discard) {
    if (!target_.plan->save_under_way(discard.save().name())) return;
    target_.plan->end_save();
    if (discard.try_again()) target_.plan->try_to_save_again();
    reply_->set_yes(true);
  }

  void find(const std::string& given) {
    auto [save, manifest, lock] = hold_save(folder(given));
    ledger_->found_save.emplace(std::move(lock));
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
    for (const Scope* scope : scopes()) {
      for (const Var& var : scope->program().vars()) {
        if (!var.is_table() || var.role != Role::kParameter || !reader.holds(var.name)) continue;
        if (names && std::ranges::count(*names, var.name) == 0) continue;
        if (var.is_float16()) reader.check_fits_float16(var.name, blocks_->place());
        const Table& table = *scope->at(var.name).table;
        more_bytes_ +=
            table.bytes_for(reader.row_count(var.name, blocks_->place()) - table.rows_held());
      }
    }
  }

  void load(const wire::Load& load) {
    const fs::path save = folder(load.folder());
    const CheckpointInfo info = read_checkpoint_info(save);
    const std::vector<Scope*> loaded = scopes();
    target_.plan->saver().drop();
    try {
      load_pserver(loaded, blocks_->place(), save, only(load));
      if (!load.has_only()) {
        for (Scope* scope : loaded) apply_edited_rates(*scope, info.source);
        ledger_->note_load(save, info);
      }
      for (ServedPlan* plan : plans_) plan->blocks().survey();
    } catch (const std::exception& error) {
      throw StateLost(fmt::format("loading stopped half-way: {}", error.what()));
    }
  }

  std::span<const Value> values_ = request.values;
  CommandTarget target_;
  std::vector<ServedPlan*> plans_;  // its own, and the others of a save or a load
  BlockRunner* blocks_ = &target_.plan->blocks();
  Ledger* ledger_ = &target_.plan->ledger();
  Message answer_;
  wire::Reply* reply_ = &answer_.as_reply();
  std::vector<Value>* answers_ = &answer_.values;
  std::optional<Ledger::Save> save_;  // that it begins or commits
  int64_t more_bytes_ = 0;  // that the tables would take after the write or load that is checked
};

CommandRunner::CommandRunner(Message request, CommandTarget target)
    : work_(std::make_unique<Work>(std::move(request), std::move(target))) {}

CommandRunner::~CommandRunner() = default;

bool CommandRunner::uses_files(const wire::Request& request, bool tables_spill) {
  const wire::Command& command = request.command();
  const wire::Query& query = request.query();
  if (request.has_serving()) return !request.serving().has_read();
  if (command.has_read_rows() || command.has_write_rows() || command.has_count_rows())
    return tables_spill;
  return command.has_freeze() || command.has_write() || command.has_discard() ||
         command.has_check_load() || command.has_load() || query.has_claim() ||
         query.has_begin_save() || query.has_commit() || query.has_find_save() ||
         query.has_let_go() || query.has_read_saved() || query.has_read_attachment();
}

bool CommandRunner::goes_behind_steps() const {
  return work_->header().command().has_write() || work_->header().query().has_commit();
}

bool CommandRunner::is_save() const {
  return work_->header().command().has_freeze() || work_->header().command().has_write();
}

bool CommandRunner::changes_values() const { return work_->changes_values(); }

const char* CommandRunner::name() const {
  const wire::Command& command = work_->header().command();
  if (is_save() || work_->header().query().has_commit()) return "writing a checkpoint";
  return command.has_load() || command.has_check_load() ? "loading a checkpoint"
                                                        : "working with files";
}

void CommandRunner::run() {
  const wire::Request& header = work_->header();
  header.has_query() ? work_->run(header.query()) : work_->run(header.command());
}

Message CommandRunner::finish(std::future<void>& outcome) { return work_->finish(outcome); }

}  // namespace cleave
