#include "framework/runtime/overflow_guard.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "framework/base/error.h"
#include "framework/base/magnitude.h"

namespace cleave {

OverflowGuard::OverflowGuard(const Scope& scope) {
  for (const Var& var : scope.program().vars()) {
    if (!var.is_float16()) continue;
    float16_tables_.push_back(var.name);
    for (const double scale : var.attrs.get<Reals>("init_args"))
      watch_.huge |= std::abs(scale) >= UpdateWatch::kHugeFactorOfFloat16;
  }
  survey(scope);
}

std::string OverflowGuard::describe(const std::string& name) const {
  const bool is_float16 = std::ranges::count(float16_tables_, name) > 0;
  return fmt::format(
      "the update overflows '{}'{} or its slots: try a lower learning rate, or clipping", name,
      is_float16 ? ", whose float16 ends at 65504," : "");
}

void OverflowGuard::note(const Var& var, const Tensor& values) {
  float huge = var.is_float16() ? UpdateWatch::kHugeFloat16 : UpdateWatch::kHuge;
  if (var.attrs.flag("rate") && !float16_tables_.empty()) huge = UpdateWatch::kHugeFactorOfFloat16;
  watch_.huge |=
      values.dtype() == DType::kFloat32 && largest_magnitude(values.read<float>()) >= huge;
}

void OverflowGuard::survey(const Scope& scope) {
  for (const Var& var : scope.program().vars()) {
    if (var.persistent() && !var.is_table()) note(var, scope.at(var.name).data);
  }
}

std::string OverflowGuard::try_out(Scope& scope, const std::function<void()>& update) {
  // Tensors are copied when they are written, so this keeps all but the tables' rows.
  std::vector<Value> values = scope.values_;
  const UpdateWatch before = std::exchange(watch_, {.trial = true});
  const auto put_back = [&] {
    scope.values_ = std::move(values);
    return std::exchange(watch_, before).overflow;
  };
  try {
    update();
  } catch (...) {
    put_back();
    throw;
  }
  const std::string name = put_back();
  return name.empty() ? "" : describe(name);
}

void OverflowGuard::check() const {
  if (!watch_.trial && !watch_.overflow.empty()) throw Error(describe(watch_.overflow));
}

}  // namespace cleave
