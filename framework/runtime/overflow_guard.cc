#include "framework/runtime/overflow_guard.h"

#include <utility>

#include "framework/base/error.h"
#include "framework/base/magnitude.h"

namespace cleave {
namespace {

std::string describe(const std::string& name) {
  return fmt::format(
      "the update overflows '{}' or its slots: try a lower learning rate, or clipping", name);
}

}  // namespace

void OverflowGuard::note(const Tensor& values) {
  watch_.huge |= values.dtype() == DType::kFloat32 &&
                 largest_magnitude(values.read<float>()) >= UpdateWatch::kHuge;
}

void OverflowGuard::survey(const Scope& scope) {
  for (const Var& var : scope.program().vars()) {
    if (var.persistent() && !var.is_table()) note(scope.at(var.name).data);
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
