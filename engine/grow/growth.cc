#include "engine/grow/growth.h"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>

#include "engine/build/all_ops.h"
#include "engine/grow/axes.h"
#include "engine/grow/predictions.h"
#include "framework/base/error.h"
#include "framework/ir/verifier.h"
#include "framework/runtime/scope.h"

namespace cleave::grow {
namespace {

using NameSet = std::set<std::string>;

// For each axis of a parameter, the old place of each new one, or kNowhere.
using Placement = std::vector<Ints>;

// For each element, its offset in the old value, or kNowhere.
Ints old_offsets(Placement placement, const Shape& old) {
  for (int axis = 0; axis < old.rank(); ++axis) {
    for (int64_t& place : placement[axis]) {
      if (place != kNowhere) place *= old.elements(axis + 1);
    }
  }
  return spread(placement);
}

bool stays(const Placement& placement) {
  return std::ranges::all_of(placement, [](const Ints& along) {
    return std::ranges::equal(along, std::views::iota(0, static_cast<int>(along.size())));
  });
}

Tensor with_old(Tensor value, const Tensor& old, const Placement& placement) {
  const std::span<const float> from = old.read<float>();
  float* to = value.write<float>().data();
  for (const int64_t offset : old_offsets(placement, old.shape())) {
    if (offset != kNowhere) *to = from[offset];
    ++to;
  }
  return value;
}

// The dense parameters and state that the forward block reads, in that order.
Names dense_reads(const Program& program) {
  Names names;
  for (const Op& op : program.ops(kForwardBlock)) {
    for (const std::string& name : op.inputs) {
      const Var& var = program.var(name);
      if (!var.persistent() || var.is_table() || std::ranges::count(names, name) > 0) continue;
      names.push_back(name);
    }
  }
  return names;
}

// The new program, traced with one choice of the new elements.
struct Attempt {
  Trace trace;
  std::map<std::string, Placement> placements;  // of the old parameters
  Names lost_inputs;
  Names open;  // the parameters with new elements that can start at zero or not
  std::optional<std::string> changed;
};

// Traces both programs on symbols. Each old parameter is laid out by the values beside it, and the
// traces then prove that the predictions are the same, so a wrong layout is never used.
class Planner {
 public:
  Planner(const Program& saved, const Program& program, const NameSet& skipped,
          const Sources& sources)
      : saved_(&saved),
        program_(&program),
        skipped_(&skipped),
        sources_(&sources),
        old_ties_(saved),
        ties_(program),
        before_(saved, saved, {.replaced = skipped}) {
    for (const Var& var : program.vars()) {
      if (var.role != Role::kParameter) continue;
      if (is_old(var)) {
        check_fits(var);
      } else if (!var.is_table()) {
        live_[var.name] = sources.live(var.name);
      } else if (!sources.has_rows(var.name)) {
        empty_tables_.insert(var.name);
      }
    }
    for (const std::string& name : dense_reads(saved)) {
      before_.set(name, unknowns(saved.var(name), old_ties_));
    }
  }

  Growth plan() {
    const Attempt attempt = choose_zeros();
    Growth growth;
    for (const Var& var : program_->vars()) {
      if (var.role != Role::kParameter || skipped_->contains(var.name)) continue;
      if (is_old(var)) {
        if (!var.is_table()) move_old(var, attempt, growth);
      } else if (zeroed_.contains(var.name)) {
        growth.values[var.name] = fresh(var, {}, true);
        growth.changes[var.name] = "new, at zero";
        for (const Var* slot : slots_[var.name]) growth.values[slot->name] = initial(*slot);
      } else {
        growth.changes[var.name] = "new";
      }
    }
    return growth;
  }

 private:
  [[nodiscard]] bool is_old(const Var& var) const {
    return saved_->has_var(var.name) && saved_->var(var.name).role == var.role;
  }
  [[nodiscard]] Shape old_shape(const Var& var) const { return saved_->var(var.name).type.shape; }
  [[nodiscard]] Tensor initial(const Var& var) const {
    return initial_value(var, program_->seed());
  }

  void check_fits(const Var& var) const {
    const Type& old = saved_->var(var.name).type;
    const Shape& shape = var.type.shape;
    if (old == var.type) return;
    if (old == dense(old.shape) && var.type == dense(shape) && old.shape.rank() == shape.rank() &&
        (skipped_->contains(var.name) ||
         std::equal(shape.begin(), shape.end(), old.shape.begin(), std::greater_equal()))) {
      return;
    }
    fail("cannot grow '{}' from {} to {}", var.name, to_string(old), to_string(var.type));
  }

  // A saved variable. A skipped matrix has unknowns only for its first input, so that its product
  // with ones does not depend on how many inputs there are.
  [[nodiscard]] Symbols unknowns(const Var& var, const Ties& ties) const {
    Symbols value(var.type.shape);
    const Symbol name = chain(unknown(var.name), unknown("saved"));
    for (int64_t at = 0; at < value.size(); ++at) value.elements[at] = chain(name, at);
    for (int axis = 0; axis < value.shape.rank() && skipped_->contains(var.name); ++axis) {
      if (!ties.is_summed({var.name, axis})) continue;
      for (int64_t at = 0; at < value.size(); ++at) {
        if (value.place(at, axis) > 0) value.elements[at] = 0;
      }
    }
    return value;
  }

  // The value for the places that are new. An old layer's weights for new inputs are always zero.
  [[nodiscard]] Tensor fresh(const Var& var, Placement placement, bool zeroed) const {
    Tensor value = is_old(var) ? initial(var) : live_.at(var.name);
    const std::span<float> elements = value.write<float>();
    if (zeroed) std::ranges::fill(elements, 0);
    if (zeroed || !is_old(var)) return value;
    for (int axis = 0; Ints& along : placement) {
      if (!ties_.is_summed({var.name, axis++})) std::ranges::fill(along, 0);
    }
    for (int64_t at = 0; const int64_t offset : spread(placement)) {
      if (offset == kNowhere) elements[at] = 0;
      ++at;
    }
    return value;
  }

  // With `probed`, its new elements are unknowns instead, and `gradient_at` is as in Trace::Facts.
  [[nodiscard]] Attempt attempt(const std::string& probed = {},
                                const Trace* gradient_at = nullptr) const {
    Attempt result{Trace(*program_, *saved_, {empty_tables_, *skipped_, gradient_at})};
    for (const std::string& name : dense_reads(*program_)) {
      const Var& var = program_->var(name);
      result.trace.set(name, var.role == Role::kState ? unknowns(var, ties_)
                                                      : lay_out(var, name == probed, result));
    }
    result.changed = changed_prediction(before_, result.trace);
    return result;
  }

  Symbols lay_out(const Var& var, bool is_probed, Attempt& attempt) const {
    Symbols value(var.type.shape);
    Placement placement;
    Ints offsets(value.size(), kNowhere);
    const Symbols* old = is_old(var) ? before_.find(var.name) : nullptr;
    if (is_old(var)) {
      for (int axis = 0; axis < value.shape.rank(); ++axis) {
        Match found = match({var.name, axis}, {&before_, &old_ties_}, {&attempt.trace, &ties_});
        if (skipped_->contains(var.name) && ties_.is_summed({var.name, axis})) {
          std::ranges::fill(found.old_places, kNowhere);
          found.old_places[0] = 0;
        } else if (found.lost_input) {
          attempt.lost_inputs.push_back(var.name);
        }
        placement.push_back(std::move(found.old_places));
      }
      offsets = old_offsets(placement, old_shape(var));
      attempt.placements[var.name] = placement;
    }
    if (std::ranges::count(offsets, kNowhere) > 0) {
      const bool is_skipped = skipped_->contains(var.name);
      const Tensor start = fresh(var, placement, zeroed_.contains(var.name));
      std::ranges::transform(start.read<float>(), value.elements.begin(), exactly);
      if (!is_skipped && std::ranges::count(value.elements, 0) < value.size()) {
        attempt.open.push_back(var.name);
      }
    }
    const Symbol other = unknown(var.name);
    for (int64_t at = 0; at < value.size(); ++at) {
      if (offsets[at] != kNowhere) {
        value.elements[at] = old != nullptr ? old->elements[offsets[at]] : chain(other, at);
      } else if (is_probed) {
        value.elements[at] = chain(other, at);
      }
    }
    return value;
  }

  // Zeroes as few parameters as it can, and of those the last that will do: a branch whose layers
  // are all zero gets no gradient.
  Attempt choose_zeros() {
    Attempt first = attempt();
    if (!first.changed) return first;
    zeroed_ = {first.open.begin(), first.open.end()};
    const Attempt zeros = attempt();
    if (zeros.changed) {
      // A factor that starts at 1 changes nothing as it is.
      std::erase_if(zeroed_, [&](const std::string& name) {
        return program_->var(name).attrs.get<Reals>("init_args") == Reals{1};
      });
      if (attempt().changed) refuse(zeros);
    }
    for (const std::string& name : first.open) {
      if (zeroed_.erase(name) > 0 && attempt().changed) zeroed_.insert(name);
    }
    Attempt chosen = attempt();
    for (const std::string& name : first.open) {
      if (!zeroed_.contains(name) || attempt(name, &chosen.trace).changed) continue;
      fail(
          "cannot grow: '{}' would change the predictions unless it started at zero, and there it "
          "would get no gradient. End its branch with a linear layer",
          name);
    }
    return chosen;
  }

  [[noreturn]] void refuse(const Attempt& attempt) const {
    const std::string change = fmt::format("cannot grow: {} would change", *attempt.changed);
    for (const Var& var : saved_->vars()) {
      if (var.role == Role::kParameter && !program_->has_var(var.name)) {
        fail("{}, since the program lacks '{}'", change, var.name);
      }
    }
    if (!attempt.lost_inputs.empty()) {
      fail("{}, since '{}' no longer gets all the inputs that it was trained on", change,
           attempt.lost_inputs[0]);
    }
    fail("{}, since the program computes it in another way from '{}'", change,
         fmt::join(suspects(), "', '"));
  }

  // The parameters that differ from the saved ones, or all if none does.
  [[nodiscard]] Names suspects() const {
    Names all;
    Names different;
    for (const Var& var : program_->vars()) {
      if (var.role != Role::kParameter) continue;
      all.push_back(var.name);
      if (!is_old(var) || old_shape(var) != var.type.shape) different.push_back(var.name);
    }
    return different.empty() ? all : different;
  }

  void move_old(const Var& var, const Attempt& attempt, Growth& growth) const {
    const auto found = attempt.placements.find(var.name);
    if (found == attempt.placements.end()) return;
    const Placement& placement = found->second;
    if (stays(placement)) return;
    const Shape old = old_shape(var);
    growth.values[var.name] = with_old(fresh(var, placement, zeroed_.contains(var.name)),
                                       sources_->saved(var.name), placement);
    growth.changes[var.name] = old == var.type.shape ? "reordered"
                                                     : fmt::format("from {} to {}", to_string(old),
                                                                   to_string(var.type.shape));
    for (const Var* slot : slots_[var.name]) {
      if (!is_old(*slot) || skipped_->contains(slot->name)) continue;
      if (const auto followed = follow(*slot, var, placement); followed && !stays(*followed)) {
        growth.values[slot->name] =
            with_old(initial(*slot), sources_->saved(slot->name), *followed);
      }
    }
  }

  // A slot has its parameter's axes, or the first of them, or a length of 1 in the place of some.
  [[nodiscard]] std::optional<Placement> follow(const Var& slot, const Var& var,
                                                const Placement& placement) const {
    const Shape& shape = slot.type.shape;
    const Shape old = old_shape(slot);
    if (shape.rank() != old.rank() || shape.rank() > var.type.shape.rank()) return std::nullopt;
    Placement followed;
    for (int axis = 0; axis < shape.rank(); ++axis) {
      if (shape[axis] == var.type.shape[axis] && old[axis] == old_shape(var)[axis]) {
        followed.push_back(placement[axis]);
      } else if (shape[axis] == 1 && old[axis] == 1) {
        followed.push_back({0});
      } else {
        return std::nullopt;
      }
    }
    return followed;
  }

  const Program* saved_;
  const Program* program_;
  mutable std::map<std::string, std::vector<const Var*>> slots_ = slots_by_parameter(*program_);
  const NameSet* skipped_;
  const Sources* sources_;
  Ties old_ties_;
  Ties ties_;
  Trace before_;
  std::map<std::string, Tensor> live_;  // the dense parameters that are new
  NameSet empty_tables_;
  NameSet zeroed_;  // whose new elements all start at zero
};

}  // namespace

Growth grow(const Program& saved, const Program& program, const std::set<std::string>& skipped,
            const Sources& sources) {
  // The traces rely on the shapes, and this program comes from a file.
  verify(saved, all_ops());
  return Planner(saved, program, skipped, sources).plan();
}

}  // namespace cleave::grow
