#include "framework/runtime/routes.h"

#include <numeric>
#include <utility>

#include "framework/base/error.h"
#include "framework/base/rows.h"
#include "framework/base/simd.h"
#include "framework/tables/sharding.h"

namespace cleave {

template <typename PartOf>
Routes::Routes(std::span<const int64_t> keys, int parts, PartOf part_of)
    : counts_(parts), first_rows_(parts) {
  if (parts == 1) {
    counts_[0] = std::ssize(keys);
    return;
  }
  part_of_.resize(keys.size());
  vectorized([keys, part_of, to = part_of_.data()] {
    for (size_t i = 0; i < keys.size(); ++i) to[i] = static_cast<int32_t>(part_of(keys[i]));
  });
  for (const int32_t part : part_of_) {
    if (part < 0 || part >= parts) fail("there is no part {} of {}", part, parts);
    ++counts_[part];
  }
}

Routes Routes::by_hash(std::span<const int64_t> ids, int pservers, uint32_t shards) {
  return {ids, pservers, [=](int64_t id) { return owner_of(id, pservers, shards); }};
}

Routes Routes::by_rows(std::span<const int64_t> ids, std::span<const int64_t> rows) {
  Routes routes(ids, static_cast<int>(rows.size()), [rows](int64_t id) {
    int block = 0;
    while (id >= rows[block]) id -= rows[block++];
    return block;
  });
  std::exclusive_scan(rows.begin(), rows.end(), routes.first_rows_.begin(), int64_t{0});
  return routes;
}

Routes Routes::to_owners(std::span<const int64_t> owners, int pservers) {
  return {owners, pservers, std::identity()};
}

std::vector<Value> Routes::split(const Value& whole) const {
  if (counts_.size() == 1) return {whole};
  const bool sparse = whole.kind == VarKind::kSparseRows;
  const auto ids = (sparse ? whole.index : whole.data).read<int64_t>();
  if (ids.size() != part_of_.size()) fail("the routes are those of other ids");
  std::vector<Value> parts(counts_.size());
  std::vector<int64_t*> next_ids(parts.size());
  std::vector<float*> next_rows(parts.size());
  for (size_t i = 0; i < parts.size(); ++i) {
    Value& part = parts[i];
    part.kind = whole.kind;
    part.distinct = whole.distinct;
    next_ids[i] = (sparse ? part.index : part.data).reset<int64_t>({counts_[i]}).data();
    if (sparse)
      next_rows[i] = part.data.reset<float>(whole.data.shape().with_rows(counts_[i])).data();
  }
  for (size_t i = 0; i < ids.size(); ++i)
    *next_ids[part_of_[i]]++ = ids[i] - first_rows_[part_of_[i]];
  if (!sparse) return parts;
  vectorized([to = std::span(part_of_), next = next_rows.data(),
              from = whole.data.read<float>().data(), width = whole.data.row_size()] {
    for (int64_t i = 0; i < std::ssize(to); ++i) {
      copy_row(std::exchange(next[to[i]], next[to[i]] + width), from + (i * width), width);
    }
  });
  return parts;
}

Tensor Routes::merge(std::span<const Tensor> parts, int64_t width) const {
  std::vector<const float*> starts(counts_.size());
  for (size_t part = 0; part < starts.size(); ++part) {
    const Shape& shape = parts[part].shape();
    if (shape != Shape{counts_[part], width}) {
      fail("part {} has {} ids, but its rows are {}", part, counts_[part], to_string(shape));
    }
    starts[part] = parts[part].read<float>().data();
  }
  if (counts_.size() == 1) return parts[0];
  Tensor rows;
  vectorized([width, from = std::span(part_of_), next = starts.data(),
              to = rows.reset<float>({std::ssize(part_of_), width}).data()] {
    for (int64_t i = 0; i < std::ssize(from); ++i) {
      copy_row(to + (i * width), std::exchange(next[from[i]], next[from[i]] + width), width);
    }
  });
  return rows;
}

}  // namespace cleave
