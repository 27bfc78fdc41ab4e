// Python's operators on a Variable.
#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>

#include "framework/base/error.h"
#include "python/bindings/operands.h"

namespace cleave::python {
namespace {

Variable product(const Operand& a, const Operand& b, nn::Name name) {
  const auto* left = std::get_if<Variable>(&a.value());
  const auto* right = std::get_if<Variable>(&b.value());
  if (left == nullptr || right == nullptr) fail("matmul: a number is multiplied with *");
  return nn::matmul(*left, *right, {.name = name});
}

Variable at_least(const Operand& a, const Operand& b, nn::Name name) {
  return nn::add(nn::greater(a, b), nn::equal(a, b), name);
}

Variable sliced(const Variable& x, int axis, const nb::slice& range) {
  if (range.equal(nb::slice(nb::none(), nb::none(), nb::none()))) return x;
  const int64_t length = x.shape()[axis];
  if (length < 0)
    fail("axis {} of '{}' has no known length, so only : can index it", axis, x.name());
  const auto [start, stop, step, count] = range.compute(length);
  if (count == 0) fail("the slice of axis {} of '{}' is empty", axis, x.name());
  if (step == 1) return std::cmp_equal(count, length) ? x : nn::slice(x, axis, start, stop);
  Ints places(count);
  for (int64_t place = start; int64_t& each : places) each = std::exchange(place, place + step);
  return nn::take(x, axis, places);
}

Variable at_place(const Variable& x, int axis, int64_t place) {
  const Shape shape = x.shape();
  if (shape[axis] < 0)
    fail("axis {} of '{}' has no known length, so only : can index it", axis, x.name());
  if (place < -shape[axis] || place >= shape[axis])
    fail("{} is outside axis {} of '{}', of length {}", place, axis, x.name(), shape[axis]);
  const int64_t start = place < 0 ? place + shape[axis] : place;
  Ints lengths(shape.begin(), shape.end());
  lengths.erase(lengths.begin() + axis);
  return nn::reshape(nn::slice(x, axis, start, start + 1), lengths);
}

Variable indexed(Variable x, nb::handle key) {
  const nb::tuple parts =
      nb::isinstance<nb::tuple>(key) ? nb::borrow<nb::tuple>(key) : nb::make_tuple(key);
  int unnamed = x.shape().rank();
  int ellipses = 0;
  int lists = 0;
  for (const nb::handle part : parts) {
    ellipses += part.is(nb::ellipsis()) ? 1 : 0;
    unnamed -= part.is(nb::ellipsis()) || part.is_none() ? 0 : 1;
    lists += nb::isinstance<nb::list>(part) ? 1 : 0;
  }
  if (unnamed < 0) fail("'{}' has only {} axes to index", x.name(), x.shape().rank());
  if (ellipses > 1 || lists > 1) fail("an index can have one ... and one list");
  for (int axis = 0; const nb::handle part : parts) {
    int64_t place = 0;
    Ints places;
    if (part.is(nb::ellipsis())) {
      axis += unnamed;
    } else if (part.is_none()) {
      x = nn::expand_dims(x, axis++);
    } else if (nb::isinstance<nb::slice>(part)) {
      x = sliced(x, axis++, nb::borrow<nb::slice>(part));
    } else if (nb::isinstance<nb::list>(part) && nb::try_cast(part, places)) {
      x = nn::take(x, axis++, places);
    } else if (!nb::isinstance<nb::bool_>(part) && nb::try_cast(part, place)) {
      x = at_place(x, axis, place);
    } else {
      fail("an index is a number, a slice, a list, None or ...; for a Variable there is nn.gather");
    }
  }
  return x;
}

}  // namespace

Operand to_operand(nb::handle object, const Variable& beside) {
  if (nb::isinstance<Variable>(object)) return nb::cast<Variable>(object);
  // Such as `x * (a == b)`, which would silently be 0.
  if (nb::isinstance<nb::bool_>(object)) {
    fail("the operand of '{}' is a bool; to compare elements, use nn.equal or nn.not_equal",
         beside.name());
  }
  if (nb::isinstance<nb::float_>(object)) return nb::cast<double>(object);
  const Tensor value =
      to_tensor(object, beside.type().dtype, fmt::format("the operand of '{}'", beside.name()));
  if (value.shape().rank() > 0) return nn::constant(beside.builder(), value);
  return value.dtype() == DType::kInt64 ? Operand(value.item<int64_t>()) : value.item<float>();
}

Variable apply(Binary function, nb::handle a, nb::handle b, nn::Name name) {
  const nb::handle variable = nb::isinstance<Variable>(a) ? a : b;
  if (!nb::isinstance<Variable>(variable)) fail("one of the two operands must be a Variable");
  const auto beside = nb::cast<Variable>(variable);
  return beside.builder().atomically([&] {
    const Operand left = to_operand(a, beside);
    return function(left, to_operand(b, beside), name);
  });
}

void bind_variable_operators() {
  auto variable = nb::borrow<nb::class_<Variable>>(nb::type<Variable>());
  const std::tuple<const char*, const char*, Binary> operators[] = {
      {"__add__", "__radd__", nn::add},       {"__sub__", "__rsub__", nn::subtract},
      {"__mul__", "__rmul__", nn::multiply},  {"__truediv__", "__rtruediv__", nn::divide},
      {"__matmul__", "__rmatmul__", product}, {"__gt__", "__lt__", nn::greater},
      {"__ge__", "__le__", at_least}};
  for (const auto& [plain, reflected, function] : operators) {
    variable.def(plain, [function = function](nb::handle_t<Variable> self, nb::handle other) {
      return apply(function, self, other, {});
    });
    variable.def(reflected, [function = function](nb::handle_t<Variable> self, nb::handle other) {
      return apply(function, other, self, {});
    });
  }
  variable.def("__neg__", [](const Variable& self) { return -self; })
      .def("__abs__", [](const Variable& self) { return nn::abs(self); })
      .def("__pow__",
           [](const Variable& self, double exponent) { return nn::power(self, exponent); })
      .def("__getitem__", [](const Variable& self, nb::handle key) {
        return self.builder().atomically([&] { return indexed(self, key); });
      });
  variable.attr("__iter__") = nb::none();
}

}  // namespace cleave::python
