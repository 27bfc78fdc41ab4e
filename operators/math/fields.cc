#include "operators/math/fields.h"

#include <limits>

#include "operators/math/embedding.h"
#include "operators/math/joined_parts.h"

namespace cleave::math {

void Fields::find(const KernelContext& op, int inputs) {
  samples_ = op.input(inputs - 1).samples();
  size_t entries = 0;
  for (int i = 0; i < inputs; ++i) {
    if (is_gather(op.attrs(), i)) entries += op.input(++i).data.size();
    expect_shape(op, i, shape_of(op, i).with_rows(samples_));
  }
  if (entries > std::numeric_limits<int32_t>::max()) fail("a batch must have under 2^31 ids");
  positions_.resize(entries);
  places_.resize(entries);
  for (std::vector<Field>* fields : {&shared_, &unshared_, &whole_}) fields->clear();
  next_number_ = 0;

  int64_t weight_row = 0;
  for (int i = 0; i < inputs; ++i) {
    const Tensor& rows = op.input(i).data;
    const auto next_field = [&, input = i] {
      return Field{.input = input,
                   .width = rows.row_size(),
                   .weight_row = std::exchange(weight_row, weight_row + rows.row_size())};
    };
    if (!is_gather(op.attrs(), i)) {
      whole_.push_back(next_field());
      continue;
    }
    const Tensor& positions = op.input(++i).data;
    check_positions(positions.read<int64_t>(), rows.rows());
    numbers_.assign(rows.rows() + 1, -1);
    for (int64_t column = 0; samples_ > 0 && column < positions.row_size(); ++column) {
      add_column(next_field(), positions.read<int64_t>().data() + column, positions.row_size());
    }
  }
}

void Fields::add_column(Field field, const int64_t* positions, int64_t step) {
  const int64_t samples = samples_;
  const size_t start = (shared_.size() + unshared_.size()) * samples;
  int64_t* listed = positions_.data() + start;
  int32_t* places = places_.data() + start;
  int32_t* numbers = numbers_.data() + 1;  // -1 is a position too
  const int32_t first = next_number_;
  int32_t next = first;
  for (int64_t sample = 0; sample < samples; ++sample) {
    // Whether a row is new cannot be predicted, so this does not branch on it.
    const int64_t position = positions[sample * step];
    int32_t& number = numbers[position];
    const int32_t is_new = (number - first) >> 31;  // -1 or 0
    number += (next - number) & is_new;
    listed[next - first] = position;
    places[sample] = number - first;
    next -= is_new;
  }
  next_number_ = next;

  // Sharing adds a pass over the samples, which a few repeats of narrow rows do not repay.
  if (const int64_t distinct = next - first; 4 * distinct <= (field.width > 16 ? 3 : 2) * samples) {
    field.positions = std::span(listed, distinct);
    field.places = places;
    if (!shared_.empty()) {
      const Field& last = shared_.back();
      field.first = last.first + std::ssize(last.positions);
      field.first_float = last.first_float + (std::ssize(last.positions) * last.width);
    }
    shared_.push_back(field);
    return;
  }
  for (int64_t sample = 0; sample < samples; ++sample) listed[sample] = positions[sample * step];
  field.positions = std::span(listed, samples);
  unshared_.push_back(field);
}

}  // namespace cleave::math
