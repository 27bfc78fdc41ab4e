#include "engine/kvstore/row_routes.h"

#include <algorithm>

#include "framework/base/error.h"
#include "framework/base/simd.h"
#include "framework/storage/id_index.h"
#include "framework/storage/sharding.h"
#include "operators/rows.h"

namespace cleave {

RowRoutes::RowRoutes(const KeyPlan& plan, std::span<const int64_t> ids)
    : whole_(plan.var().type.shape), ids_(plan.slices().size()), numbers_(ids.size()) {
  const Var& var = plan.var();
  if (whole_.rank() == 0) fail("'{}' is one number, and has no rows", var.name);
  const std::optional<int64_t> padding_id = var.padding_id();
  check_ids(ids, var.name, whole_[0], padding_id);
  thread_local IdIndex index;
  index.reset(index.size());
  index.insert(ids, numbers_);

  const std::vector<Slice>& slices = plan.slices();
  const auto pservers = static_cast<int>(slices.size());
  const bool hashed = var.is_table();
  const int64_t rows_each = slices[0].rows;
  Ints counts(slices.size());
  places_.resize(index.size());
  for (auto place = places_.begin(); const int64_t id : index.ids()) {
    if (id != padding_id) {
      const int slice = pservers == 1 ? 0
                        : hashed      ? owner_of(id, pservers)
                                      : static_cast<int>(id / rows_each);
      *place = {slice, counts[slice]++};
    }
    ++place;
  }
  std::vector<int64_t*> lists;
  lists.reserve(slices.size());
  for (size_t slice = 0; slice < slices.size(); ++slice) {
    lists.push_back(ids_[slice].reset<int64_t>({counts[slice]}).data());
  }
  for (auto id = index.ids().begin(); const auto [slice, row] : places_) {
    if (slice >= 0) lists[slice][row] = *id - slices[slice].first_row;
    ++id;
  }
}

std::vector<Tensor> RowRoutes::scatter(const float* rows) const {
  std::vector<Tensor> parts(ids_.size());
  std::vector<float*> starts;
  starts.reserve(parts.size());
  for (size_t slice = 0; slice < parts.size(); ++slice) {
    starts.push_back(parts[slice].reset<float>(whole_.with_rows(ids_[slice].size())).data());
  }
  vectorized([numbers = std::span(numbers_), places = places_.data(), starts = starts.data(), rows,
              width = whole_.row_size()] {
    int64_t seen = 0;
    for (int64_t i = 0; i < std::ssize(numbers); ++i) {
      const auto [slice, row] = places[numbers[i]];
      const bool is_first = numbers[i] == seen;
      seen += is_first ? 1 : 0;
      if (slice < 0) continue;
      if (is_first) {
        copy_row(starts[slice] + (row * width), rows + (i * width), width);
      } else {
        add_row(starts[slice] + (row * width), rows + (i * width), width);
      }
    }
  });
  return parts;
}

void RowRoutes::gather(std::span<const Tensor> parts, float* rows) const {
  std::vector<const float*> starts;
  starts.reserve(parts.size());
  for (size_t slice = 0; slice < parts.size(); ++slice) {
    if (parts[slice].size() != ids_[slice].size() * whole_.row_size()) {
      fail("{} ids were answered with {}", ids_[slice].size(), to_string(parts[slice].shape()));
    }
    starts.push_back(parts[slice].read<float>().data());
  }
  vectorized([numbers = std::span(numbers_), places = places_.data(), starts = starts.data(), rows,
              width = whole_.row_size()] {
    for (int64_t i = 0; i < std::ssize(numbers); ++i) {
      const auto [slice, row] = places[numbers[i]];
      if (slice < 0) {
        zero_row(rows + (i * width), width);
      } else {
        copy_row(rows + (i * width), starts[slice] + (row * width), width);
      }
    }
  });
}

}  // namespace cleave
