#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "rpc/protocol/plan_client.h"

// A plan's parameters, tables and state, as a trainer reaches them on the pservers. The callers
// check names and types. Whatever changes them must be called by the leader of a joint call.
namespace cleave::remote {

Tensor read(PlanClient& client, const std::string& name);
Tensor read_rows(PlanClient& client, const std::string& table, std::span<const int64_t> ids);
int64_t row_count(PlanClient& client, const std::string& table);

// How far the job has come in its data. See PassLedger.
struct FoundPass {
  wire::Pass pass;
  bool follows_interrupted = false;  // the data before it has a pass that was never resumed
};

int64_t latest_epoch(PlanClient& client);
FoundPass open_pass(PlanClient& client, const std::string& source, const std::string& former = {},
                    const wire::Deal& cut = {});
wire::Pass deal(PlanClient& client, const std::string& source, const wire::Deal& cut, bool restart);
int64_t passes_of(PlanClient& client, uint64_t hash);
// See Ledger.
void note_call(PlanClient& client, const std::string& call);
bool recall(PlanClient& client, const std::string& call);

struct SliceValue {
  int pserver = 0;
  int64_t first_row = 0;
  Tensor value;
};

void write(PlanClient& client, const std::string& name, std::span<const SliceValue> slices);
// Changes nothing unless every pserver has the memory.
void write_rows(PlanClient& client, const std::string& table, std::span<const int64_t> ids,
                const Tensor& rows);

// All pservers write in parallel, and pserver 0 commits. The folder must be absolute.
// `source` declares the variables of `with_plans` too.
void save(PlanClient& client, const std::filesystem::path& folder, const Program& source, int keep,
          std::span<const uint64_t> with_plans = {});

struct FoundSave {
  std::filesystem::path path;
  Program source;
};

// These two look at the folder as pserver 0 sees it. The first makes it the job's own, which no
// other job can then save to, and says whether it has a checkpoint.
bool claim(PlanClient& client, const std::filesystem::path& folder);
FoundSave latest_save(PlanClient& client, const std::filesystem::path& folder);
// A dense variable of that save. Pserver 0 reads it, since a trainer need not see the folder.
Tensor read_saved(PlanClient& client, const FoundSave& save, const std::string& name);
// Changes nothing unless every pserver finds its share intact, and has the memory for it.
void load(PlanClient& client, const FoundSave& save, const Program& source,
          const std::optional<Names>& only = {}, std::span<const uint64_t> with_plans = {});

}  // namespace cleave::remote
