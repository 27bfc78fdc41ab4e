#include "framework/storage/padding.h"

#include <algorithm>

namespace cleave::variables {

Var with_padding(const Program& program, Var var) {
  if (var.is_table() && var.attrs.has("slot_of")) {
    const Var& table = program.var(var.attrs.get<std::string>("slot_of"));
    if (const auto padding = table.padding_id()) var.attrs.set("padding_id", *padding);
  }
  return var;
}

void zero_padding(const Var& table, std::span<const int64_t> ids, Tensor& rows) {
  const std::optional<int64_t> padding = table.padding_id();
  for (int64_t place = 0; padding && place < std::ssize(ids); ++place) {
    if (ids[place] != *padding) continue;
    std::ranges::fill(rows.write<float>().subspan(place * rows.row_size(), rows.row_size()), 0.0F);
  }
}

}  // namespace cleave::variables
