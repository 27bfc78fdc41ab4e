#pragma once

#include <deque>
#include <map>
#include <numeric>

#include "framework/checkpoints/shard_saver.h"
#include "framework/tables/admission.h"
#include "framework/tables/row_layout.h"
#include "framework/tables/sharding.h"
#include "framework/tables/snapshot.h"
#include "framework/tables/table.h"
#include "tests/framework/support.h"

namespace cleave::saving {

namespace fs = std::filesystem;
using State = std::map<std::string, std::vector<double>>;

inline constexpr int64_t kRows = 7;  // of w

inline Program model(const std::string& table_attrs = "", int width = 3) {
  return program_of(fmt::format(R"(
    parameter w: float32[7, 3] {{init = "constant", init_args = [0.0]}}
    parameter emb: table float32[?, {}] {{init = "normal", init_args = [0.0, 1.0], {}}}
    state emb.sum: table float32[?, 1] {{init = "constant", init_args = [0.5], slot_of = "emb"}}
    state step: int64[] {{init = "constant", init_args = [0.0]}})",
                                width, table_attrs));
}

// The scopes of some pservers. Each has a slice of w, its shards of the table, and a copy of step.
class Job {
 public:
  explicit Job(int pservers, Program program = model()) : source_(std::move(program)) {
    for (int p = 0; p < pservers; ++p) {
      Program& part = programs_.emplace_back();
      for (Var var : source_.vars()) {
        if (var.name == "w") {
          const int64_t first = kRows * p / pservers;
          var.type.shape[0] = (kRows * (p + 1) / pservers) - first;
          var.attrs.set("slice_of", std::exchange(var.name, "w.block"));
          var.attrs.set("first_row", first);
        }
        part.add_var(var);
      }
      scopes_.emplace_back(part);
      savers_.emplace_back();
    }
  }

  // Changes every dense element, and these ids' rows, in a way that tells them all apart.
  void train(const Ints& ids) {
    for (const PserverPlace at : places()) {
      Scope& scope = scopes_[at.pserver];
      auto next = static_cast<float>(scope.program().var("w.block").first_row() * 3);
      for (float& element : scope.at("w.block").data.write<float>()) element += ++next;
      ++scope.at("step").data.write<int64_t>()[0];
      Ints owned = ids;
      Table& table = *scope.at("emb").table;
      std::erase_if(owned, [&](int64_t id) {
        return owner_of(id, at.pservers, table.layout().shards) != at.pserver;
      });
      table.update(owned, [&](const Table::Part& part) {
        for (float* row : part.rows) row[table.offset(1)] += ++row[0];
      });
    }
  }

  // The same for any number of pservers.
  State state() {
    State state;
    for (const PserverPlace at : places()) {
      const Scope& scope = scopes_[at.pserver];
      for (const float element : scope.at("w.block").data.read<float>())
        state["w"].push_back(element);
      state[fmt::format("step {}", scope.at("step").data.item<int64_t>())];
      Table& table = *scope.at("emb").table;
      TableSnapshot(table, TableSnapshot::Kind::kAside).read([&](const RowBatch& batch) {
        for (size_t i = 0; const int64_t id : batch.ids) {
          EXPECT_EQ(owner_of(id, at.pservers, table.layout().shards), at.pserver);
          const auto values =
              std::span(batch.columns[0]).subspan(i * table.width(0), table.width(0));
          std::vector<double>& row = state[fmt::format("row {}", id)];
          row.assign(values.begin(), values.end());
          row.push_back(batch.columns[1][i]);
          if (!batch.ages.empty()) row.push_back(static_cast<double>(batch.ages[i]));
          if (!batch.uses.empty()) row.push_back(static_cast<double>(batch.uses[i]));
          ++i;
        }
      });
      table.admission().for_each(
          [&](int64_t id, int64_t steps) { state[fmt::format("{} waits {}", id, steps)]; });
    }
    return state;
  }

  // From now on even this small table is saved in deltas.
  void save_deltas(const ShardSaverOptions& options) {
    savers_.clear();
    for (size_t p = 0; p < scopes_.size(); ++p) savers_.emplace_back(options);
  }

  void freeze(const fs::path& folder, const std::string& name) {
    for (const PserverPlace at : places()) {
      savers_[at.pserver].freeze(std::array{&scopes_[at.pserver]}, at, folder, name, last_save_);
    }
  }

  std::vector<std::string> write_frozen(const std::string& name) {
    std::vector<std::string> records;
    records.reserve(savers_.size());
    for (ShardSaver& saver : savers_) records.push_back(saver.write(name));
    return records;
  }

  std::vector<std::string> write(const fs::path& folder, const std::string& name) {
    freeze(folder, name);
    return write_frozen(name);
  }

  fs::path commit(const fs::path& folder, const std::string& name,
                  const std::vector<std::string>& records, int keep = 1) {
    commit_checkpoint(folder, {.save_name = name, .source = source_}, records, {keep});
    last_save_ = name;
    return folder / name;
  }

  fs::path save(const fs::path& folder, int keep = 1) {
    const std::string name = new_save_name(1);
    return commit(folder, name, write(folder, name), keep);
  }

  void load(const fs::path& folder, const std::optional<Names>& only = {}) {
    for (const PserverPlace at : places()) check_checkpoint(folder, source_, at, only);
    for (const PserverPlace at : places())
      load_pserver(std::array{&scopes_[at.pserver]}, at, folder, only);
  }

  std::string load_error(const fs::path& folder) {
    const State before = state();
    std::string error = error_of([&] { load(folder); });
    if (error != "no error") {
      EXPECT_EQ(state(), before);
    }
    return error;
  }

 private:
  std::vector<PserverPlace> places() const {
    std::vector<PserverPlace> all(scopes_.size());
    for (int p = 0; p < std::ssize(all); ++p) all[p] = {p, static_cast<int>(all.size())};
    return all;
  }

  Program source_;
  std::deque<Program> programs_;
  std::vector<Scope> scopes_;
  std::deque<ShardSaver> savers_;
  std::string last_save_;
};

inline Ints range(int64_t first, int64_t count) {
  Ints ids(count);
  std::iota(ids.begin(), ids.end(), first);
  return ids;
}

inline Names names_in(const fs::path& folder) {
  Names names;
  for (const auto& entry : fs::directory_iterator(folder)) names.push_back(entry.path().filename());
  return names;
}

}  // namespace cleave::saving
