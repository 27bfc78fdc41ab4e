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

// Calls loop(width), with a constant for a whole stripe.
void with_stripe(int64_t width, auto loop) {
  vectorized(
      [=] { width == kStripe ? loop(std::integral_constant<int64_t, kStripe>{}) : loop(width); });
}

// Calls visit(some shared fields, their distinct rows, first column, columns).
void for_each_group(std::span<const Field> fields, int64_t columns, auto visit) {
  for (int64_t column = 0; column < columns; column += kStripe) {
    for (std::span<const Field> left = fields; !left.empty();) {
      size_t count = 0;
      int64_t rows = 0;
      do {
        rows += std::ssize(left[count++].positions);
      } while (count < left.size() && rows + std::ssize(left[count].positions) <= kGroupRows);
      visit(left.first(count), rows, column, std::min(kStripe, columns - column));
      left = left.subspan(count);
    }
  }
}

int64_t width_of(std::span<const Field> fields) {
  int64_t width = 0;
  for (const Field& field : fields) width += field.width;
  return width;
}

// Both directions of one op's product, and the memory that they keep between runs.
class Product {
 public:
  // The parts come before `weight`.
  static Product& of(KernelContext& op, int weight) {
    auto& product = op.scratch<Product>();
    product.op_ = &op;
    product.fields_.find(op, weight);
    product.w_ = {read(op, weight), shape_of(op, weight)[0], shape_of(op, weight)[1]};
    return product;
  }

  [[nodiscard]] Shape shape() const { return {fields_.samples(), w_.columns}; }

  void forward(float* out, const Epilogue& epilogue) {
    if (fields_.samples() == 0) return;
    const std::span<const Field> shared = fields_.shared();
    multiply(plain_rows(), plain_weight(), out, panels_, shared.empty() ? epilogue : Epilogue());
    for_each_group(
        shared, w_.columns, [&](auto group, int64_t rows, int64_t column, int64_t width) {
          lay_out(group, rows, width);
          for (size_t i = 0; const Field& field : group) {
            multiply(rows_of(field), w_.part(field.weight_row, column, field.width, width),
                     stripes_[i++].rows, panels_);
          }
          add_products(out, column, width, &group.back() == &shared.back() ? epilogue : Epilogue());
        });
  }

  // `of_rows` says where the gradient of an input's rows is added, or gives null.
  void backward(const float* dy, float* of_weight, auto of_rows) {
    if (fields_.samples() == 0) return;
    plain_backward({dy, fields_.samples(), w_.columns}, of_weight, of_rows);
    for_each_group(
        fields_.shared(), w_.columns, [&](auto group, int64_t rows, int64_t column, int64_t width) {
          std::ranges::fill(lay_out(group, rows, width), 0.0F);
          add_gradients(dy + column, width);
          for (size_t i = 0; const Field& field : group) {
            const Matrix sums{stripes_[i++].rows, std::ssize(field.positions), width};
            float* part = part_.reset<float>({std::max(width, sums.rows), field.width}).data();
            multiply(rows_of(field).transposed(), sums, part, panels_);
            for (int64_t row = 0; row < field.width; ++row) {
              std::copy_n(part + (row * width), width,
                          of_weight + ((field.weight_row + row) * w_.columns) + column);
            }
            if (of_rows(field.input) == nullptr) continue;
            multiply(sums, w_.part(field.weight_row, column, field.width, width).transposed(), part,
                     panels_);
            scatter_rows(of_rows(field.input), field.width, field.positions, part, field.width);
          }
        });
  }

 private:
  // Some columns of the product, or of its gradient, for each distinct row of a field.
  struct Stripe {
    float* rows;
    const int32_t* places;
  };

  std::span<float> lay_out(std::span<const Field> group, int64_t rows, int64_t width) {
    const std::span<float> all = shared_.reset<float>({rows, width});
    stripes_.clear();
    for (float* next = all.data(); const Field& field : group) {
      stripes_.push_back({next, field.places});
      next += field.positions.size() * width;
    }
    return all;
  }

  void add_products(float* out, int64_t column, int64_t columns, const Epilogue& epilogue) const {
    with_stripe(columns, [=, stripes = std::span(stripes_), samples = fields_.samples(),
                          step = w_.columns](auto width) {
      for (int64_t sample = 0; sample < samples; ++sample) {
        float* row = out + (sample * step) + column;
        alignas(64) std::array<float, kStripe> sums;
        copy_row(sums.data(), row, width);
        for (const Stripe& stripe : stripes) {
          add_row(sums.data(), stripe.rows + (stripe.places[sample] * width), width);
        }
        finish_row(sums.data(), width, epilogue, row, 0, column);
      }
    });
  }

  void add_gradients(const float* dy, int64_t columns) const {
    with_stripe(columns, [=, stripes = std::span(stripes_), samples = fields_.samples(),
                          step = w_.columns](auto width) {
      for (int64_t sample = 0; sample < samples; ++sample) {
        alignas(64) std::array<float, kStripe> row;
        copy_row(row.data(), dy + (sample * step), width);
        for (const Stripe& stripe : stripes) {
          add_row(stripe.rows + (stripe.places[sample] * width), row.data(), width);
        }
      }
    });
  }

  // Valid until the next call, or that of plain_rows.
  Matrix rows_of(const Field& field) {
    const int64_t count = std::ssize(field.positions);
    float* rows = rows_.reset<float>({count, field.width}).data();
    gather_rows(rows, op_->input(field.input).data, field.positions, count, 0);
    return {rows, count, field.width};
  }

  void for_each_plain(auto visit) const {
    for (const Field& field : fields_.unshared()) visit(field);
    for (const Field& field : fields_.whole()) visit(field);
  }

  [[nodiscard]] int64_t plain_width() const {
    return width_of(fields_.unshared()) + width_of(fields_.whole());
  }

  Matrix plain_rows() {
    const int64_t samples = fields_.samples();
    const int64_t width = plain_width();
    float* const rows = rows_.reset<float>({samples, width}).data();
    float* to = rows;
    for (const Field& field : fields_.unshared()) {
      gather_rows(to, op_->input(field.input).data, field.positions, 1, width - field.width);
      to += field.width;
    }
    for (const Field& field : fields_.whole()) {
      const float* from = read(*op_, field.input);
      for (int64_t sample = 0; sample < samples; ++sample) {
        copy_row(to + (sample * width), from + (sample * field.width), field.width);
      }
      to += field.width;
    }
    return {rows, samples, width};
  }

  Matrix plain_weight() {
    float* const rows = weight_.reset<float>({plain_width(), w_.columns}).data();
    float* to = rows;
    for_each_plain([&](const Field& field) {
      to = std::copy_n(w_.at(field.weight_row, 0), field.width * w_.columns, to);
    });
    return {rows, plain_width(), w_.columns};
  }

  void plain_backward(const Matrix& dy, float* of_weight, auto of_rows) {
    float* part = weight_.reset<float>({plain_width(), w_.columns}).data();
    multiply(plain_rows().transposed(), dy, part, panels_);
    for_each_plain([&](const Field& field) {
      std::copy_n(part, field.width * w_.columns, of_weight + (field.weight_row * w_.columns));
      part += field.width * w_.columns;
    });

    const int64_t width = width_of(fields_.unshared());
    float* dx = rows_.reset<float>({dy.rows, width}).data();
    multiply(dy, plain_weight().part(0, 0, width, w_.columns).transposed(), dx, panels_);
    for (const Field& field : fields_.unshared()) {
      float* rows = of_rows(field.input);
      if (rows != nullptr) scatter_rows(rows, field.width, field.positions, dx, width);
      dx += field.width;
    }
  }

  const KernelContext* op_ = nullptr;
  Matrix w_;
  Fields fields_;
  std::vector<Stripe> stripes_;  // of a group
  Tensor shared_;                // what they point to
  Tensor rows_;
  Tensor weight_;
  Tensor part_;
  Tensor panels_;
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

// (parts..., w) {gathers} -> the parts, side by side, times w.
constexpr OpDef kGatherMatmul{
    .name = "gather_matmul",
    .min_inputs = 2,
    .max_inputs = kAnyNumber,
    .infer =
        [](ShapeContext& op) {
          op.add_output(dense({kBatch, product_width(op, op.inputs() - 1)}));
        },
    .kernel = [](KernelContext& op) { gather_product(op, op.inputs() - 1, {}); },
};

// (parts..., w, bias) {gathers, relu?} -> the same plus the bias, through a ReLU if asked.
constexpr OpDef kGatherLinear{
    .name = "gather_linear",
    .min_inputs = 3,
    .max_inputs = kAnyNumber,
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
  float* of_weight = make_zeros(op, {}, shape_of(op, weight));
  for (int output = 1; const int64_t input : trained) {
    const Shape& shape = shape_of(op, static_cast<int>(input));
    std::ranges::fill(op.output(output++).data.reset<float>(shape), 0.0F);
  }
  product.backward(read(op, weight + 1), of_weight, [&](int input) -> float* {
    const auto place = std::ranges::find(trained, input);
    if (place == trained.end()) return nullptr;
    return op.output(static_cast<int>(1 + (place - trained.begin()))).data.write<float>().data();
  });
}

// (parts..., w, the product's gradient) {gathers, trained} -> the gradient of w, and then that of
// the rows at each place in `trained`.
constexpr OpDef kGatherMatmulGrad{
    .name = "gather_matmul_grad",
    .min_inputs = 3,
    .max_inputs = kAnyNumber,
    .traits = kSumsBatch,
    .infer = infer_gradient,
    .kernel = gradient,
};

constexpr std::array kFactoredOps{&kGatherMatmul, &kGatherLinear, &kGatherMatmulGrad};

}  // namespace

Family factored_ops() { return kFactoredOps; }

}  // namespace cleave::math
