#include "engine/data/packed_rows.h"

namespace cleave::data {

Packing::Packing(const std::vector<Input>& inputs) : offsets{sizeof(Gaps)} {
  for (const Input& input : inputs) {
    const Type& type = input.type;
    offsets.push_back(offsets.back() +
                      (type.kind == VarKind::kRagged
                           ? sizeof(uint64_t)
                           : type.shape.with_rows(1).elements() * size_of(type.dtype)));
  }
}

BatchBuilder::BatchBuilder(const std::vector<Input>& inputs)
    : inputs_(inputs), packing_(inputs), values_(inputs.size()) {}

void BatchBuilder::add(std::string_view sample) {
  gaps_ |= load<Packing::Gaps>(&sample.front());
  size_t ragged = packing_.offsets.back();
  for (size_t i = 0; i < values_.size(); ++i) {
    Values& values = values_[i];
    const char* own = sample.data() + packing_.offsets[i];
    if (inputs_[i].type.kind != VarKind::kRagged) {
      values.bytes.append(own, packing_.offsets[i + 1] - packing_.offsets[i]);
      continue;
    }
    const auto size = load<uint64_t>(own);
    values.bytes.append(sample.data() + std::exchange(ragged, ragged + size), size);
    values.ends.push_back(std::ssize(values.bytes));
  }
  ++rows_;
}

Names BatchBuilder::gaps() const {
  Names names;
  for (size_t i = 0; i < inputs_.size(); ++i) {
    if ((gaps_ & Packing::gap_in(i)) != 0) names.push_back(inputs_[i].name);
  }
  return names;
}

Feed BatchBuilder::finish() {
  Feed feed;
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const Type& type = inputs_[i].type;
    Values& values = values_[i];
    const auto size = static_cast<int64_t>(size_of(type.dtype));
    const bool ragged = type.kind == VarKind::kRagged;
    Tensor data(type.dtype,
                ragged ? Shape{std::ssize(values.bytes) / size} : type.shape.with_rows(rows_));
    std::ranges::copy(std::as_bytes(std::span(values.bytes)), data.writable_bytes().begin());
    std::vector<int64_t> offsets{0};
    for (const int64_t end : values.ends) offsets.push_back(end / size);
    feed[inputs_[i].name] =
        ragged ? Value::ragged(std::move(data), Tensor::of<int64_t>({rows_ + 1}, offsets))
               : Value(data);
    values.bytes.clear();
    values.ends.clear();
  }
  gaps_ = 0;
  rows_ = 0;
  return feed;
}

}  // namespace cleave::data
