#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "engine/grow/trace.h"

// Works out which old place each place along a parameter's axis was.
namespace cleave::grow {

struct Axis {
  std::string var;
  int number = 0;

  auto operator<=>(const Axis&) const = default;
};

// The axes of a forward block that run side by side, place for place: a matrix's rows and the
// columns of what it multiplies, or a bias and the columns that it is added to.
class Ties {
 public:
  explicit Ties(const Program& program);

  // The others that it is tied to, the nearest first.
  [[nodiscard]] std::vector<Axis> of(const Axis& axis) const;
  // Whether a matrix product sums over it, so that its places are a layer's inputs.
  [[nodiscard]] bool is_summed(const Axis& axis) const { return summed_.contains(axis); }

 private:
  void add(const Program& program, const Op& op);

  std::map<Axis, std::vector<Axis>> neighbours_;
  std::set<Axis> summed_;
};

// A trace, which need not be complete, and the ties of its program.
struct Side {
  const Trace* trace;
  const Ties* ties;
};

struct Match {
  Ints old_places;  // for each new place; kNowhere if it is new
  // The nearest value beside the axis lacks something that it had.
  bool lost_input = false;
};

// Compares the values beside this axis of a parameter. If they tell nothing, the old places are
// guessed to come first.
Match match(const Axis& axis, const Side& before, const Side& after);

}  // namespace cleave::grow
