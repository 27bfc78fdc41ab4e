#include "operators/math/embedding.h"

#include <algorithm>
#include <array>
#include <bit>
#include <vector>

#include "framework/base/rows.h"
#include "framework/base/simd.h"
#include "framework/base/thread_pool.h"
#include "framework/ir/structural_ops.h"
#include "framework/runtime/variables.h"
#include "framework/tables/id_index.h"
#include "framework/tables/table.h"
#include "operators/math/families.h"

namespace cleave::math {
namespace {

// Checks that the last input has a row for each id of input 1, and returns those ids.
std::span<const int64_t> ids_with_gradient(const KernelContext& op, int64_t width) {
  expect_like(op, 2, op.input(1), appended(shape_of(op, 1), width));
  return op.input(1).data.read<int64_t>();
}

// The output has so many rows, each the sum of those of input 2 that have its position.
void add_up_rows(KernelContext& op, int64_t count, int64_t width,
                 std::span<const int64_t> positions) {
  float* rows = make_output(op, {}, {count, width});
  for_each_share(std::ssize(positions), width, [&](const RowShare& share) {
    zero_rows(rows, count, width, share);
    scatter_rows(rows, width, positions, read(op, 2), width, share);
  });
}

Type lookup_type(const ShapeContext& op) {
  const Type& source = op.input(0);
  if (source.kind != VarKind::kTable) {
    if (!float_input(op, 0).shape.is_static() || source.shape.rank() != 2) {
      fail("'{}' must be a table, or a matrix of known shape", op.input_var(0).name);
    }
    if (op.input_var(0).padding_id()) fail("only a table can have a padding id");
  }
  const Type& ids = array_input(op, 1, DType::kInt64);
  return {.kind = ids.kind, .shape = appended(ids.shape, source.shape[1])};
}

void lookup(KernelContext& op) {
  const Var& var = op.input_var(0);
  const auto ids = op.input(1).data.read<int64_t>();
  check_ids(ids, var);
  float* out = make_output(op, op.input(1), appended(shape_of(op, 1), var.type.shape[1]));
  var.is_table() ? read_table(op, ids, out)
                 : gather_rows(out, op.input(0).data, ids, std::ssize(ids), 0);
}

constexpr OpDef kLookup{
    .name = ops::kLookup,
    .min_inputs = 2,
    .traits = kLinearInFirst,
    .infer = [](ShapeContext& op) { op.add_output(lookup_type(op)); },
    .gradient =
        [](GradBuilder& g) {
          g.add_grad(0, g.emit("lookup_grad", {g.input(0), g.input(1), g.grad()}));
        },
    .kernel = lookup,
};

void lookup_grad(KernelContext& op) {
  struct Scratch {
    IdIndex index;
    std::vector<int64_t> positions;
  };
  auto& [index, positions] = op.scratch<Scratch>();
  const Var& var = op.input_var(0);
  const int64_t width = var.type.shape[1];
  const auto ids = ids_with_gradient(op, width);
  check_ids(ids, var);
  index.restart(var.padding_id());
  positions.resize(ids.size());
  index.find_positions(ids, positions);
  const int64_t count = std::ssize(index.distinct());
  add_up_rows(op, count, width, positions);
  std::ranges::copy(index.distinct(), op.output().index.reset<int64_t>({count}).begin());
  op.output().distinct = true;
}

// (table or matrix, ids, the lookup's gradient) -> sparse rows, in order of first appearance.
constexpr OpDef kLookupGrad{
    .name = "lookup_grad",
    .min_inputs = 3,
    .traits = kSumsBatch,
    .infer =
        [](ShapeContext& op) {
          expect_type(op, 2, lookup_type(op));
          op.add_output({.kind = VarKind::kSparseRows, .shape = op.input(0).shape});
        },
    .kernel = lookup_grad,
};

constexpr OpDef kGather{
    .name = ops::kGather,
    .min_inputs = 2,
    .traits = kLinearInFirst,
    .infer = [](ShapeContext& op) { op.add_output(gathered_type(op, 0, 1)); },
    .gradient =
        [](GradBuilder& g) {
          g.add_grad(0, g.emit("gather_grad", {g.input(0), g.input(1), g.grad()}));
        },
    .kernel =
        [](KernelContext& op) {
          const Tensor& rows = op.input(0).data;
          const auto positions = op.input(1).data.read<int64_t>();
          check_positions(positions, rows.rows());
          float* out = make_output(op, op.input(1), appended(shape_of(op, 1), rows.row_size()));
          gather_rows(out, rows, positions, std::ssize(positions), 0);
        },
};

// (rows, positions, the gather's gradient) -> the gradient of the rows.
constexpr OpDef kGatherGrad{
    .name = "gather_grad",
    .min_inputs = 3,
    .traits = kSumsBatch,
    .infer =
        [](ShapeContext& op) {
          expect_type(op, 2, gathered_type(op, 0, 1));
          op.add_output(op.input(0));
        },
    .kernel =
        [](KernelContext& op) {
          const Shape& shape = shape_of(op, 0);
          const auto positions = ids_with_gradient(op, shape[1]);
          check_positions(positions, shape[0]);
          add_up_rows(op, shape[0], shape[1], positions);
        },
};

constexpr std::array kEmbeddingOps{&kLookup, &kLookupGrad, &kGather, &kGatherGrad};

}  // namespace

Type gathered_type(const ShapeContext& op, int rows, int positions) {
  const Shape& shape = float_input(op, rows).shape;
  if (shape.rank() != 2 || shape.has_batch() || shape[1] < 0) {
    fail("'{}' must be rows of a known width, with no batch axis", op.input_var(rows).name);
  }
  const Type& type = array_input(op, positions, DType::kInt64);
  return {.kind = type.kind, .shape = appended(type.shape, shape[1])};
}

void read_table(const KernelContext& op, std::span<const int64_t> ids, float* out) {
  const Var& var = op.input_var(0);
  const Value& source = op.input(0);
  const int64_t width = var.type.shape[1];
  const std::span<float> rows(out, ids.size() * width);
  if (op.options().training && !op.options().tile_start) {
    source.table->read_for_update(ids, source.column, rows);
  } else {
    const bool zeros = !op.options().training && var.type.shape[0] < 0 && var.trainable();
    source.table->read(ids, source.column,
                       zeros ? Table::Missing::kZeros : Table::Missing::kInitialValue, rows);
  }
  const auto padding = var.padding_id();
  for (int64_t i = 0; padding && i < std::ssize(ids); ++i) {
    if (ids[i] == *padding) zero_row(out + (i * width), width);
  }
}

void check_positions(std::span<const int64_t> positions, int64_t rows) {
  uint64_t highest = 0;  // of the positions plus one, among which a negative one is huge
  vectorized([=, &highest] {
    uint64_t most = 0;
    for (const uint64_t position : positions) most = std::max(most, position + 1);
    highest = most;
  });
  if (std::cmp_greater(highest, rows)) {
    fail("the position {} is outside {} rows", static_cast<int64_t>(highest - 1), rows);
  }
}

void gather_rows(float* to, const Tensor& rows, std::span<const int64_t> positions, int64_t group,
                 int64_t gap) {
  const float* from = rows.read<float>().data();
  const int64_t width = rows.row_size();
  vectorized([=] {
    with_width(width, [=](auto size) {
      float* next = to;
      for (int64_t first = 0; first < std::ssize(positions); first += group) {
        if (first > 0) next += gap;
        for (const int64_t position : positions.subspan(first, group)) {
          if (position >= 0) {
            for_each_element(
                size, [next, row = from + (position * size)](int64_t i) { next[i] = row[i]; });
          } else {
            zero_row(next, size);
          }
          next += size;
        }
      }
    });
  });
}

void for_each_share(int64_t terms, int64_t width, absl::FunctionRef<void(const RowShare&)> work) {
  // Each part reads all positions, which narrow rows do not repay.
  const int64_t wanted = std::min({int64_t{parallel_threads()}, width / 4, terms * width >> 14U});
  const auto parts = static_cast<int64_t>(std::bit_floor<uint64_t>(std::max<int64_t>(wanted, 1)));
  parallel_for(parts, [&](int64_t part, int /*slot*/) { work({part, parts}); });
}

void zero_rows(float* rows, int64_t count, int64_t width, const RowShare& share) {
  const int64_t run = share.parts == 1 ? count : RowShare::kRun;
  for (int64_t first = share.part * run; first < count; first += share.parts * run) {
    std::fill_n(rows + (first * width), std::min(run, count - first) * width, 0.0F);
  }
}

void scatter_rows(float* rows, int64_t width, std::span<const int64_t> positions, const float* from,
                  int64_t step, const RowShare& share) {
  vectorized([=] {
    with_width(width, [=](auto size) {
      share.for_each_own(positions, [=](int64_t i) {
        add_row(rows + (positions[i] * size), from + (i * step), size);
      });
    });
  });
}

Family embedding_ops() { return kEmbeddingOps; }

}  // namespace cleave::math
