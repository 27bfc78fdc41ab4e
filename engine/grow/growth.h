#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>

#include "framework/ir/program.h"
#include "framework/runtime/tensor.h"

// Carries a checkpoint's weights over to a program with more inputs, so that it predicts the same.
namespace cleave::grow {

// Each takes a variable's name.
struct Sources {
  std::function<Tensor(const std::string&)> saved;   // a dense one of the checkpoint
  std::function<Tensor(const std::string&)> live;    // a dense one of the program
  std::function<bool(const std::string&)> has_rows;  // a table of the program
};

struct Growth {
  // The parameters and slots to write. The others are loaded as they were saved, or are left.
  std::map<std::string, Tensor> values;
  // What has become of each parameter that is rearranged or new.
  std::map<std::string, std::string> changes;
};

// Throws, naming the parameters at fault, unless the predictions provably stay as they were, apart
// from what the skipped parameters do to them.
Growth grow(const Program& saved, const Program& program, const std::set<std::string>& skipped,
            const Sources& sources);

}  // namespace cleave::grow
