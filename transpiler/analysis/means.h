#pragma once

#include <functional>
#include <string>

#include "framework/ir/program.h"
#include "transpiler/analysis/batch_flow.h"

namespace cleave {

// Where the samples reach these values, each once: at a mean, or else at what is not kFinished.
Names terms_behind(const BatchFlow& flow, const Names& results,
                   const std::function<bool(const Op&)>& is_mean);

// The means over the batch from which a value with no batch axis is made.
struct Means {
  Names normalisers;  // distinct
  bool alone = true;  // the samples reach the value in no other way
};

Means means_behind(const BatchFlow& flow, const std::string& name);

}  // namespace cleave
