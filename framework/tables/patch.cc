#include "framework/tables/patch.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "framework/tables/striped_rows.h"

namespace cleave {

Table::Patch::Patch(const Table& table)
    : table_(table.rows_), rows_(table.layout().value_floats, PageSize::kSmall) {}

void Table::Patch::put(std::span<const int64_t> ids, std::span<const float> values) {
  const RowLayout& layout = table_->layout();
  std::array<float*, StripedRows::kPiece> found;  // NOLINT(*-member-init)
  for (size_t first = 0; first < ids.size(); first += found.size()) {
    const auto piece = ids.subspan(first, std::min(found.size(), ids.size() - first));
    table_->find(piece, found.data());
    for (const float* row : std::span(found).first(piece.size())) __builtin_prefetch(row);
    for (size_t i = 0; i < piece.size(); ++i) {
      rows_.reserve(ids_.size() + 1);
      float* row = rows_[ids_.size()];
      layout.set(row, 0, &values[(first + i) * layout.columns[0].width]);
      const bool is_known = found[i] != table_->no_row();
      known_ += is_known ? 1 : 0;
      if (is_known && std::memcmp(row, found[i], layout.value_floats * sizeof(float)) == 0)
        continue;
      if (index_.find(piece[i]) != RowIndex::kNone) continue;
      ids_.push_back(piece[i]);
      index_.insert(piece[i], ids_.size());
    }
  }
}

void Table::Patch::remove(std::span<const int64_t> ids) {
  for (const int64_t id : ids) {
    if (index_.find(id) != RowIndex::kNone) continue;
    index_.insert(id, kGone);
    gone_.push_back(id);
  }
}

int64_t Table::Patch::rows_not_put() const { return Table(table_).rows_held() - known_; }

void Table::Patch::keep_only(std::span<const int64_t> ids) {
  for (const Stripe& stripe : table_->stripes) {
    stripe.for_each_row([&](const float* row) {
      const int64_t id = table_->layout().stamp(row).id;
      if (!std::ranges::binary_search(ids, id)) remove({&id, 1});
    });
  }
}

void Table::Patch::redirect(std::span<const int64_t> ids, std::span<float*> rows) {
  std::array<RowIndex::Row, StripedRows::kPiece> places;  // NOLINT(*-member-init)
  index_.find(ids, places);
  for (size_t i = 0; i < ids.size(); ++i) {
    if (places[i] == RowIndex::kNone) continue;
    // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast)
    rows[i] = places[i] == kGone ? const_cast<float*>(table_->no_row()) : rows_[places[i] - 1];
  }
}

void Table::Patch::apply(absl::FunctionRef<void(absl::FunctionRef<void()>)> alone) {
  constexpr size_t kAtOnce = 128;
  const auto in_pieces = [&](std::span<const int64_t> ids, auto change) {
    for (size_t first = 0; first < ids.size(); first += kAtOnce) {
      alone([&] { change(first, ids.subspan(first, std::min(kAtOnce, ids.size() - first))); });
    }
  };
  in_pieces(gone_, [&](size_t /*first*/, std::span<const int64_t> ids) {
    for (const int64_t id : ids) table_->stripes[table_->stripe_of(id)].erase(id);
    table_->note_change();
  });
  in_pieces(ids_, [&](size_t first, std::span<const int64_t> ids) {
    table_->change(ids, [&](StripedRows::Part& part) {
      table_->add_missing(part,
                          [&](Stripe& stripe, auto& added) { stripe.create(added, part.rows, 1); });
      for (size_t i = 0; i < part.rows.size(); ++i) {
        std::copy_n(rows_[first + part.places[i]], table_->layout().value_floats, part.rows[i]);
      }
    });
  });
}

}  // namespace cleave
