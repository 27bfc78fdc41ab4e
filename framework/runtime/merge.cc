#include "framework/runtime/merge.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

#include "framework/base/error.h"
#include "framework/base/rows.h"
#include "framework/base/simd.h"
#include "framework/base/thread_pool.h"
#include "framework/tables/sharding.h"

namespace cleave {
namespace {

// So many entries are merged while the rows of as many more come from memory.
constexpr int32_t kGroup = 32;

// The weight of each node, with the leaves in the second half.
std::vector<float> weights_of_nodes(std::span<const float> weights) {
  const size_t leaves = std::bit_ceil(weights.size());
  std::vector<float> nodes(2 * leaves);
  std::ranges::copy(weights, &nodes[leaves]);
  for (size_t node = leaves - 1; node > 0; --node)
    nodes[node] = nodes[2 * node] + nodes[(2 * node) + 1];
  return nodes;
}

}  // namespace

struct Merger::Tree {
  static constexpr int kMostLevels = 32;

  uint32_t leaves;
  int levels;
  const float* factors;  // null for a sum

  // Takes a value that is at level `from` above that trainer's leaf up to level `to`.
  template <bool kAdds>
  void lift(const float* value, uint32_t trainer, int from, int to, auto width, float* out) const {
    if (factors == nullptr) to = from;
    for_each_piece(width, [=, this](auto&& piece, int64_t at) {
      piece.load(value + at);
      for (int level = from; level < to; ++level) piece.v *= factors[(leaves + trainer) >> level];
      if constexpr (kAdds) piece.add(out + at);
      piece.store(out + at);
    });
  }

  // Of entries in order of trainer. `spare` has a row for each level.
  void reduce(std::span<const Entry> entries, int64_t offset, auto width, float* out,
              float* spare) const {
    // Where each waiting value's sibling is.
    std::array<int, kMostLevels> meets;  // NOLINT(*-member-init)
    int waiting = 0;
    const auto row = [=](int depth) { return depth == 0 ? out : spare + ((depth - 1) * width); };
    for (const Entry *at = entries.data(), *end = at + entries.size(); at < end; ++at) {
      const auto [values, trainer] = *at;
      const int meets_next =
          at + 1 == end ? levels : static_cast<int>(std::bit_width(trainer ^ at[1].trainer));
      const float* value = values + offset;
      int level = 0;
      for (; waiting > 0 && meets[waiting - 1] <= meets_next; value = row(waiting)) {
        --waiting;
        lift<true>(value, trainer, level, meets[waiting], width, row(waiting));
        level = meets[waiting];
      }
      if (value != row(waiting) || level < meets_next) {
        lift<false>(value, trainer, level, meets_next, width, row(waiting));
      }
      meets[waiting++] = meets_next;
    }
  }
};

float Merger::sum_of(std::span<const float> weights) { return weights_of_nodes(weights)[1]; }

void Merger::weigh(std::span<const float> weights, size_t leaves) {
  factors_ = weights_of_nodes(weights);
  for (size_t node = 2; node < 2 * leaves; node += 2) {
    const double both = double{factors_[node]} + factors_[node + 1];
    for (float& factor : std::span(&factors_[node], 2)) {
      factor = both == 0 ? 0 : static_cast<float>(factor / both);
    }
  }
}

void Merger::merge(std::span<const Value* const> terms, std::span<const float> weights,
                   Value& out) {
  const auto is_there = [](const Value* term) { return term != nullptr; };
  const auto first = std::ranges::find_if(terms, is_there);
  if (std::ranges::count_if(terms, is_there) == 1 &&
      (weights.empty() ||
       (weights[first - terms.begin()] == sum_of(weights) && sum_of(weights) != 0))) {
    out = **first;
    return;
  }
  const auto leaves = static_cast<uint32_t>(std::bit_ceil(terms.size()));
  if (!weights.empty()) weigh(weights, leaves);
  const Tree tree{leaves, std::countr_zero(leaves), weights.empty() ? nullptr : factors_.data()};
  out.kind = (*first)->kind;
  if (out.kind == VarKind::kSparseRows) return merge_rows(tree, terms, (*first)->data.shape(), out);
  out.data.reset<float>((*first)->data.shape());
  merge_dense(tree, terms, out.data);
}

void Merger::merge_dense(const Tree& tree, std::span<const Value* const> terms, Tensor& out) {
  constexpr int64_t kRun = 512;  // floats, so that all levels stay in the first cache
  std::vector<Entry> entries;
  for (uint32_t trainer = 0; trainer < terms.size(); ++trainer) {
    if (terms[trainer] == nullptr) continue;
    const Tensor& term = terms[trainer]->data;
    if (term.shape() != out.shape()) {
      fail("cannot add {} and {}", to_string(out.shape()), to_string(term.shape()));
    }
    entries.push_back({term.read<float>().data(), trainer});
  }
  float* const result = out.write<float>().data();
  parallel_ranges(out.size(), 32768 / std::ssize(entries), [&](int64_t first, int64_t end) {
    std::vector<float> spare(tree.levels * std::min(kRun, end - first));
    vectorized([=, own = std::span(entries), spare = spare.data()] {
      for (int64_t at = first; at < end; at += kRun) {
        tree.reduce(own, at, std::min(kRun, end - at), result + at, spare);
      }
    });
  });
}

void Merger::collect(std::span<const Value* const> terms, int part, int parts, Part& into) {
  size_t count = 0;
  for (uint32_t trainer = 0; trainer < terms.size(); ++trainer) {
    if (terms[trainer] == nullptr) continue;
    const auto ids = terms[trainer]->index.read<int64_t>();
    const float* const rows = terms[trainer]->data.read<float>().data();
    const int64_t width = terms[trainer]->data.row_size();
    select_part(ids, {part, parts}, into.places);
    if (into.ids.size() < count + into.places.size()) {
      into.ids.resize(2 * (count + into.places.size()));
      into.unsorted.resize(into.ids.size());
      into.entries.resize(into.ids.size());
    }
    for (const uint32_t i : into.places) {
      into.ids[count] = ids[i];
      into.unsorted[count++] = {rows + (i * width), trainer};
    }
  }
  into.positions.resize(count);
  into.index.reset(into.index.size());
  into.index.insert(std::span(into.ids).first(count), into.positions);
  into.firsts.assign(into.index.size() + 1, 0);
  for (const int64_t position : into.positions) ++into.firsts[position];
  std::partial_sum(into.firsts.begin(), into.firsts.end(), into.firsts.begin());
  for (size_t i = count; i-- > 0;)
    into.entries[--into.firsts[into.positions[i]]] = into.unsorted[i];
}

void Merger::merge_rows(const Tree& tree, std::span<const Value* const> terms, const Shape& shape,
                        Value& out) {
  constexpr int64_t kLeastPart = 1024;
  int64_t total = 0;
  for (const Value* term : terms) total += term == nullptr ? 0 : term->index.size();
  if (total > INT32_MAX) fail("a step can have at most {} rows of a table", INT32_MAX);
  const int count = parts_for(total / kLeastPart);
  if (std::ssize(parts_) < count) parts_.resize(count);
  parallel_parts(count, [&](int part) { collect(terms, part, count, parts_[part]); });
  int64_t distinct = 0;
  for (Part& part : std::span(parts_).first(count)) {
    part.first_row = std::exchange(distinct, distinct + part.index.size());
  }
  out.distinct = true;
  int64_t* const ids = out.index.reset<int64_t>({distinct}).data();
  float* const rows = out.data.reset<float>(shape.with_rows(distinct)).data();
  parallel_parts(count, [&](int number) {
    Part& part = parts_[number];
    std::ranges::copy(part.index.ids(), ids + part.first_row);
    std::vector<float> spare(tree.levels * shape.row_size());
    vectorized([=, &part, spare = spare.data(), row_size = shape.row_size()] {
      with_width(row_size, [&](auto width) {
        const Entry* entries = part.entries.data();
        const int32_t* firsts = part.firsts.data();
        float* const own = rows + (part.first_row * width);
        std::array<int32_t, kGroup> shared;  // NOLINT(*-member-init)
        for (int32_t i = 0, fetched = 0, size = part.index.size(); i < size;) {
          for (const int32_t far = std::min(firsts[i] + (2 * kGroup), firsts[size]); fetched < far;)
            __builtin_prefetch(entries[fetched++].values);
          // Most rows are one trainer's, and which are cannot be predicted. So all are first taken
          // for such, without a branch.
          int32_t* end = shared.data();
          for (const int32_t near = std::min(firsts[i] + kGroup, firsts[size]); firsts[i] < near;
               ++i) {
            const Entry& entry = entries[firsts[i]];
            tree.lift<false>(entry.values, entry.trainer, 0, tree.levels, width, own + (i * width));
            *end = i;
            end += firsts[i + 1] - firsts[i] > 1 ? 1 : 0;
          }
          for (const int32_t at : std::span(shared.data(), end)) {
            tree.reduce({entries + firsts[at], entries + firsts[at + 1]}, 0, width,
                        own + (at * width), spare);
          }
        }
      });
    });
  });
}

}  // namespace cleave
