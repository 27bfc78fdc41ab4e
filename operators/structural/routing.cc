#include <algorithm>
#include <optional>
#include <vector>

#include "framework/base/error.h"
#include "framework/base/simd.h"
#include "framework/ir/structural_ops.h"
#include "framework/runtime/kernel_context.h"
#include "framework/storage/id_index.h"
#include "framework/storage/sharding.h"
#include "operators/rows.h"
#include "operators/structural/structural.h"

namespace cleave {
namespace {

Type id_list() { return dense({kDynamic}, DType::kInt64); }

void expect_id_list(const ShapeContext& op, int input) {
  if (op.input(input) != id_list()) fail("'{}' must be int64[?]", op.input_var(input).name);
}

std::optional<int64_t> optional_int(const Attrs& attrs, std::string_view name) {
  return attrs.has(name) ? std::optional(attrs.get<int64_t>(name)) : std::nullopt;
}

void infer_deduplicate(ShapeContext& op) {
  std::ignore = op.attrs().get<std::string>("table");
  std::ignore = optional_int(op.attrs(), "padding_id");
  if (optional_int(op.attrs(), "num_rows").value_or(1) < 1) fail("num_rows must be at least 1");
  op.add_output(id_list());
  for (int i = 0; i < op.inputs(); ++i) {
    const Type& type = op.input(i);
    if (type.dtype != DType::kInt64 ||
        (type.kind != VarKind::kDense && type.kind != VarKind::kRagged)) {
      fail("ids must be dense or ragged int64");
    }
    op.add_output(type);
  }
}

void run_deduplicate(KernelContext& op) {
  const std::optional<int64_t> padding_id = optional_int(op.attrs(), "padding_id");
  auto& index = op.scratch<IdIndex>();
  index.reset(index.size());
  // Padding takes number 0, so that counting from the next gives it -1 without a branch.
  if (padding_id) index.insert(*padding_id);
  for (int i = 0; i < op.inputs(); ++i) {
    const Value& input = op.input(i);
    const auto ids = input.data.read<int64_t>();
    check_ids(ids, op.attrs().get<std::string>("table"),
              optional_int(op.attrs(), "num_rows").value_or(kDynamic), padding_id);
    Value& out = op.output(i + 1);
    out.index = input.index;
    const std::span<int64_t> positions = out.data.reset<int64_t>(input.data.shape());
    index.insert(ids, positions);
    if (!padding_id) continue;
    for (int64_t& position : positions) --position;
  }
  const auto distinct = index.ids().subspan(padding_id ? 1 : 0);
  std::ranges::copy(distinct, op.output().data.reset<int64_t>({std::ssize(distinct)}).begin());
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
    .max_inputs = 2,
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
          check_value(op.output(), op.output_var().type);
        },
};

// Which part each id of a list goes to, and how many each part gets.
struct Routes {
  std::vector<int32_t> parts;
  std::vector<int64_t> counts;
  std::vector<int64_t*> next_ids;
  std::vector<float*> next_rows;
  std::vector<const float*> next_sources;

  template <typename PartOf>
  void find(std::span<const int64_t> ids, int part_count, PartOf part_of) {
    parts.resize(ids.size());
    vectorized([ids, part_of, to = parts.data()] {
      for (size_t i = 0; i < ids.size(); ++i) to[i] = part_of(ids[i]);
    });
    counts.assign(part_count, 0);
    for (const int32_t part : parts) ++counts[part];
  }

  void find_owners(std::span<const int64_t> ids, int pservers) {
    find(ids, pservers, [pservers](int64_t id) { return owner_of(id, pservers); });
  }
};

// Deals the op's input, which is ids or sparse rows, to its outputs.
void deal(KernelContext& op, Routes& routes) {
  const Value& input = op.input(0);
  const bool sparse = input.kind == VarKind::kSparseRows;
  routes.next_ids.clear();
  routes.next_rows.clear();
  for (int part = 0; part < op.outputs(); ++part) {
    Value& out = op.output(part);
    const int64_t count = routes.counts[part];
    routes.next_ids.push_back((sparse ? out.index : out.data).reset<int64_t>({count}).data());
    if (!sparse) continue;
    routes.next_rows.push_back(out.data.reset<float>(input.data.shape().with_rows(count)).data());
  }
  const std::span<const int32_t> parts = routes.parts;
  const int64_t* id = (sparse ? input.index : input.data).read<int64_t>().data();
  for (const int32_t part : parts) *routes.next_ids[part]++ = *id++;
  if (!sparse) return;
  vectorized([parts, next = routes.next_rows.data(), rows = input.data.read<float>().data(),
              width = input.data.row_size()] {
    for (int64_t i = 0; i < std::ssize(parts); ++i) {
      copy_row(std::exchange(next[parts[i]], next[parts[i]] + width), rows + (i * width), width);
    }
  });
}

void check_part_count(int64_t parts) {
  if (parts < 1 || parts > kLogicalShards) {
    fail("there must be 1 to {} parts, got {}", kLogicalShards, parts);
  }
}

constexpr OpDef kSplitIds{
    .name = ops::kSplitIds,
    .infer =
        [](ShapeContext& op) {
          if (op.input(0).kind != VarKind::kSparseRows) expect_id_list(op, 0);
          const int64_t parts = op.attrs().get<int64_t>("parts");
          check_part_count(parts);
          for (int64_t part = 0; part < parts; ++part) op.add_output(op.input(0));
        },
    .kernel =
        [](KernelContext& op) {
          const Value& input = op.input(0);
          check_value(input, op.input_var(0).type);
          if (op.outputs() == 1) {
            op.output() = input;
            return;
          }
          const Tensor& ids = input.kind == VarKind::kSparseRows ? input.index : input.data;
          auto& routes = op.scratch<Routes>();
          routes.find_owners(ids.read<int64_t>(), op.outputs());
          deal(op, routes);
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
  const auto ids = op.input(0).data.read<int64_t>();
  const int parts = op.inputs() - 1;
  const int64_t width = op.output_var().type.shape[1];
  const auto expect_rows = [&](int part, int64_t count) {
    const Shape& shape = op.input(part + 1).data.shape();
    if (shape != Shape{count, width}) {
      fail("part {} has {} ids, but its rows are {}", part, count, to_string(shape));
    }
  };
  if (parts == 1) {
    expect_rows(0, std::ssize(ids));
    op.output() = op.input(1);
    return;
  }
  auto& routes = op.scratch<Routes>();
  routes.find_owners(ids, parts);
  routes.next_sources.clear();
  for (int part = 0; part < parts; ++part) {
    expect_rows(part, routes.counts[part]);
    routes.next_sources.push_back(op.input(part + 1).data.read<float>().data());
  }
  vectorized([width, owners = std::span(routes.parts), next = routes.next_sources.data(),
              rows = op.output().data.reset<float>({std::ssize(ids), width}).data()] {
    for (int64_t i = 0; i < std::ssize(owners); ++i) {
      copy_row(rows + (i * width), std::exchange(next[owners[i]], next[owners[i]] + width), width);
    }
  });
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
    auto& routes = op.scratch<Routes>();
    routes.find(input.index.read<int64_t>(), op.outputs(), [sizes = rows.data()](int64_t id) {
      int block = 0;
      while (id >= sizes[block]) id -= sizes[block++];
      return block;
    });
    deal(op, routes);
  }
  int64_t first = 0;
  for (int block = 0; block < op.outputs(); first += rows[block++]) {
    if (input.kind == VarKind::kDense) {
      op.output(block).data = input.data.slice_rows(first, rows[block]);
    } else {
      for (int64_t& id : op.output(block).index.write<int64_t>()) id -= first;
    }
  }
}

constexpr OpDef kSplit{.name = ops::kSplit, .infer = infer_split, .kernel = run_split};

}  // namespace

void add_routing_ops(OpRegistry& registry) {
  registry.add(std::array{&kDeduplicate, &kAsSparse, &kSplitIds, &kMergeIds, &kSplit});
}

}  // namespace cleave
