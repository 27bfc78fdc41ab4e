#include <algorithm>
#include <cmath>
#include <vector>

#include "framework/base/error.h"
#include "framework/base/rows.h"
#include "framework/base/simd.h"
#include "framework/ir/grad_builder.h"
#include "framework/ir/structural_ops.h"
#include "framework/runtime/kernel_context.h"
#include "framework/tables/id_index.h"
#include "operators/structural/structural.h"

namespace cleave {
namespace {

struct Term {
  const Value* value;
  float factor;
};

void set_scaled(std::span<float> to, std::span<const float> from, float factor) {
  vectorized([=] {
    for (size_t i = 0; i < from.size(); ++i) to[i] = factor * from[i];
  });
}

void add_scaled(std::span<float> to, std::span<const float> from, float factor) {
  vectorized([=] {
    for (size_t i = 0; i < from.size(); ++i) to[i] += factor * from[i];
  });
}

// Adds each row of the term to the row of `to` at its position.
void add_rows_at(float* to, std::span<const int64_t> positions, const Term& term) {
  const float* rows = term.value->data.read<float>().data();
  const int64_t width = term.value->data.row_size();
  vectorized([=, factor = term.factor] {
    const float* from = rows;
    for (const int64_t position : positions) {
      float* row = to + (position * width);
      for_each_piece(width, [=](auto&& piece, int64_t at) {
        piece.load(from + at);
        piece.v *= factor;
        piece.add(row + at);
        piece.store(row + at);
      });
      from += width;
    }
  });
}

// The sum of factor * value over some terms, left to right.
class Adder {
 public:
  void clear() { terms_.clear(); }
  void add(const KernelContext& op, int input, float factor) {
    const Value& value = op.input(input);
    if (value.kind == VarKind::kSparseRows) check_value(value, op.input_var(input).type);
    terms_.push_back({&value, factor});
  }

  void write_to(Value& out, const Type& type) {
    if (terms_.empty()) fail("no input has a value");
    if (terms_.size() == 1 && terms_[0].factor == 1 && terms_[0].value->kind == type.kind) {
      out = *terms_[0].value;
    } else if (type.kind == VarKind::kSparseRows) {
      unite_rows(out, type.shape);
    } else if (type.dtype == DType::kInt64) {
      add_integers(out.data.reset<int64_t>(common_shape(out)));
    } else {
      add_floats(out.data.reset<float>(common_shape(out)));
    }
  }

 private:
  // Of the terms that are not sparse. `out` gets their offsets, if they have any.
  Shape common_shape(Value& out) const {
    const Value* first = nullptr;
    for (const auto& [value, factor] : terms_) {
      if (value->kind == VarKind::kSparseRows) continue;
      if (first == nullptr) first = value;
      if (value->data.shape() != first->data.shape()) {
        fail("cannot add {} and {}", to_string(first->data.shape()),
             to_string(value->data.shape()));
      }
      if (value->kind == VarKind::kRagged &&
          !std::ranges::equal(value->index.read<int64_t>(), first->index.read<int64_t>())) {
        fail("the lists have different lengths");
      }
    }
    if (first == nullptr) fail("a dense result needs a dense input");
    out.index = first->index;
    return first->data.shape();
  }

  void add_integers(std::span<int64_t> out) const {
    std::ranges::fill(out, 0);
    for (const Term& term : terms_) {
      const auto values = term.value->data.read<int64_t>();
      for (size_t i = 0; i < out.size(); ++i) {
        if (__builtin_add_overflow(out[i], values[i], &out[i])) fail("the sum overflows int64");
      }
    }
  }

  void add_floats(std::span<float> out) const {
    const auto is_dense = [](const Term& term) { return term.value->kind != VarKind::kSparseRows; };
    std::span<const Term> left = terms_;
    if (left.size() > 1 && is_dense(left[0]) && is_dense(left[1])) {
      vectorized([out, a = left[0].value->data.read<float>(), of_a = left[0].factor,
                  b = left[1].value->data.read<float>(), of_b = left[1].factor] {
        for (size_t i = 0; i < out.size(); ++i) out[i] = (of_a * a[i]) + (of_b * b[i]);
      });
      left = left.subspan(2);
    }
    for (const Term& term : left) {
      const bool first = &term == terms_.data();
      if (term.value->kind == VarKind::kSparseRows) {
        if (first) std::ranges::fill(out, 0.0F);
        add_rows_at(out.data(), term.value->index.read<int64_t>(), term);
      } else {
        (first ? set_scaled : add_scaled)(out, term.value->data.read<float>(), term.factor);
      }
    }
  }

  void unite_rows(Value& out, const Shape& whole) {
    size_t total = 0;
    for (const Term& term : terms_) total += term.value->index.size();
    positions_.resize(total);
    index_.reset(index_.size());
    std::span<int64_t> positions = positions_;
    bool first_is_distinct = false;
    for (const Term& term : terms_) {
      const auto ids = term.value->index.read<int64_t>();
      index_.insert(ids, positions.first(ids.size()));
      positions = positions.subspan(ids.size());
      if (&term == terms_.data()) first_is_distinct = index_.size() == std::ssize(ids);
    }
    std::ranges::copy(index_.ids(), out.index.reset<int64_t>({index_.size()}).begin());
    out.distinct = true;
    const std::span<float> rows = out.data.reset<float>(whole.with_rows(index_.size()));

    // The first term's rows are the result's first rows, so they need no zeros to be added to.
    const auto leading = terms_[0].value->data.read<float>();
    if (first_is_distinct) set_scaled(rows, leading, terms_[0].factor);
    std::ranges::fill(rows.subspan(first_is_distinct ? leading.size() : 0), 0.0F);
    positions = positions_;
    for (const Term& term : terms_) {
      const size_t count = term.value->index.size();
      if (&term != terms_.data() || !first_is_distinct) {
        add_rows_at(rows.data(), positions.first(count), term);
      }
      positions = positions.subspan(count);
    }
  }

  std::vector<Term> terms_;
  IdIndex index_;
  std::vector<int64_t> positions_;
};

void infer_sum(ShapeContext& op) {
  Type result = op.input(0);
  if (result.kind == VarKind::kTable) fail("a table can only be read with lookup");
  if (result.dtype != DType::kFloat32 && result.dtype != DType::kInt64) {
    fail("the inputs must be float32 or int64");
  }
  const auto can_mix = [](const Type& type) {
    return (type.kind == VarKind::kDense || type.kind == VarKind::kSparseRows) &&
           type.shape.is_static();
  };
  for (int i = 1; i < op.inputs(); ++i) {
    const Type& type = op.input(i);
    if (type == result) continue;
    if (type.dtype != result.dtype || type.shape != result.shape || !can_mix(type) ||
        !can_mix(result)) {
      fail("the inputs must have one type");
    }
    result.kind = VarKind::kDense;
  }
  op.add_output(result);
}

constexpr OpDef kSum{
    .name = ops::kSum,
    .max_inputs = kAnyNumber,
    .traits = kLinear | kRowWise,
    .infer = infer_sum,
    .gradient =
        [](GradBuilder& g) {
          for (int i = 0; i < g.inputs(); ++i) g.add_grad(i, g.grad());
        },
    .kernel =
        [](KernelContext& op) {
          auto& adder = op.scratch<Adder>();
          adder.clear();
          for (int i = 0; i < op.inputs(); ++i) adder.add(op, i, 1);
          adder.write_to(op.output(), op.output_var().type);
        },
};

void run_shares(KernelContext& op) {
  const auto part = [&](int i) -> double {
    return op.input(i).present() ? op.input(i).data.item<float>() : 0;
  };
  double total = 0;
  for (int i = 0; i < op.inputs(); ++i) total += part(i);
  const auto rounded = static_cast<float>(total);
  if (!std::isfinite(rounded)) fail("the trainers' weights add up to {}", rounded);
  op.output(0).data.reset<float>({})[0] = rounded;
  const std::span<float> shares = op.output(1).data.reset<float>({op.inputs()});
  for (int i = 0; i < op.inputs(); ++i) {
    shares[i] = rounded == 0 ? 0 : static_cast<float>(part(i) / total);
  }
}

constexpr OpDef kShares{
    .name = ops::kShares,
    .max_inputs = kAnyNumber,
    .traits = kTakesAbsent,
    .infer =
        [](ShapeContext& op) {
          for (int i = 0; i < op.inputs(); ++i) expect_scalar(op, i, DType::kFloat32);
          op.add_output(dense({}));
          op.add_output(dense({op.inputs()}));
        },
    .kernel = run_shares,
};

void infer_merge(ShapeContext& op) {
  const int first = op.attrs().flag("weighted") ? 1 : 0;
  if (op.inputs() == first) fail("there is nothing to merge");
  const Type& type = op.input(first);
  if (type.kind != VarKind::kSparseRows &&
      (type.kind != VarKind::kDense || !type.shape.is_static())) {
    fail("the inputs must be sparse rows, or dense with a known shape");
  }
  if (type.dtype != DType::kFloat32 && (type.dtype != DType::kInt64 || first == 1)) {
    fail("the inputs must be float32, or int64 without shares");
  }
  for (int i = first; i < op.inputs(); ++i) {
    const bool is_rows_of =
        op.input(i) == Type{VarKind::kSparseRows, DType::kFloat32, type.shape} &&
        type.dtype == DType::kFloat32;
    if (op.input(i) != type && !is_rows_of) fail("the inputs must have one type");
  }
  if (first == 1 && op.input(0) != dense({op.inputs() - 1})) {
    fail("the shares must be float32[{}]", op.inputs() - 1);
  }
  op.add_output(type);
}

void run_merge(KernelContext& op) {
  const int first = op.attrs().flag("weighted") ? 1 : 0;
  if (first == 1) check_value(op.input(0), op.input_var(0).type);
  auto& adder = op.scratch<Adder>();
  adder.clear();
  for (int i = first; i < op.inputs(); ++i) {
    if (!op.input(i).present()) continue;
    adder.add(op, i, first == 1 ? op.input(0).data.read<float>()[i - 1] : 1);
  }
  adder.write_to(op.output(), op.output_var().type);
}

constexpr OpDef kMerge{
    .name = ops::kMerge,
    .max_inputs = kAnyNumber,
    .traits = kTakesAbsent,
    .infer = infer_merge,
    .kernel = run_merge,
};

}  // namespace

void add_merging_ops(OpRegistry& registry) { registry.add(std::array{&kSum, &kShares, &kMerge}); }

}  // namespace cleave
