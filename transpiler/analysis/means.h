#pragma once

#include <string>

#include "framework/ir/program.h"
#include "transpiler/analysis/batch_flow.h"

namespace cleave {

// The means over the batch from which a value with no batch axis is made.
struct Means {
  Names normalisers;  // distinct
  bool alone = true;  // the samples reach the value in no other way
};

Means means_behind(const BatchFlow& flow, const std::string& name);

}  // namespace cleave
