#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "framework/runtime/value.h"

namespace cleave {

// Which part, such as a pserver, each id of a list belongs to. All routing of ids goes through
// this. Within a part the ids keep their order. With one part, nothing is hashed or copied.
class Routes {
 public:
  // To the pservers that own these ids of a table with so many shards.
  static Routes by_hash(std::span<const int64_t> ids, int pservers, uint32_t shards);
  // To consecutive blocks of so many rows each, within which all ids must lie.
  static Routes by_rows(std::span<const int64_t> ids, std::span<const int64_t> rows);
  // To owners that are known already. Throws if there is no such pserver.
  static Routes to_owners(std::span<const int64_t> owners, int pservers);

  // Deals out the list of ids, or sparse rows with those ids. The ids of a block count from its
  // first row.
  [[nodiscard]] std::vector<Value> split(const Value& whole) const;
  // From the rows of each part to a row for each id. Throws unless each part has a row of that
  // width for each of its ids.
  [[nodiscard]] Tensor merge(std::span<const Tensor> parts, int64_t width) const;

 private:
  template <typename PartOf>
  Routes(std::span<const int64_t> keys, int parts, PartOf part_of);

  std::vector<int32_t> part_of_;
  std::vector<int64_t> counts_;
  std::vector<int64_t> first_rows_;
};

}  // namespace cleave
