// Between one trainer's samples and those of all trainers, and the draw of negatives among them.
#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "framework/base/hash.h"
#include "framework/ir/structural_ops.h"
#include "operators/math/families.h"
#include "operators/math/operands.h"

namespace cleave::math {
namespace {

Type joined_type(const ShapeContext& op) {
  const Type& type = array_input(op, 0);
  const Shape& counts = float_input(op, 1).shape;
  const int64_t trainer = op.attrs().get<int64_t>("trainer");
  if (is_ragged(type) || !type.shape.has_batch() || !type.shape.is_static(1)) {
    fail("'{}' must have a known shape for each sample", op.input_var(0).name);
  }
  if (counts.rank() != 1 || trainer < 0 || trainer >= counts[0]) {
    fail("there must be a count for trainer {}", trainer);
  }
  return with_shape(type, type.shape.with_rows(kDynamic));
}

struct OwnPlace {
  explicit OwnPlace(const KernelContext& op) {
    const auto counts = op.input(1).data.read<float>();
    const int64_t trainer = op.attrs().get<int64_t>("trainer");
    for (int64_t other = 0; other < std::ssize(counts); ++other) {
      if (std::isnan(counts[other]) || counts[other] < 0 || counts[other] > 0x1p24F) {
        fail("a batch cannot have {} samples", counts[other]);
      }
      if (other == trainer) first = total;
      total += static_cast<int64_t>(counts[other]);
    }
    if (static_cast<int64_t>(counts[trainer]) != op.input(0).samples())
      fail("the batch is miscounted");
  }

  int64_t first = 0;
  int64_t total = 0;
};

void place_samples(KernelContext& op) {
  const OwnPlace place(op);
  const Tensor& own = op.input(0).data;
  op.output().data.reset(own.dtype(), own.shape().with_rows(place.total));
  const std::span<std::byte> all = op.output().data.writable_bytes();
  std::ranges::fill(all, std::byte{0});
  std::ranges::copy(own.bytes(),
                    all.data() + (place.first * own.row_size() * size_of(own.dtype())));
}

constexpr OpDef kPlaceSamples{
    .name = ops::kPlaceSamples,
    .min_inputs = 2,
    .traits = kMixesSamples,
    .infer = [](ShapeContext& op) { op.add_output(joined_type(op)); },
    .gradient =
        [](GradBuilder& g) {
          g.add_grad(0, g.emit("own_samples", {g.input(0), g.input(1), g.grad()}, g.attrs()));
        },
    .kernel = place_samples,
};

// (x, counts, a value for all samples) {trainer} -> its rows at the place of those of x.
constexpr OpDef kOwnSamples{
    .name = "own_samples",
    .min_inputs = 3,
    .traits = kMixesSamples,
    .infer =
        [](ShapeContext& op) {
          expect_type(op, 2, joined_type(op));
          op.add_output(op.input(0));
        },
    .kernel =
        [](KernelContext& op) {
          const OwnPlace place(op);
          expect_shape(op, 2, shape_of(op, 0).with_rows(place.total));
          op.output() = op.input(2).data.slice_rows(place.first, op.input(0).samples());
        },
};

// The draws are a function of the ids, and so the same on every trainer that has them all.
// With `samples`, it gives the sample of each draw instead, or -1 if all ids are of one sample.
void draw_ids(KernelContext& op) {
  const auto padding = op.attrs().get_if<int64_t>("padding_id");
  const Tensor& given = op.input(0).data;
  const std::span<const int64_t> ids = given.read<int64_t>();
  auto& places = op.scratch<std::vector<int64_t>>();
  places.clear();
  uint64_t key = 0;
  for (int64_t place = 0; place < std::ssize(ids); ++place) {
    if (ids[place] == padding) continue;
    places.push_back(place);
    key = mix_bits(key + ids[place]);
  }
  const int64_t count = op.attrs().get<int64_t>("count");
  auto* out = make_output<int64_t>(op, {}, {count});
  const bool gives_samples = op.attrs().get_if<bool>("samples").value_or(false);
  const int64_t width = given.row_size();
  if (places.empty() || (gives_samples && places.front() / width == places.back() / width)) {
    std::fill_n(out, count, gives_samples ? -1 : padding.value_or(0));
    return;
  }
  // Even steps from a random start repeat no place more than they must.
  const uint64_t total = places.size();
  for (int64_t i = 0; i < count; ++i) {
    const int64_t place = places[((key % total) + (i * total / count)) % total];
    out[i] = gives_samples ? place / width : ids[place];
  }
}

constexpr OpDef kDrawIds{
    .name = ops::kDrawIds,
    .traits = kMixesSamples,
    .infer =
        [](ShapeContext& op) {
          array_input(op, 0, DType::kInt64);
          std::ignore = op.attrs().get_if<int64_t>("padding_id");
          std::ignore = op.attrs().get_if<bool>("samples");
          op.add_output(dense(known_shape({op.attrs().get<int64_t>("count")}), DType::kInt64));
        },
    .kernel = draw_ids,
};

constexpr std::array kJoiningOps{&kPlaceSamples, &kOwnSamples, &kDrawIds};

}  // namespace

Family joining_ops() { return kJoiningOps; }

}  // namespace cleave::math
