#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "framework/checkpoints/checkpoint_reader.h"
#include "framework/tables/patch.h"

namespace cleave {

// Where a save is in each pserver's chain.
using ChainPlaces = std::vector<std::pair<std::string, int64_t>>;

ChainPlaces chain_places(const CheckpointReader& save);

// What turns `held`, which has all rows of a save at those places, into the table of `newer`. It
// reads only the later deltas if it can, and compares their checksums. Null if some rows must go
// and the table has no stamps, which erasing needs.
std::unique_ptr<Table::Patch> read_patch(const CheckpointReader& newer, const std::string& table,
                                         const Table& held, const ChainPlaces& places);

}  // namespace cleave
