// The ops that `factor` makes: products of gathered rows with a weight, and their gradients.
//
// A column of ids meets the same rows of the weight in every sample, and its ids often recur in a
// batch. Then each distinct row is multiplied once, and the samples share the result. The other
// columns, and the parts that are not gathered, make one plain product.
#include <algorithm>
#include <array>
#include <vector>

#include "framework/base/rows.h"
#include "framework/base/simd.h"
#include "framework/base/thread_pool.h"
#include "operators/math/embedding.h"
#include "operators/math/families.h"
#include "operators/math/fields.h"
#include "operators/math/gemm.h"
#include "operators/math/gemm_panels.h"
#include "operators/math/joined_parts.h"

namespace cleave::math {
namespace {

// So many columns of the weight, by so many distinct rows, stay in cache.
constexpr int64_t kStripe = 64;
constexpr int64_t kGroupRows = 1536;
constexpr int64_t kBand = 128;             // columns of a plain product that one thread takes
constexpr int64_t kLeastCopied = 1 << 13;  // floats that repay a thread's part

// A whole stripe of one row, in registers.
template <int N>
struct Stripe {
  void for_each(auto step) {
#pragma GCC unroll 16
    for (int i = 0; i < kStripe / N; ++i) step(vectors[i], i * N);
  }

  Lanes<N> vectors[kStripe / N];
};

// Calls loop(for_each), in which for_each(step) calls step(lanes, column) for each piece of a
// stripe. The lanes of a whole stripe keep their values, and otherwise the loop runs once for each
// piece.
void with_stripe(int64_t width, auto loop) {
  by_lanes([=](auto lanes) {
    with_lanes<lanes>([=] {
      if (width == kStripe) {
        Stripe<lanes> stripe;
        loop([&](auto step) { stripe.for_each(step); });
      } else {
        for_each_piece(
            width, [=](auto&& piece, int64_t at) { loop([&](auto step) { step(piece, at); }); });
      }
    });
  });
}

int64_t width_of(std::span<const Field> fields) {
  int64_t width = 0;
  for (const Field& field : fields) width += field.width;
  return width;
}

int64_t distinct_rows(std::span<const Field> group) {
  return group.back().first + std::ssize(group.back().positions) - group[0].first;
}

// For each input, the room for the gradient of its rows, or none.
using RowGradients = std::span<const std::span<float>>;

// Both directions of one op's product, and the memory that they keep between runs.
class Product {
 public:
  // The parts come before `weight`.
  static Product& of(KernelContext& op, int weight) {
    auto& product = op.scratch<Product>();
    product.op_ = &op;
    product.fields_.find(op, weight);
    product.w_ = {read(op, weight), shape_of(op, weight)[0], shape_of(op, weight)[1]};
    product.find_groups();
    product.gather_shared();
    return product;
  }

  [[nodiscard]] Shape shape() const { return {fields_.samples(), w_.columns}; }

  void forward(float* out, const Epilogue& epilogue) {
    if (fields_.samples() == 0) return;
    const Result result{out, w_.columns, epilogue};
    Tensor room;
    const Matrix x = plain_rows(room);
    if (fields_.shared().empty()) {
      Tensor weight;
      return multiply(x, plain_weight(0, x.columns, 0, w_.columns, weight), result);
    }
    // Threads that share a stripe each multiply all its distinct rows.
    const int64_t stripes = ceil_div(w_.columns, kStripe);
    const int64_t parts =
        std::clamp<int64_t>(std::min(parallel_threads() / stripes, x.rows / 256), 1, 4);
    parallel_for(stripes * parts, [&](int64_t task, int /*slot*/) {
      const int64_t column = task / parts * kStripe;
      const int64_t first = task % parts * x.rows / parts;
      const int64_t end = ((task % parts) + 1) * x.rows / parts;
      stripe_forward(x.part(first, 0, end - first, x.columns), first, column,
                     result.at(first, column));
    });
  }

  void backward(const float* dy, float* of_weight, RowGradients of_rows) {
    const auto is_trained = [&](const Field& field) { return !of_rows[field.input].empty(); };
    const int64_t step =
        std::ranges::any_of(fields_.unshared(), is_trained) ? width_of(fields_.unshared()) : 0;
    Tensor room;
    Tensor of_unshared(DType::kFloat32, {fields_.samples(), step});
    Tensor of_shared(DType::kFloat32, shared_rows_.shape());
    float* const dx = of_unshared.write<float>().data();
    float* const parts = of_shared.write<float>().data();
    const Matrix x = plain_rows(room);
    const Matrix gradient{dy, x.rows, w_.columns};
    const int64_t weight_tasks = x.columns == 0 ? 0 : ceil_div(w_.columns, kBand);
    const int64_t plain_tasks = weight_tasks + ceil_div(step, kBand);
    parallel_for(plain_tasks + std::ssize(groups_), [&](int64_t task, int /*slot*/) {
      if (task >= plain_tasks)
        return group_backward(groups_[task - plain_tasks], dy, of_weight, parts, of_rows);
      if (task < weight_tasks) return plain_weight_gradient(x, gradient, task * kBand, of_weight);
      const int64_t first = (task - weight_tasks) * kBand;
      Tensor weight;
      multiply(
          gradient,
          plain_weight(first, std::min(kBand, step - first), 0, w_.columns, weight).transposed(),
          {dx + first, step});
    });

    // Fields may have a row in common, so their gradients are added afterwards, in order.
    for_each_share((of_shared.size() + of_unshared.size()) / 16, 16, [&](const RowShare& share) {
      for (int input = 0; input < op_->inputs(); ++input) {
        if (!of_rows[input].empty())
          zero_rows(of_rows[input].data(), op_->input(input).data.rows(),
                    op_->input(input).data.row_size(), share);
      }
      const auto add = [&](const Field& field, const float* from, int64_t from_step) {
        if (of_rows[field.input].empty()) return;
        scatter_rows(of_rows[field.input].data(), field.width, field.positions, from, from_step,
                     share);
      };
      for (const float* next = dx; const Field& field : fields_.unshared()) {
        if (step > 0) add(field, std::exchange(next, next + field.width), step);
      }
      for (const Field& field : fields_.shared())
        add(field, parts + field.first_float, field.width);
    });
  }

 private:
  // A group has some shared fields, which one thread takes together.
  void find_groups() {
    constexpr size_t kMostFields = 6;
    groups_.clear();
    for (std::span<const Field> left = fields_.shared(); !left.empty();) {
      size_t count = 0;
      int64_t rows = 0;
      do {
        rows += std::ssize(left[count++].positions);
      } while (count < std::min(left.size(), kMostFields) &&
               rows + std::ssize(left[count].positions) <= kGroupRows);
      groups_.push_back(left.first(count));
      left = left.subspan(count);
    }
  }

  void gather_shared() {
    const std::span<const Field> shared = fields_.shared();
    const int64_t floats = shared.empty()
                               ? 0
                               : shared.back().first_float +
                                     (std::ssize(shared.back().positions) * shared.back().width);
    float* rows = shared_rows_.reset<float>({floats}).data();
    for (const Field& field : shared) {
      gather_rows(rows + field.first_float, op_->input(field.input).data, field.positions,
                  std::ssize(field.positions), 0);
    }
  }

  // For the samples from `first` on, whose plain columns are `x`.
  void stripe_forward(const Matrix& x, int64_t first, int64_t column, const Result& out) const {
    const int64_t width = std::min(kStripe, w_.columns - column);
    // Together, since the rows of `out` may be so far apart that they share few places in the
    // cache.
    Tensor sums;
    const Result own{sums.reset<float>({x.rows, width}).data(), width};
    Tensor room;
    multiply(x, plain_weight(0, x.columns, column, width, room), own);
    for (const std::span<const Field>& group : groups_) {
      float* products = room.reset<float>({distinct_rows(group), width}).data();
      for (const Field& field : group) {
        multiply(rows_of(field), w_.part(field.weight_row, column, field.width, width),
                 {products + ((field.first - group[0].first) * width), width});
      }
      const Result& to = &group == &groups_.back() ? out : own;
      with_stripe(width, [=, samples = x.rows](auto for_each) {
        for (int64_t sample = 0; sample < samples; ++sample) {
          for_each([=](auto& sum, int64_t at) { sum.load(own.data + (sample * width) + at); });
          for (const Field& field : group) {
            const float* term =
                products + ((field.first - group[0].first + field.places[first + sample]) * width);
            for_each([=](auto& sum, int64_t at) { sum.add(term + at); });
          }
          for_each([row = to.at(sample, 0)](auto& sum, int64_t at) {
            finish(sum, row.epilogue, at);
            sum.store(row.data + at);
          });
        }
      });
    }
  }

  // Adds one stripe of each sample's gradient to those of its distinct rows.
  void add_gradients(std::span<const Field> group, const float* dy, int64_t columns,
                     float* sums) const {
    with_stripe(columns, [=, samples = fields_.samples(), step = w_.columns](auto for_each) {
      for (int64_t sample = 0; sample < samples; ++sample) {
        for_each([=](auto& term, int64_t at) { term.load(dy + (sample * step) + at); });
        for (const Field& field : group) {
          float* row = sums + ((field.first - group[0].first + field.places[sample]) * columns);
          for_each([=](auto sum, int64_t at) {
            sum.add(row + at);
            sum.store(row + at);
          });
        }
      }
    });
  }

  // `parts` gets the gradient of shared_rows_.
  void group_backward(std::span<const Field> group, const float* dy, float* of_weight, float* parts,
                      RowGradients of_rows) const {
    Tensor room;
    for (int64_t column = 0; column < w_.columns; column += kStripe) {
      const int64_t width = std::min(kStripe, w_.columns - column);
      const std::span<float> all = room.reset<float>({distinct_rows(group), width});
      std::ranges::fill(all, 0.0F);
      add_gradients(group, dy + column, width, all.data());
      for (const Field& field : group) {
        const Matrix sums{&all[(field.first - group[0].first) * width], std::ssize(field.positions),
                          width};
        multiply(rows_of(field).transposed(), sums,
                 Result{of_weight, w_.columns}.at(field.weight_row, column));
        if (of_rows[field.input].empty()) continue;
        multiply(sums, w_.part(field.weight_row, column, field.width, width).transposed(),
                 {.data = parts + field.first_float, .row_step = field.width, .adds = column > 0});
      }
    }
  }

  [[nodiscard]] Matrix rows_of(const Field& field) const {
    return {shared_rows_.read<float>().data() + field.first_float, std::ssize(field.positions),
            field.width};
  }

  void for_each_plain(auto visit) const {
    for (const Field& field : fields_.unshared()) visit(field);
    for (const Field& field : fields_.whole()) visit(field);
  }

  [[nodiscard]] int64_t plain_width() const {
    return width_of(fields_.unshared()) + width_of(fields_.whole());
  }

  Matrix plain_rows(Tensor& room) const {
    const int64_t width = plain_width();
    float* const rows = room.reset<float>({fields_.samples(), width}).data();
    parallel_ranges(fields_.samples(), kLeastCopied / (width + 1), [&](int64_t first, int64_t end) {
      float* to = rows + (first * width);
      for (const Field& field : fields_.unshared()) {
        gather_rows(to, op_->input(field.input).data, field.positions.subspan(first, end - first),
                    1, width - field.width);
        to += field.width;
      }
      for (const Field& field : fields_.whole()) {
        const float* from = read(*op_, field.input) + (first * field.width);
        copy_runs(reinterpret_cast<std::byte*>(to), width, reinterpret_cast<const std::byte*>(from),
                  field.width, end - first, field.width, DType::kFloat32);
        to += field.width;
      }
    });
    return {rows, fields_.samples(), width};
  }

  // Whether the plain columns are all columns, in their order.
  [[nodiscard]] bool is_all_plain() const {
    int64_t in_place = 0;
    for_each_plain(
        [&](const Field& field) { in_place += field.weight_row == in_place ? field.width : 0; });
    return in_place == w_.rows;
  }

  // Calls visit(row of the plain weight, row of the whole) for so many rows from `first` on.
  void for_each_plain_row(int64_t first, int64_t count, auto visit) const {
    int64_t start = 0;
    for_each_plain([&](const Field& field) {
      for (int64_t row = std::max(start, first); row < std::min(start + field.width, first + count);
           ++row) {
        visit(row - first, field.weight_row + row - start);
      }
      start += field.width;
    });
  }

  // A part of the rows of the weight that meet the plain columns.
  Matrix plain_weight(int64_t first, int64_t rows, int64_t column, int64_t width,
                      Tensor& room) const {
    if (is_all_plain()) return w_.part(first, column, rows, width);
    float* const to = room.reset<float>({rows, width}).data();
    for_each_plain_row(first, rows, [&](int64_t row, int64_t of_whole) {
      std::copy_n(w_.at(of_whole, column), width, to + (row * width));
    });
    return {to, rows, width};
  }

  void plain_weight_gradient(const Matrix& x, const Matrix& dy, int64_t column,
                             float* of_weight) const {
    const Matrix band = dy.part(0, column, dy.rows, std::min(kBand, dy.columns - column));
    if (is_all_plain()) return multiply(x.transposed(), band, {of_weight + column, dy.columns});
    Tensor room;
    float* const part = room.reset<float>({x.columns, band.columns}).data();
    multiply(x.transposed(), band, {part, band.columns});
    for_each_plain_row(0, x.columns, [&](int64_t row, int64_t of_whole) {
      std::copy_n(part + (row * band.columns), band.columns,
                  of_weight + (of_whole * dy.columns) + column);
    });
  }

  const KernelContext* op_ = nullptr;
  Matrix w_;
  Fields fields_;
  std::vector<std::span<const Field>> groups_;
  Tensor shared_rows_;  // the distinct rows of each shared field
};

// The parts come before `weight`.
int64_t product_width(const ShapeContext& op, int weight) {
  const Shape& shape = float_input(op, weight).shape;
  if (shape.rank() != 2 || !shape.is_static()) fail("the weight must be a matrix of known shape");
  expect_type(op, weight, dense({joined_width(op, weight), shape[1]}));
  return shape[1];
}

void gather_product(KernelContext& op, int weight, const Epilogue& epilogue) {
  Product& product = Product::of(op, weight);
  product.forward(make_output(op, {}, product.shape()), epilogue);
}

// Of the plain product, with the weight at that place from the end.
template <int kFromEnd>
int64_t plain_multiplications(KernelContext& op) {
  const int weight = op.inputs() - kFromEnd;
  return op.input(weight - 1).samples() * op.input(weight).data.size();
}

// (parts..., w) {gathers} -> the parts, side by side, times w.
constexpr OpDef kGatherMatmul{
    .name = "gather_matmul",
    .min_inputs = 2,
    .max_inputs = kAnyNumber,
    .traits = kSharesWork,
    .infer =
        [](ShapeContext& op) {
          op.add_output(dense({kBatch, product_width(op, op.inputs() - 1)}));
        },
    .kernel = [](KernelContext& op) { gather_product(op, op.inputs() - 1, {}); },
    .multiplications = plain_multiplications<1>,
};

// (parts..., w, bias) {gathers, relu?} -> the same plus the bias, through a ReLU if asked.
constexpr OpDef kGatherLinear{
    .name = "gather_linear",
    .min_inputs = 3,
    .max_inputs = kAnyNumber,
    .traits = kSharesWork,
    .infer =
        [](ShapeContext& op) {
          const int64_t width = product_width(op, op.inputs() - 2);
          expect_type(op, op.inputs() - 1, dense({width}));
          std::ignore = op.attrs().flag("relu");
          op.add_output(dense({kBatch, width}));
        },
    .kernel =
        [](KernelContext& op) {
          gather_product(op, op.inputs() - 2,
                         {.bias = read(op, op.inputs() - 1), .relu = op.attrs().flag("relu")});
        },
    .multiplications = plain_multiplications<2>,
};

void infer_gradient(ShapeContext& op) {
  const int weight = op.inputs() - 2;
  expect_type(op, weight + 1, dense({kBatch, product_width(op, weight)}));
  op.add_output(op.input(weight));
  for (int i = 0; i < weight; i += is_gather(op.attrs(), i) ? 2 : 1) {
    if (is_gather(op.attrs(), i) && std::ranges::count(op.attrs().get<Ints>("trained"), i) > 0) {
      op.add_output(op.input(i));
    }
  }
  if (op.outputs().size() != 1 + op.attrs().get<Ints>("trained").size() ||
      !std::ranges::is_sorted(op.attrs().get<Ints>("trained"))) {
    fail("`trained` must list some of `gathers`, in order");
  }
}

void gradient(KernelContext& op) {
  const int weight = op.inputs() - 2;
  Product& product = Product::of(op, weight);
  expect_shape(op, weight + 1, product.shape());
  const Ints& trained = op.attrs().get<Ints>("trained");
  float* of_weight = make_output(op, {}, shape_of(op, weight));
  std::vector<std::span<float>> of_rows(op.inputs());
  for (int output = 1; const int64_t input : trained) {
    of_rows[input] = op.output(output++).data.reset<float>(shape_of(op, static_cast<int>(input)));
  }
  if (product.shape()[0] > 0) {
    product.backward(read(op, weight + 1), of_weight, of_rows);
    return;
  }
  for (int i = 0; i < op.outputs(); ++i) std::ranges::fill(op.output(i).data.write<float>(), 0.0F);
}

// (parts..., w, the product's gradient) {gathers, trained} -> the gradient of w, and then that of
// the rows at each place in `trained`.
constexpr OpDef kGatherMatmulGrad{
    .name = "gather_matmul_grad",
    .min_inputs = 3,
    .max_inputs = kAnyNumber,
    .traits = kSumsBatch | kSharesWork,
    .infer = infer_gradient,
    .kernel = gradient,
    .multiplications =
        [](KernelContext& op) { return plain_multiplications<2>(op) * std::min(op.outputs(), 2); },
};

constexpr std::array kFactoredOps{&kGatherMatmul, &kGatherLinear, &kGatherMatmulGrad};

}  // namespace

Family factored_ops() { return kFactoredOps; }

}  // namespace cleave::math
