#include <algorithm>
#include <cmath>
#include <deque>
#include <vector>

#include "framework/base/error.h"
#include "framework/base/rows.h"
#include "framework/base/simd.h"
#include "framework/ir/grad_builder.h"
#include "framework/ir/structural_ops.h"
#include "framework/runtime/kernel_context.h"
#include "framework/runtime/merge.h"
#include "framework/tables/id_index.h"
#include "operators/structural/structural.h"

namespace cleave {
namespace {

void add_to(std::span<float> to, std::span<const float> from) {
  vectorized([=] {
    for (size_t i = 0; i < from.size(); ++i) to[i] += from[i];
  });
}

// Adds each row of the term to the row of `to` at its position.
void add_rows_at(float* to, std::span<const int64_t> positions, const Value& term) {
  vectorized([=, from = term.data.read<float>().data(), width = term.data.row_size()] {
    for (int64_t i = 0; i < std::ssize(positions); ++i) {
      add_row(to + (positions[i] * width), from + (i * width), width);
    }
  });
}

// The sum of some terms, left to right.
class Adder {
 public:
  void clear() { terms_.clear(); }
  void add(const KernelContext& op, int input) {
    const Value& value = op.input(input);
    if (value.kind == VarKind::kSparseRows) check_value(value, op.input_var(input).type);
    terms_.push_back(&value);
  }

  void write_to(Value& out, const Type& type) {
    if (terms_.empty()) fail("no input has a value");
    if (terms_.size() == 1 && terms_[0]->kind == type.kind) {
      out = *terms_[0];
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
    for (const Value* value : terms_) {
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
    for (const Value* term : terms_) {
      const auto values = term->data.read<int64_t>();
      for (size_t i = 0; i < out.size(); ++i) {
        if (__builtin_add_overflow(out[i], values[i], &out[i])) fail("the sum overflows int64");
      }
    }
  }

  void add_floats(std::span<float> out) const {
    const auto is_dense = [](const Value* term) { return term->kind != VarKind::kSparseRows; };
    std::span<const Value* const> left = terms_;
    if (left.size() > 1 && is_dense(left[0]) && is_dense(left[1])) {
      vectorized([out, a = left[0]->data.read<float>(), b = left[1]->data.read<float>()] {
        for (size_t i = 0; i < out.size(); ++i) out[i] = a[i] + b[i];
      });
      left = left.subspan(2);
    }
    for (const Value* const& term : left) {
      const bool first = &term == terms_.data();
      if (term->kind == VarKind::kSparseRows) {
        if (first) std::ranges::fill(out, 0.0F);
        add_rows_at(out.data(), term->index.read<int64_t>(), *term);
      } else if (first) {
        std::ranges::copy(term->data.read<float>(), out.begin());
      } else {
        add_to(out, term->data.read<float>());
      }
    }
  }

  void unite_rows(Value& out, const Shape& whole) {
    size_t total = 0;
    for (const Value* const& term : terms_) total += term->index.size();
    positions_.resize(total);
    index_.reset(index_.size());
    std::span<int64_t> positions = positions_;
    bool first_is_distinct = false;
    for (const Value* const& term : terms_) {
      const auto ids = term->index.read<int64_t>();
      index_.insert(ids, positions.first(ids.size()));
      positions = positions.subspan(ids.size());
      if (&term == terms_.data()) first_is_distinct = index_.size() == std::ssize(ids);
    }
    std::ranges::copy(index_.ids(), out.index.reset<int64_t>({index_.size()}).begin());
    out.distinct = true;
    const std::span<float> rows = out.data.reset<float>(whole.with_rows(index_.size()));

    // The first term's rows are the result's first rows, so they need no zeros to be added to.
    const auto leading = terms_[0]->data.read<float>();
    if (first_is_distinct) std::ranges::copy(leading, rows.begin());
    std::ranges::fill(rows.subspan(first_is_distinct ? leading.size() : 0), 0.0F);
    positions = positions_;
    for (const Value* const& term : terms_) {
      const size_t count = term->index.size();
      if (&term != terms_.data() || !first_is_distinct) {
        add_rows_at(rows.data(), positions.first(count), *term);
      }
      positions = positions.subspan(count);
    }
  }

  std::vector<const Value*> terms_;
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
          for (int i = 0; i < op.inputs(); ++i) adder.add(op, i);
          adder.write_to(op.output(), op.output_var().type);
        },
};

void run_shares(KernelContext& op) {
  const std::span<float> shares = op.output(1).data.reset<float>({op.inputs()});
  for (int i = 0; i < op.inputs(); ++i) {
    shares[i] = op.input(i).present() ? op.input(i).data.item<float>() : 0;
  }
  const float total = Merger::sum_of(shares);
  if (!std::isfinite(total)) fail("the trainers' weights add up to {}", total);
  op.output(0).data.reset<float>({})[0] = total;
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
      (type.kind != VarKind::kDense || !type.shape.is_static(std::min(1, type.shape.rank())) ||
       type.shape.has_batch())) {
    fail("the inputs must be sparse rows, or dense with rows of a known shape");
  }
  if (type.dtype != DType::kFloat32 && (type.dtype != DType::kInt64 || first == 1)) {
    fail("the inputs must be float32, or int64 without shares");
  }
  for (int i = first; i < op.inputs(); ++i) {
    const bool is_rows_of =
        op.input(i) == Type{VarKind::kSparseRows, DType::kFloat32, type.shape} &&
        type.dtype == DType::kFloat32 && type.shape.is_static();
    if (op.input(i) != type && !is_rows_of) fail("the inputs must have one type");
  }
  if (first == 1 && op.input(0) != dense({op.inputs() - 1})) {
    fail("the shares must be float32[{}]", op.inputs() - 1);
  }
  op.add_output(type);
}

// Rows that come along with dense gradients.
Value written_out(const Value& rows, const Shape& whole) {
  Tensor dense;
  const std::span<float> elements = dense.reset<float>(whole);
  std::ranges::fill(elements, 0.0F);
  add_rows_at(elements.data(), rows.index.read<int64_t>(), rows);
  return dense;
}

void run_merge(KernelContext& op) {
  const Type& type = op.output_var().type;
  const int first = op.attrs().flag("weighted") ? 1 : 0;
  if (first == 1) check_value(op.input(0), op.input_var(0).type);
  Adder present;
  std::vector<const Value*> terms(op.inputs() - first);
  std::deque<Value> dense;
  for (int i = first; i < op.inputs(); ++i) {
    const Value& term = op.input(i);
    if (!term.present()) continue;
    present.add(op, i);
    terms[i - first] =
        term.kind == type.kind ? &term : &dense.emplace_back(written_out(term, type.shape));
  }
  if (type.dtype == DType::kInt64 || std::ranges::count(terms, nullptr) == std::ssize(terms)) {
    return present.write_to(op.output(), type);
  }
  const auto shares = first == 1 ? op.input(0).data.read<float>() : std::span<const float>();
  op.scratch<Merger>().merge(terms, shares, op.output());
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
