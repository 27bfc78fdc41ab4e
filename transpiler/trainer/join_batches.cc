#include <algorithm>
#include <map>
#include <set>

#include "framework/ir/prune.h"
#include "framework/ir/roles.h"
#include "framework/ir/structural_ops.h"
#include "transpiler/trainer/passes.h"

namespace cleave::trainer_passes {
namespace {

// Each trainer derives its own samples' part of every gradient, also of what all of them compute
// from the totals. The gradient of a sum over the trainers is then the sum of those parts.
class Joiner {
 public:
  Joiner(Program& program, const Target& trainer) : program_(&program), trainer_(trainer) {}

  void rewrite(std::vector<Op> forward) {
    // In order of the totals that they wait for, so that layers side by side share a round trip.
    std::map<std::string, int> rounds_before;
    std::map<int, std::vector<Op>> stages;
    std::map<int, Names> sums;
    for (Op& op : forward) {
      int stage = 0;
      for (const std::string& input : op.inputs) stage = std::max(stage, rounds_before[input]);
      for (const std::string& sum : trainer_->flow.summarize(totals_read_by(op)).sums) {
        if (std::ranges::count(sums[rounds_before[sum]], sum) == 0)
          sums[rounds_before[sum]].push_back(sum);
        stage = std::max(stage, rounds_before[sum] + 1);
      }
      for (const std::string& output : op.outputs) rounds_before[output] = stage;
      stages[stage].push_back(std::move(op));
    }
    for (auto& [stage, ops] : stages) {
      for (Op& op : ops) join(std::move(op));
      if (!sums[stage].empty()) add_up(sums[stage]);
    }
  }

 private:
  [[nodiscard]] Names totals_read_by(const Op& op) const {
    Names totals;
    if (!trainer_->flow.mixes_samples(op) || !trainer_->flow.can_join(op)) return totals;
    std::ranges::copy_if(op.inputs, std::back_inserter(totals), [&](const std::string& name) {
      return trainer_->flow.of(name) == Flow::kBatchSum ||
             trainer_->flow.of(name) == Flow::kFinished;
    });
    return totals;
  }

  std::string emit(std::string_view type, Names inputs, Attrs attrs = {}) {
    std::string name = program_->unique_name("@JOINING");
    append({std::string(type), std::move(inputs), {name}, std::move(attrs)});
    return name;
  }

  void append(Op op) { trainer_.append(*program_, kComputeBlock, std::move(op)); }

  [[nodiscard]] Shape shape_of(const std::string& name) const {
    return program_->var(name).type.shape;
  }

  std::string all_reduce(const std::string& own) {
    // A batch that is bad from the start fails before the others count on it.
    if (program_->var(own).type.dtype == DType::kFloat32) append({ops::kCheckFinite, {own}});
    return emit(ops::kAllReduce, {own},
                {{"round", ++rounds_}, {"trainer", int64_t{trainer_.number}}});
  }

  void add_up(const Names& sums) {
    Names flat;
    for (const std::string& sum : sums) {
      flat.push_back(emit(ops::kReshape, {sum}, {{"shape", Ints{shape_of(sum).elements()}}}));
    }
    const std::string totals = all_reduce(emit(ops::kConcat, flat, {{"axis", int64_t{0}}}));
    for (int64_t start = 0; const std::string& sum : sums) {
      const Shape shape = shape_of(sum);
      const std::string part = slice(totals, start, start + shape.elements());
      start += shape.elements();
      joined_[sum] = emit(ops::kReshape, {part}, {{"shape", Ints(shape.begin(), shape.end())}});
    }
  }

  std::string slice(const std::string& x, int64_t start, int64_t stop) {
    return emit("slice", {x}, {{"axis", int64_t{0}}, {"start", start}, {"stop", stop}});
  }

  // Of a value that is computed from sums which have been added up.
  std::string total_of(const std::string& name) {
    if (trainer_->flow.of(name) == Flow::kShared) return name;
    if (joined_.contains(name)) return joined_[name];
    Op op = *trainer_->flow.writer(name);
    for (std::string& input : op.inputs) input = total_of(input);
    for (std::string& output : op.outputs) {
      const std::string own = output;
      output = joined_[own] = program_->unique_name(own + "@JOINED");
    }
    append(std::move(op));
    return joined_[name];
  }

  // Each trainer's number of samples.
  const std::string& counts(const std::string& per_sample) {
    if (!counts_.empty()) return counts_;
    Reals own(trainer_->options.trainers);
    own[trainer_.number] = 1;
    const std::string mark =
        emit("constant", {}, {{"shape", Ints{std::ssize(own)}}, {"values", own}});
    return counts_ = all_reduce(emit("multiply", {mark, emit(ops::kCount, {per_sample})}));
  }

  std::string all_samples_of(const std::string& name) {
    if (!joined_.contains(name)) {
      joined_[name] = all_reduce(
          emit(ops::kPlaceSamples, {name, counts(name)}, {{"trainer", int64_t{trainer_.number}}}));
    }
    return joined_[name];
  }

  Op places_of(const std::string& per_sample, std::string output) {
    const std::string all = counts(per_sample);
    const std::string own = emit(ops::kSampleIndex, {per_sample});
    if (trainer_.number == 0) return {ops::kIdentity, {own}, {std::move(output)}};
    const std::string before =
        emit("reduce_sum", {slice(all, 0, trainer_.number)}, {{"axes", Ints{0}}});
    return {"add", {own, emit("to_int", {before})}, {std::move(output)}};
  }

  void join(Op op) {
    for (const std::string& total : totals_read_by(op)) {
      std::ranges::replace(op.inputs, total, total_of(total));
    }
    if (op.type == ops::kSampleIndex) {
      op = places_of(op.inputs[0], op.outputs[0]);
    } else if (op.type == ops::kPairwiseDot) {
      op.inputs[1] = all_samples_of(op.inputs[1]);
    } else if (op.type == ops::kDrawIds) {
      op.inputs[0] = all_samples_of(op.inputs[0]);
    } else if (op.type == ops::kInBatchOffsets) {
      const Op places = places_of(op.inputs[0], program_->unique_name(op.outputs[0] + "@PLACES"));
      append(places);
      for (std::string& input : op.inputs) input = all_samples_of(input);
      op.inputs.push_back(places.outputs[0]);
    }
    append(std::move(op));
  }

  Program* program_;
  Target trainer_;
  std::map<std::string, std::string> joined_;
  std::string counts_;
  int64_t rounds_ = 0;
};

}  // namespace

Program join_batches(Program program, const Target& trainer) {
  if (!trainer->joins()) return program;
  Joiner(program, trainer).rewrite(std::exchange(program.block(kComputeBlock).ops, {}));
  return program;
}

}  // namespace cleave::trainer_passes
