#include "framework/checkpoints/shard_saver.h"

#include <algorithm>
#include <chrono>
#include <list>
#include <set>

#include "framework/base/error.h"
#include "framework/checkpoints/fold.h"
#include "framework/tables/row_layout.h"

namespace cleave {
namespace {

namespace fs = std::filesystem;

using Clock = std::chrono::steady_clock;
using Files = std::vector<SavedFile>;  // of a chain, the newest first

// A predictor that is this many saves behind reads no more than their files.
constexpr size_t kNeverFolded = 2;
// A fold compares checksums, and so finds a file that has decayed while the rows are still here.
constexpr std::chrono::hours kLongestUnchecked{1};

struct Fold {
  void run() {
    try {
      std::vector<OpenFile> open;
      open.reserve(files.size());
      for (const SavedFile& saved : files)
        open.emplace_back(File::open(folder / saved.path), saved);
      write_pserver_file({.tables = fold_tables(open, tables, cancelled)}, folder, result);
    } catch (const std::exception&) {
      failed = true;
    }
    done = true;
    if (cancelled) remove_result();
  }

  void cancel() {
    cancelled = true;
    if (done) remove_result();
  }

  void remove_result() const { remove_if_possible(folder / result.path); }

  fs::path folder;
  TableColumns tables;
  Files files;
  SavedFile result;
  bool failed = false;
  std::atomic<bool> cancelled = false;
  std::atomic<bool> done = false;
};

// The newest of these files that are worth folding: those back to the oldest that the newer ones
// outweigh. So a row is written again only a few times, and the disk holds it about twice at most.
size_t count_to_fold(std::span<const SavedFile> files) {
  constexpr size_t kFewest = 4;
  size_t count = 0;
  int64_t newer = 0;
  for (size_t i = 0; i < files.size(); newer += files[i++].bytes) {
    if (newer >= files[i].bytes) count = i + 1;
  }
  if (count >= kFewest || (count > 0 && count == files.size())) return count;
  return files.size() > kMostEarlierFiles / 2 ? files.size() / 2 : 0;
}

// Leaves only the tables that the file before them in the list builds on.
void prune(Files& files, const TableColumns& tables) {
  for (size_t i = 1; i < files.size(); ++i) {
    const auto& wanted = files[i - 1].deltas;
    if (wanted.empty()) return files.resize(i);
    std::set<std::string> names;
    for (const auto& [table, delta] : wanted)
      names.insert(tables.at(table).begin(), tables.at(table).end());
    std::erase_if(files[i].deltas, [&](const auto& at) { return !wanted.contains(at.first); });
    std::erase_if(files[i].tensors,
                  [&](const SavedTensor& tensor) { return !names.contains(tensor.variable); });
  }
}

bool are_as_written(const Files& files, const fs::path& folder) {
  // The steps wait for this, and a store is slow to ask. The commit opens every file in any case.
  if (is_remote(folder)) return true;
  try {
    return std::ranges::all_of(files, [&](const SavedFile& saved) {
      return File::open(folder / saved.path).version() == saved.version;
    });
  } catch (const Error&) {
    return false;
  }
}

struct Snapshot {
  void add(Table& table, const Names& columns, TableSnapshot::Kind kind) {
    TableSnapshot& snapshot = tables.emplace_back(table, kind);
    FileContents::Rows rows{.count = snapshot.rows(),
                            .has_ages = table.layout().can_drop(),
                            .has_uses = table.layout().max_rows.has_value(),
                            .delta = snapshot.delta(),
                            .read = [&snapshot](auto visit) { snapshot.read(visit); }};
    for (int column = 0; const std::string& name : columns)
      rows.columns.emplace_back(name, table.width(column++));
    rows.waiting = std::move(snapshot.waiting());
    contents.tables.push_back(std::move(rows));
  }

  fs::path folder;
  std::string save_name;
  SavedFile saved;
  bool is_in_chain = false;
  Files earlier;
  TableColumns columns;
  std::list<TableSnapshot> tables;
  FileContents contents;
  bool is_written = false;

  void write() {
    if (std::exchange(is_written, true)) return;
    make_save_folder(folder, save_name);
    write_pserver_file(contents, folder, saved);
    contents = {};
    tables.clear();
  }
};

}  // namespace

struct ShardSaver::State {
  void cancel_fold() {
    if (const std::shared_ptr<Fold> old = std::exchange(fold, nullptr)) old->cancel();
  }

  // If the fold has failed, the chain may be damaged, and so it ends.
  void collect_fold() {
    if (!fold || !fold->done) return;
    const std::shared_ptr<Fold> ended = std::exchange(fold, nullptr);
    if (ended->failed) return chain.clear();
    const auto first = std::ranges::find(chain, ended->result.number, &SavedFile::number);
    if (first == chain.end()) return;
    *first = ended->result;
    chain.erase(first + 1, std::find_if(first + 1, chain.end(), [&](const SavedFile& saved) {
                  return saved.number < ended->files.back().number;
                }));
    prune(chain, columns);
  }

  void start_fold(const fs::path& folder) {
    if (fold || chain.size() <= kNeverFolded) return;
    const auto older = std::span(chain).subspan(kNeverFolded);
    const bool is_overdue = Clock::now() > checked_at + kLongestUnchecked;
    const auto files = older.first(is_overdue ? older.size() : count_to_fold(older));
    if (files.size() == older.size()) checked_at = Clock::now();
    if (files.empty()) return;
    fold = std::make_shared<Fold>();
    fold->folder = folder;
    fold->tables = columns;
    fold->files.assign(files.begin(), files.end());
    // Beside a file that is in use, where clearing up spares it.
    fs::path path = fs::path(files[0].path).replace_filename(files[0].file_name());
    path.replace_extension(fmt::format("fold-{}.safetensors", chain[0].number));
    fold->result = {.place = files[0].place, .path = path, .number = files[0].number};
    options.in_background([started = fold] { started->run(); });
  }

  ShardSaverOptions options;
  std::unique_ptr<Snapshot> snapshot;
  // These three are of the last save that was written.
  std::string last_save;
  Files chain;
  TableColumns columns;
  std::shared_ptr<Fold> fold;
  Clock::time_point checked_at;  // when the oldest file was begun
};

ShardSaver::ShardSaver(ShardSaverOptions options) : state_(std::make_unique<State>()) {
  state_->options = std::move(options);
}

ShardSaver::ShardSaver(ShardSaver&&) noexcept = default;

ShardSaver::~ShardSaver() {
  if (state_) state_->cancel_fold();
}

bool ShardSaver::freeze(std::span<Scope* const> scopes, PserverPlace place, const fs::path& folder,
                        const std::string& save_name, const std::optional<std::string>& parent) {
  State& own = *state_;
  own.snapshot.reset();
  auto next = std::make_unique<Snapshot>();
  next->folder = folder;
  next->save_name = save_name;
  next->saved.place = place;
  next->saved.path = fs::path(save_name) / next->saved.file_name();
  std::map<Table*, Names> names;
  std::vector<Table*> tables;  // in the programs' order
  int64_t dense_bytes = 0;
  for (Scope* scope : scopes) {
    for (const Var& var : scope->program().vars()) {
      if (!var.persistent()) continue;
      const Value& value = scope->at(var.name);
      if (var.is_table()) {
        Names& columns = names[value.table];
        if (columns.empty()) tables.push_back(value.table);
        columns.resize(value.table->layout().columns.size());
        columns[value.column] = var.whole_name();
      } else {
        next->contents.dense.push_back({var.name, var.whole_name(), var.first_row(), value.data});
        dense_bytes += std::ssize(value.data.bytes());
      }
    }
  }
  int64_t table_bytes = 0;
  for (const Table* table : tables) table_bytes += table->bytes();
  const bool spills = std::ranges::any_of(tables, &Table::spills);

  next->is_in_chain = parent && !spills && table_bytes >= own.options.small_bytes;
  if (next->is_in_chain) {
    own.collect_fold();
    const bool follows = !own.chain.empty() && parent == own.last_save &&
                         own.chain.size() <= kMostEarlierFiles && are_as_written(own.chain, folder);
    if (follows) next->earlier = std::move(own.chain);
    if (!follows) own.cancel_fold();
    // Unless this snapshot is written, the changes that it takes from the tables are lost.
    own.chain.clear();
    next->saved.chain = follows ? next->earlier[0].chain : unique_suffix();
    next->saved.number = follows ? next->earlier[0].number + 1 : 0;
  }
  for (Table* table : tables) {
    using enum TableSnapshot::Kind;
    const Names& columns = next->columns[names[table][0]] = names[table];
    const auto last = own.columns.find(columns[0]);
    const bool follows =
        !next->earlier.empty() && last != own.columns.end() && last->second == columns;
    const TableSnapshot::Kind in_chain = follows ? kDelta : kWhole;
    next->add(*table, columns, next->is_in_chain ? in_chain : kAside);
  }
  if (spills) next->write();
  own.snapshot = std::move(next);
  return !spills && dense_bytes + table_bytes >= own.options.small_bytes;
}

std::string ShardSaver::write(const std::string& save_name) {
  State& own = *state_;
  if (!own.snapshot || own.snapshot->save_name != save_name)
    fail("it has no snapshot for {}", save_name);
  const std::unique_ptr<Snapshot> snapshot = std::move(own.snapshot);
  snapshot->write();
  SavedFile saved = snapshot->saved;
  if (!snapshot->is_in_chain) return to_record(saved);
  own.last_save = save_name;
  own.columns = std::move(snapshot->columns);
  own.chain = std::move(snapshot->earlier);
  own.chain.insert(own.chain.begin(), saved);
  prune(own.chain, own.columns);
  saved.earlier.assign(own.chain.begin() + 1, own.chain.end());
  if (own.chain.size() == 1) own.checked_at = Clock::now();
  own.start_fold(snapshot->folder);
  return to_record(saved);
}

bool ShardSaver::has_snapshot() const { return state_->snapshot != nullptr; }

void ShardSaver::drop(const std::optional<std::string>& save_name) {
  std::unique_ptr<Snapshot>& snapshot = state_->snapshot;
  if (snapshot && (!save_name || snapshot->save_name == *save_name)) snapshot.reset();
}

}  // namespace cleave
