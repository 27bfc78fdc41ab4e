#include "engine/build/probability.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <set>

namespace cleave::nn::detail {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// What is known of a value before it is computed.
struct Facts {
  double low = -kInfinity;
  double high = kInfinity;
  bool from_sigmoid = false;
  bool from_softmax = false;
  bool fed = false;
};

// With the origins of both.
Facts between(double low, double high, const Facts& a, const Facts& b = {}) {
  return {low, high, a.from_sigmoid || b.from_sigmoid, a.from_softmax || b.from_softmax};
}

Facts product(const Facts& a, const Facts& b) {
  const auto times = [](double x, double y) { return x == 0 || y == 0 ? 0 : x * y; };
  const auto [low, high] = std::minmax(
      {times(a.low, b.low), times(a.low, b.high), times(a.high, b.low), times(a.high, b.high)});
  return between(low, high, a, b);
}

Facts scaled(const Facts& x, double factor) { return product(x, {factor, factor}); }

Facts sum(const Facts& a, const Facts& b) { return between(a.low + b.low, a.high + b.high, a, b); }

Facts of_two(const std::string& type, const Facts& a, const Facts& b) {
  if (type == "add") return sum(a, b);
  if (type == "subtract") return sum(a, scaled(b, -1));
  if (type == "mask") return between(std::min(a.low, 0.0), std::max(a.high, 0.0), a);
  if (type == "if_training") return between(std::min(a.low, b.low), std::max(a.high, b.high), a, b);
  if (type == "multiply") return product(a, b);
  if (type == "maximum") return between(std::max(a.low, b.low), std::max(a.high, b.high), a, b);
  if (type == "minimum") return between(std::min(a.low, b.low), std::min(a.high, b.high), a, b);
  if ((type == "divide" || type == "normalize") && b.low >= 0 && b.high > 0) {
    return product(a, between(1 / b.high, b.low == 0 ? kInfinity : 1 / b.low, b));
  }
  return {};
}

class Knowledge {
 public:
  explicit Knowledge(const Program& program) : program_(&program) {
    for (const Op& op : program.ops(kForwardBlock)) {
      if (op.outputs.size() == 1) facts_[op.outputs[0]] = follow(op);
    }
  }

  [[nodiscard]] Facts of(const std::string& name) const {
    const auto at = facts_.find(name);
    return at != facts_.end() ? at->second : Facts{.fed = program_->var(name).role == Role::kInput};
  }

 private:
  [[nodiscard]] Facts follow(const Op& op) const {
    static const std::set<std::string> views{"identity",  "stop_gradient", "reshape",
                                             "transpose", "slice",         "take",
                                             "pick",      "take_along",    "reduce_max"};
    const std::string& type = op.type;
    if (type == "fill") return scaled({1, 1}, op.attrs.get<double>("value"));
    if (type == "constant" && op.attrs.has("values")) {
      const auto [low, high] = std::ranges::minmax(op.attrs.get<Reals>("values"));
      return {low, high};
    }
    if (op.inputs.empty()) return {};
    const Facts x = of(op.inputs[0]);
    if (views.contains(type)) return x;
    if (type == "sigmoid") return {.low = 0, .high = 1, .from_sigmoid = true};
    if (type == "softmax") return {.low = 0, .high = 1, .from_softmax = true};
    if (type == "relu") return of_two("maximum", x, {0, 0});
    if (type == "scale") return scaled(x, op.attrs.get_or("factor", 1.0));
    if (type == "square") return product(x, x);
    if (type == "sqrt" && x.low >= 0) return between(std::sqrt(x.low), std::sqrt(x.high), x);
    if (type == "reduce_sum") return summed(op, x);
    if (type == "concat") return joined(op, x);
    return op.inputs.size() == 2 ? of_two(type, x, of(op.inputs[1])) : Facts{};
  }

  [[nodiscard]] Facts summed(const Op& op, const Facts& x) const {
    double factor = op.attrs.get_or("scale", 1.0);
    for (const int64_t axis : op.attrs.get<Ints>("axes")) {
      const int64_t length = program_->var(op.inputs[0]).type.shape[static_cast<int>(axis)];
      if (length < 0) return {};
      factor *= static_cast<double>(length);
    }
    return scaled(x, factor);
  }

  [[nodiscard]] Facts joined(const Op& op, Facts all) const {
    for (const std::string& input : op.inputs) {
      const Facts part = of(input);
      all = between(std::min(all.low, part.low), std::max(all.high, part.high), all, part);
    }
    return all;
  }

  const Program* program_;
  std::map<std::string, Facts> facts_;
};

Facts facts_of(const Variable& x) { return Knowledge(x.builder().program()).of(x.name()); }

bool varies_from_zero_up(const Facts& x) { return x.low >= 0 && x.low < x.high; }

}  // namespace

bool is_probability(const Variable& x) {
  const Facts facts = facts_of(x);
  return varies_from_zero_up(facts) &&
         (facts.from_sigmoid || facts.from_softmax || facts.high <= 1);
}

bool is_distribution(const Variable& x) {
  const Facts facts = facts_of(x);
  return varies_from_zero_up(facts) && facts.from_softmax && std::isfinite(facts.high);
}

bool is_fed(const Variable& x) { return facts_of(x).fed; }

}  // namespace cleave::nn::detail
