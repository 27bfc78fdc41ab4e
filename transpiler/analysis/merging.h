#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "framework/ir/op_def.h"
#include "framework/ir/program.h"
#include "transpiler/analysis/batch_flow.h"

namespace cleave {

// How the trainers' gradients make the gradient of their joined batches.
enum class MergeRule : uint8_t {
  kSum,       // every loss is a plain sum over samples
  kWeighted,  // every batch term has the same normaliser: weigh each trainer by its part of that
  kReduce,    // anything else: add up the batch sums first, and then the gradients
};

// A forward value that a loss is divided by, or one whose samples are counted instead.
struct Normaliser {
  std::string name;
  bool counted = false;
};

struct Merging {
  MergeRule rule = MergeRule::kWeighted;
  Names losses;
  bool joins = false;  // a loss mixes the samples of all trainers
  // Distinct. Their sum is a step's weight, which is 1 if there are none.
  std::vector<Normaliser> normalisers;
  // What the one normaliser of kWeighted adds up, unless it counts. Were some negative, a trainer's
  // part could be 0 although its samples matter.
  std::optional<std::string> sample_weights;
};

Merging find_merging(const Program& source, const BatchFlow& flow, const OpRegistry& registry);

// Appends the ops that give kWeightVar.
void append_weight(Program& program, std::string_view block, const Merging& merging,
                   const OpRegistry& registry);

}  // namespace cleave
