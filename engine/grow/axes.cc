#include "engine/grow/axes.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <ranges>
#include <unordered_map>

#include "framework/ir/structural_ops.h"

namespace cleave::grow {
namespace {

// The axis of the op's result that this axis of an input becomes, or kNowhere. The caller compares
// their lengths.
int64_t image_of(const Op& op, int input, int axis, const Shape& from, const Shape& to) {
  const int from_the_end = axis + to.rank() - from.rank();
  if (is_matrix_product(op)) {
    if (axis == summed_axis(op, input, from.rank())) return kNowhere;
    return axis < from.rank() - 2 ? from_the_end : to.rank() - 2 + input;
  }
  if (op.type == "transpose") {
    const Ints& order = op.attrs.get<Ints>("axes");
    return std::ranges::find(order, axis) - order.begin();
  }
  if (op.type == ops::kReshape) {
    const auto after = [](const Shape& shape, int own) {
      return std::accumulate(shape.begin() + own + 1, shape.end(), int64_t{1}, std::multiplies());
    };
    for (int own = 0; own < to.rank(); ++own) {
      if (to[own] == from[axis] && after(to, own) == after(from, axis)) return own;
    }
    return kNowhere;
  }
  if (op.type == ops::kLookup) return input == 1 ? axis : kNowhere;
  if (op.type == "reduce_sum" || op.type == "pool") {
    const Ints summed = op.attrs.get_or("axes", Ints{1});
    if (std::ranges::count(summed, axis) > 0) return kNowhere;
    if (to.rank() == from.rank()) return axis;
    return axis - std::ranges::count_if(summed, [&](int64_t other) { return other < axis; });
  }
  if (op.type == ops::kConcat || op.type == "slice" || op.type == "take") {
    return axis == op.attrs.get<int64_t>("axis") ? kNowhere : axis;
  }
  const bool keeps_places = is_elementwise(op) || op.type == "softmax" || op.type == "pad";
  return keeps_places && from_the_end >= 0 ? from_the_end : kNowhere;
}

// The elements at each place along an axis, sorted.
using Slices = std::vector<std::vector<Symbol>>;

Slices slices_of(const Symbols& x, int axis) {
  Slices slices(x.shape[axis]);
  const int64_t stride = x.stride(axis);
  for (int64_t at = 0; at < x.size(); ++at) {
    slices[at / stride % x.shape[axis]].push_back(x.elements[at]);
  }
  for (auto& slice : slices) std::ranges::sort(slice);
  return slices;
}

// A new slice may hold more than its old one, since other axes can grow too. Equal slices keep
// their order.
std::optional<Ints> find_slices(const Slices& before, const Slices& after) {
  std::unordered_map<Symbol, Ints> holders;
  for (const auto& slice : before) holders.try_emplace(slice.back());
  for (int64_t place = 0; place < std::ssize(after); ++place) {
    for (const Symbol symbol : after[place]) {
      if (const auto at = holders.find(symbol); at != holders.end()) at->second.push_back(place);
    }
  }
  Ints old_places(after.size(), kNowhere);
  for (int64_t old = 0; old < std::ssize(before); ++old) {
    const Ints& places = holders.at(before[old].back());
    const auto found = std::ranges::find_if(places, [&](int64_t place) {
      return old_places[place] == kNowhere && std::ranges::includes(after[place], before[old]);
    });
    if (found == places.end()) return std::nullopt;
    old_places[*found] = old;
  }
  return old_places;
}

// Of the values beside an axis that the trace has so far, and that are made from a sample.
std::vector<Slices> slices_beside(const Axis& axis, const Side& side) {
  std::vector<Slices> found;
  for (const Axis& other : side.ties->of(axis)) {
    const Symbols* value = side.trace->find(other.var);
    if (value == nullptr || !side.trace->program().var(other.var).type.shape.has_batch()) continue;
    found.push_back(slices_of(*value, other.number));
  }
  return found;
}

}  // namespace

Ties::Ties(const Program& program) {
  // Backwards, so that a parameter learns of a product that it reaches through other ops.
  for (const Op& op : std::views::reverse(program.ops(kForwardBlock))) {
    if (op.outputs.size() == 1) add(program, op);
  }
}

void Ties::add(const Program& program, const Op& op) {
  const auto shape_of = [&](const std::string& name) { return program.var(name).type.shape; };
  const auto tie = [&](const Axis& a, const Axis& b) {
    const int64_t length = shape_of(a.var)[a.number];
    if (length <= 0 || length != shape_of(b.var)[b.number]) return false;
    neighbours_[a].push_back(b);
    neighbours_[b].push_back(a);
    return true;
  };
  if (is_matrix_product(op)) {
    const Axis left{op.inputs[0], summed_axis(op, 0, shape_of(op.inputs[0]).rank())};
    const Axis right{op.inputs[1], summed_axis(op, 1, shape_of(op.inputs[1]).rank())};
    if (tie(left, right)) summed_.insert({left, right});
  }
  const bool only_moves = op.type == ops::kReshape || op.type == "transpose";
  for (int input = 0; const std::string& name : op.inputs) {
    for (int axis = 0; axis < shape_of(name).rank(); ++axis) {
      const int64_t image = image_of(op, input, axis, shape_of(name), shape_of(op.outputs[0]));
      if (image == kNowhere) continue;
      const Axis result{op.outputs[0], static_cast<int>(image)};
      if (tie({name, axis}, result) && only_moves && is_summed(result))
        summed_.insert({name, axis});
    }
    ++input;
  }
}

std::vector<Axis> Ties::of(const Axis& axis) const {
  std::vector<Axis> found{axis};
  std::set<Axis> seen{axis};
  for (size_t next = 0; next < found.size(); ++next) {
    const auto around = neighbours_.find(found[next]);
    if (around == neighbours_.end()) continue;
    for (const Axis& other : around->second) {
      if (seen.insert(other).second) found.push_back(other);
    }
  }
  found.erase(found.begin());
  return found;
}

Match match(const Axis& axis, const Side& before, const Side& after) {
  const std::vector<Slices> olds = slices_beside(axis, before);
  Match result;
  for (const Slices& slices : slices_beside(axis, after)) {
    for (const Slices& old : olds) {
      if (auto places = find_slices(old, slices)) {
        result.old_places = std::move(*places);
        return result;
      }
      result.lost_input = after.ties->is_summed(axis);
    }
  }
  const auto length = [&](const Side& side) {
    return side.trace->program().var(axis.var).type.shape[axis.number];
  };
  result.old_places.assign(length(after), kNowhere);
  std::iota(result.old_places.begin(),
            result.old_places.begin() + std::min(length(before), length(after)), 0);
  return result;
}

}  // namespace cleave::grow
