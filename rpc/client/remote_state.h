#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "framework/base/marks.h"
#include "framework/ir/roles.h"
#include "rpc/client/plan_client.h"

// A plan's parameters, tables and state, as a trainer reaches them on the pservers. The callers
// check names and types. Whatever changes them must be called by the leader of a joint call.
namespace cleave::remote {

Tensor read(PlanClient& client, const std::string& name);
// Of any variable of the program.
Tensor read_rows(PlanClient& client, const Program& program, const std::string& name,
                 std::span<const int64_t> ids);
// Of a table that only the pservers know.
Tensor read_table(PlanClient& client, const std::string& table, std::span<const int64_t> ids);
int64_t row_count(PlanClient& client, const std::string& table);

// How far the job has come in its data. See PassLedger.
int64_t latest_epoch(PlanClient& client);
wire::Pass open_pass(PlanClient& client, const std::string& source, const std::string& former = {},
                     const wire::Deal& cut = {});
wire::Pass deal(PlanClient& client, const std::string& source, const wire::Deal& cut, bool restart);
void begin_train(PlanClient& client, uint64_t call);
void note_last_epoch(PlanClient& client, int64_t epoch);
int64_t passes_of(PlanClient& client, uint64_t hash);
// Nothing if the job has come some way in other streams, and not in this one.
std::optional<Marks> read_marks(PlanClient& client, const std::string& stream);
// See Ledger.
void note_call(PlanClient& client, const std::string& call);
bool recall(PlanClient& client, const std::string& call);

// Of the slice's parameter, or of one of its slots. Each slice has its own copy of a scalar.
Tensor part_for(const Slice& slice, const Tensor& whole);
// With no slices, every pserver has a copy.
void write(PlanClient& client, const std::string& name, const Tensor& value,
           std::span<const Slice> slices);
// Changes nothing unless every pserver can take its rows. A slot must be like_its_table.
void write_rows(PlanClient& client, const Var& table, const Tensor& ids, const Tensor& rows);

// A checkpoint's folder as the pservers need it. Throws if the path is empty.
std::filesystem::path absolute_folder(const std::filesystem::path& folder);

struct FoundSave {
  std::filesystem::path path;
  Program source;
};

// These two look at the folder as the coordinator sees it. The first makes it the job's own, which
// no other job can then save to, and says whether it has a checkpoint.
bool claim(PlanClient& client, const std::filesystem::path& folder);
FoundSave latest_save(PlanClient& client, const std::filesystem::path& folder);
// A dense variable of that save. The coordinator reads it, since a trainer need not see the folder.
Tensor read_saved(PlanClient& client, const FoundSave& save, const std::string& name);
std::string read_attachment(PlanClient& client, const std::filesystem::path& folder);
// Changes nothing unless every pserver finds its share intact, and has the memory for it.
void load(PlanClient& client, const FoundSave& save, const Program& source,
          const std::optional<Names>& only = {}, std::span<const uint64_t> with_plans = {});

}  // namespace cleave::remote
