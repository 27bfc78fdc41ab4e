#include "engine/data/array_dataset.h"

#include <algorithm>

#include "engine/data/remainder.h"

namespace cleave::data {
namespace {

Value gather(const Value& all, std::span<const int64_t> places) {
  const bool ragged = all.kind == VarKind::kRagged;
  const auto starts = ragged ? all.index.read<int64_t>() : std::span<const int64_t>();
  const auto start_of = [&](int64_t place) { return ragged ? starts[place] : place; };
  std::vector<int64_t> offsets{0};
  for (const int64_t place : places) {
    offsets.push_back(offsets.back() + start_of(place + 1) - start_of(place));
  }
  Tensor data(all.data.dtype(), all.data.shape().with_rows(offsets.back()));
  const size_t row_bytes = data.row_size() * size_of(data.dtype());
  const std::byte* from = all.data.bytes().data();
  std::byte* to = data.writable_bytes().data();
  for (const int64_t place : places) {
    to = std::copy(from + (start_of(place) * row_bytes), from + (start_of(place + 1) * row_bytes),
                   to);
  }
  if (!ragged) return data;
  return Value::ragged(std::move(data), Tensor::of<int64_t>({std::ssize(offsets)}, offsets));
}

}  // namespace

ArrayDataset::ArrayDataset(Feed samples, const Order& order)
    : samples_(std::move(samples)), order_(order) {
  order_.check();
  if (samples_.empty()) fail("a dataset needs at least one array");
  const auto& [first_name, first] = *samples_.begin();
  count_ = first.samples();
  for (const auto& [name, value] : samples_) {
    if (value.data.shape().rank() == 0 || value.kind == VarKind::kSparseRows) {
      fail("'{}' must have one entry per sample", name);
    }
    if (value.samples() != count_) {
      fail("'{}' has {} samples, but '{}' has {}", name, value.samples(), first_name, count_);
    }
  }
  start({});
}

std::unique_ptr<BatchSource> ArrayDataset::fork() const {
  return std::make_unique<ArrayDataset>(samples_, order_);
}

void ArrayDataset::start(const Pass& pass) {
  check(pass);
  Random random(order_.seed, pass.epoch);
  places_ = order_.places(count_, random);
  std::erase_if(places_, [&](int64_t place) { return !order_.includes(0, place); });
  pass_ = pass;
  rows_ = std::ssize(places_);
  Remainder remainder(pass.earlier, [&](int64_t most) { return std::min(most, rows_); });
  std::erase_if(places_, [&](int64_t) { return !remainder.is_next_left(); });
  left_ = places_;
  latest_ = {};
  for (int64_t skipped = 0; skipped < pass.first_batch && !left_.empty(); ++skipped) take_step();
}

std::span<const int64_t> ArrayDataset::take_step() {
  const int64_t left = std::ssize(left_);
  std::span<const int64_t> own;
  for (int rank = 0; rank < pass_.world_size; ++rank) {
    const int64_t size = order_.batch_samples(left, rank, pass_.world_size);
    if (rank == pass_.rank) own = left_.first(size);
    left_ = left_.subspan(size);
  }
  return own;
}

std::optional<Feed> ArrayDataset::next() {
  latest_ = take_step();
  if (latest_.empty()) return std::nullopt;
  Feed batch;
  for (const auto& [name, value] : samples_) batch[name] = gather(value, latest_);
  return batch;
}

Origins ArrayDataset::origins() const {
  return [places = std::vector(latest_.begin(), latest_.end())](int64_t sample) {
    return fmt::format("the arrays, at index {}", places.at(sample));
  };
}

std::string ArrayDataset::identity() const { return identity_with(order_.describe()); }

std::string ArrayDataset::former_identity() const {
  return identity_with(order_.describe_with_batching());
}

std::string ArrayDataset::identity_with(const std::string& order) const {
  uint64_t hash = hash_bytes(order);
  for (const auto& [name, value] : samples_) {
    hash = hash_of(value.data, hash_bytes(name + to_string(value.data.shape()), hash));
    if (value.kind == VarKind::kRagged) hash = hash_of(value.index, hash);
  }
  return fmt::format("{:016x}", hash);
}

}  // namespace cleave::data
