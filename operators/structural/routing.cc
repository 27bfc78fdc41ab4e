#include <algorithm>
#include <optional>
#include <vector>

#include "framework/base/error.h"
#include "framework/ir/structural_ops.h"
#include "framework/runtime/kernel_context.h"
#include "framework/runtime/routes.h"
#include "framework/runtime/variables.h"
#include "framework/tables/id_index.h"
#include "framework/tables/sharding.h"
#include "operators/structural/structural.h"

namespace cleave {
namespace {

Type id_list() { return dense({kDynamic}, DType::kInt64); }

void expect_id_list(const ShapeContext& op, int input) {
  if (op.input(input) != id_list()) fail("'{}' must be int64[?]", op.input_var(input).name);
}

void check_part_count(int64_t parts) {
  if (parts < 1 || parts > kLogicalShards) {
    fail("there must be 1 to {} parts, got {}", kLogicalShards, parts);
  }
}

// Of the table whose ids the op routes.
uint32_t shards_of(const Attrs& attrs) {
  const auto shards = attrs.get_or<int64_t>("shards", kLogicalShards);
  if (shards < 1 || shards > kLogicalShards ||
      !std::has_single_bit(static_cast<uint64_t>(shards))) {
    fail("a table cannot have {} shards", shards);
  }
  return shards;
}

Routes route(const KernelContext& op, const Tensor& keys, bool by_owner, int parts) {
  return by_owner ? Routes::to_owners(keys.read<int64_t>(), parts)
                  : Routes::by_hash(keys.read<int64_t>(), parts, shards_of(op.attrs()));
}

void infer_deduplicate(ShapeContext& op) {
  std::ignore = op.attrs().get<std::string>("table");
  std::ignore = op.attrs().get_if<int64_t>("padding_id");
  if (op.attrs().get_or<int64_t>("num_rows", 1) < 1) fail("num_rows must be at least 1");
  op.add_output(id_list());
  for (int i = 0; i < op.inputs(); ++i) {
    const Type& type = op.input(i);
    if (type.dtype != DType::kInt64 ||
        (type.kind != VarKind::kDense && type.kind != VarKind::kRagged)) {
      fail("ids must be dense or ragged int64");
    }
    op.add_output(type);
  }
  if (const auto parts = op.attrs().get_if<int64_t>("parts")) {
    check_part_count(*parts);
    op.add_output(id_list());
  }
}

void run_deduplicate(KernelContext& op) {
  const std::optional<int64_t> padding_id = op.attrs().get_if<int64_t>("padding_id");
  auto& index = op.scratch<IdIndex>();
  index.restart(padding_id);
  for (int i = 0; i < op.inputs(); ++i) {
    const Value& input = op.input(i);
    const auto ids = input.data.read<int64_t>();
    check_ids(ids, op.attrs().get<std::string>("table"), op.attrs().get_or("num_rows", kDynamic),
              padding_id);
    Value& out = op.output(i + 1);
    out.index = input.index;
    index.find_positions(ids, out.data.reset<int64_t>(input.data.shape()));
  }
  const auto distinct = index.distinct();
  std::ranges::copy(distinct, op.output().data.reset<int64_t>({std::ssize(distinct)}).begin());
  op.output().distinct = true;
  if (const auto parts = op.attrs().get_if<int64_t>("parts")) {
    Tensor& owners = op.output(op.inputs() + 1).data;
    std::ranges::transform(index.shards(), owners.reset<int64_t>({std::ssize(distinct)}).begin(),
                           [parts = static_cast<int>(*parts)](uint16_t shard) {
                             return owner_of_shard(shard, parts);
                           });
  }
}

constexpr OpDef kDeduplicate{
    .name = ops::kDeduplicate,
    .max_inputs = kAnyNumber,
    .traits = kMixesSamples,
    .infer = infer_deduplicate,
    .kernel = run_deduplicate,
};

constexpr OpDef kAsSparse{
    .name = ops::kAsSparse,
    .min_inputs = 2,
    .infer =
        [](ShapeContext& op) {
          expect_id_list(op, 0);
          const Shape whole(op.attrs().get<Ints>("shape"));
          if (whole.rank() == 0 || op.input(1) != dense(whole.with_rows(kDynamic))) {
            fail("these are not rows of {}", to_string(whole));
          }
          op.add_output({VarKind::kSparseRows, DType::kFloat32, whole});
        },
    .kernel =
        [](KernelContext& op) {
          op.output() = Value::sparse(op.input(0).data, op.input(1).data);
          op.output().distinct = op.input(0).distinct;
          check_value(op.output(), op.output_var().type);
        },
};

// Deals the op's first input, which is ids or sparse rows, to its outputs.
void deal(KernelContext& op, const Routes& routes) {
  for (int output = 0; Value& part : routes.split(op.input(0)))
    op.output(output++) = std::move(part);
}

constexpr OpDef kSplitIds{
    .name = ops::kSplitIds,
    .max_inputs = 2,
    .infer =
        [](ShapeContext& op) {
          if (op.input(0).kind != VarKind::kSparseRows) expect_id_list(op, 0);
          if (op.inputs() == 2) expect_id_list(op, 1);
          const int64_t parts = op.attrs().get<int64_t>("parts");
          check_part_count(parts);
          for (int64_t part = 0; part < parts; ++part) op.add_output(op.input(0));
        },
    .kernel =
        [](KernelContext& op) {
          check_value(op.input(0), op.input_var(0).type);
          const Value& keys = op.input(op.inputs() - 1);
          const Tensor& list = keys.kind == VarKind::kSparseRows ? keys.index : keys.data;
          deal(op, route(op, list, op.inputs() == 2, op.outputs()));
        },
};

void infer_merge_ids(ShapeContext& op) {
  expect_id_list(op, 0);
  check_part_count(op.inputs() - 1);
  const Type& rows = op.input(1);
  if (rows.shape.rank() != 2 || rows != dense({kDynamic, rows.shape[1]}) || rows.shape[1] < 1) {
    fail("the rows must be float32[?, width]");
  }
  for (int i = 2; i < op.inputs(); ++i) {
    if (op.input(i) != rows) fail("all parts must have one type");
  }
  op.add_output(rows);
}

void run_merge_ids(KernelContext& op) {
  std::vector<Tensor> parts(op.inputs() - 1);
  for (int part = 0; part < std::ssize(parts); ++part) parts[part] = op.input(part + 1).data;
  op.output() = route(op, op.input(0).data, op.attrs().flag("by_owner"), op.inputs() - 1)
                    .merge(parts, op.output_var().type.shape[1]);
}

constexpr OpDef kMergeIds{
    .name = ops::kMergeIds,
    .min_inputs = 2,
    .max_inputs = kAnyNumber,
    .infer = infer_merge_ids,
    .kernel = run_merge_ids,
};

void infer_split(ShapeContext& op) {
  Type block = op.input(0);
  const Shape whole = block.shape;
  if ((block.kind != VarKind::kDense && block.kind != VarKind::kSparseRows) || !whole.is_static() ||
      whole.rank() == 0) {
    fail("the input must be dense or sparse rows, with a known shape of one axis or more");
  }
  const Ints& rows = op.attrs().get<Ints>("rows");
  check_part_count(std::ssize(rows));
  int64_t left = whole[0];
  for (const int64_t count : rows) {
    if (count < 1 || count > left) fail("a block cannot have {} of the {} rows left", count, left);
    left -= count;
    block.shape[0] = count;
    op.add_output(block);
  }
  if (left != 0) fail("the blocks leave out {} rows", left);
}

void run_split(KernelContext& op) {
  const Value& input = op.input(0);
  const Ints& rows = op.attrs().get<Ints>("rows");
  check_value(input, op.input_var(0).type);
  if (input.kind == VarKind::kSparseRows) {
    deal(op, Routes::by_rows(input.index.read<int64_t>(), rows));
    return;
  }
  int64_t first = 0;
  for (int block = 0; block < op.outputs(); first += rows[block++]) {
    op.output(block).data = input.data.slice_rows(first, rows[block]);
  }
}

constexpr OpDef kSplit{.name = ops::kSplit, .infer = infer_split, .kernel = run_split};

}  // namespace

void add_routing_ops(OpRegistry& registry) {
  registry.add(std::array{&kDeduplicate, &kAsSparse, &kSplitIds, &kMergeIds, &kSplit});
}

}  // namespace cleave
