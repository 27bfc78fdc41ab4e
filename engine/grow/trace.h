#pragma once

#include <map>
#include <set>
#include <string>
#include <unordered_set>
#include <vector>

#include "engine/grow/symbols.h"

namespace cleave::grow {

// Whether each element of the op's result comes from the same place of its broadcast inputs.
bool is_elementwise(const Op& op);
bool is_matrix_product(const Op& op);
// The axis that a matrix product sums over, of its input 0 or 1.
int summed_axis(const Op& op, int input, int rank);

// A program's forward block, run on symbols as `predict` runs it on numbers. An op that it has no
// rule for is taken to mix all its inputs, which can hide an equality but never makes one up.
class Trace {
 public:
  struct Facts {
    // Tables in which no id has a row.
    std::set<std::string> empty_tables;
    // Matrices whose products are unknowns, whatever they multiply.
    std::set<std::string> replaced;
    // A trace of the same program. Where it has zero before a function that is flat there, such
    // as relu, this one has zero after it: only what a gradient would follow gets through.
    const Trace* gradient_at = nullptr;
  };

  // The program must outlive it. It starts with the inputs. The ids in columns that `before` lacks
  // are taken to have no rows.
  Trace(const Program& program, const Program& before, Facts facts);

  [[nodiscard]] const Program& program() const { return *program_; }
  // Whether the op is a product with a replaced matrix.
  [[nodiscard]] bool ignores_input(const Op& op) const {
    return is_matrix_product(op) && facts_.replaced.contains(op.inputs[1]);
  }
  // Null until it is set or computed.
  [[nodiscard]] const Symbols* find(const std::string& name) const;
  // Gives a dense variable its value, and runs every op that then has its inputs.
  void set(const std::string& name, Symbols value);

 private:
  using Inputs = std::vector<const Symbols*>;

  void feed(const Var& input, const Program& before);
  void run_ready();
  void run(const Op& op, const Inputs& in, Symbols& out);
  void run_elementwise(const Op& op, const Inputs& in, Symbols& out);
  void run_lookup(const Var& table, const Symbols& ids, Symbols& out) const;

  const Program* program_;
  Facts facts_;
  std::map<std::string, Symbols> values_;
  std::unordered_set<Symbol> new_ids_;
  std::vector<const Op*> waiting_;
};

}  // namespace cleave::grow
