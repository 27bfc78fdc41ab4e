#include "transpiler/analysis/merging.h"

#include <algorithm>
#include <map>
#include <optional>
#include <set>

#include "framework/ir/autodiff.h"
#include "framework/ir/prune.h"
#include "framework/ir/structural_ops.h"
#include "transpiler/analysis/means.h"

namespace cleave {
namespace {

// How a value of the joined batches follows from the trainers' own values v_t.
struct Form {
  enum Kind : uint8_t {
    kSame,  // v = v_t, which also makes it a mean over any normaliser
    kSum,   // v = sum of v_t
    kMean,  // v = sum of (n_t / N) v_t
    kOther,
  } kind = kOther;
  std::string normaliser;  // of a mean, as Forms::key gives it

  bool operator==(const Form&) const = default;
};

Form add(const Form& a, const Form& b) {
  if (a == b || (a.kind == Form::kMean && b.kind == Form::kSame)) return a;
  return a.kind == Form::kSame && b.kind == Form::kMean ? b : Form{};
}

class Forms {
 public:
  Forms(const Program& source, const BatchFlow& flow, const Summary& summary,
        const OpRegistry& registry)
      : source_(&source), flow_(&flow), registry_(&registry) {
    for (const Objective& objective : objectives_of(source)) {
      active_.merge(active_variables(source, source.ops(kForwardBlock), objective, registry));
    }
    for (const std::string& name : summary.shared) forms_[name] = {.kind = Form::kSame};
    for (const std::string& name : summary.sums) forms_[name] = {.kind = Form::kSum};
    // Such a value is only accepted as a trainer's own, and is then averaged over the samples.
    for (const std::string& name : summary.opaque) {
      forms_[name] = {.kind = Form::kMean, .normaliser = ops::kCount};
    }
    for (const Op& op : summary.finishing) {
      for (const std::string& output : op.outputs) forms_[output] = form_of(op);
    }
  }

  [[nodiscard]] const Form& of(const std::string& name) const { return forms_.at(name); }

  [[nodiscard]] bool is_mean(const Op& op) const {
    return op.type == ops::kNormalize && of(op.inputs[0]).kind == Form::kSum &&
           flow_->of(op.inputs[1]) == Flow::kBatchSum &&
           flow_->writer(op.inputs[1])->inputs.size() == 1 &&
           source_->var(op.inputs[1]).type == dense({});
  }

  // Equal for normalisers that are sure to be equal, such as the sums of one weight in two means.
  [[nodiscard]] std::string key(const std::string& normaliser) {
    const Op& op = *flow_->writer(normaliser);
    if (op.type == ops::kCount) return ops::kCount;
    const auto is_twin = [&](const Op* other) {
      return other->type == op.type && other->inputs == op.inputs && other->attrs == op.attrs;
    };
    const auto twin = std::ranges::find_if(normaliser_ops_, is_twin);
    return "=" + (twin == normaliser_ops_.end() ? normaliser_ops_.emplace_back(&op) : *twin)
                     ->outputs.front();
  }

 private:
  Form form_of(const Op& op) {
    if (op.type == ops::kNanIfZero) return of(op.inputs[0]);
    if (is_mean(op)) {
      // A gradient through the normaliser needs the others' totals.
      if (active_.contains(op.inputs[1])) return {};
      return {.kind = Form::kMean, .normaliser = key(op.inputs[1])};
    }
    const OpDef& def = registry_->at(op.type);
    if (def.has(kLinear)) {
      Form form = of(op.inputs[0]);
      for (const std::string& input : op.inputs) form = add(form, of(input));
      return form;
    }
    const auto varies = [&](const std::string& name) { return of(name).kind != Form::kSame; };
    const auto varying = std::ranges::find_if(op.inputs, varies);
    if (std::ranges::count_if(op.inputs, varies) == 1 &&
        (def.has(kMultilinear) || (def.has(kLinearInFirst) && varying == op.inputs.begin()))) {
      return of(*varying);
    }
    return {};
  }

  const Program* source_;
  const BatchFlow* flow_;
  const OpRegistry* registry_;
  std::set<std::string> active_;
  std::map<std::string, Form> forms_;
  std::vector<const Op*> normaliser_ops_;
};

// A batch sum that no mean divides has its samples counted.
std::vector<Normaliser> find_normalisers(const Names& losses, const BatchFlow& flow, Forms& forms) {
  std::vector<Normaliser> normalisers;
  std::set<std::string> keys;
  const auto is_mean = [&](const Op& op) { return forms.is_mean(op); };
  for (const std::string& term : terms_behind(flow, losses, is_mean)) {
    const bool counted = flow.of(term) != Flow::kFinished;
    const std::string name = counted ? flow.samples_behind(term) : flow.writer(term)->inputs[1];
    if (keys.insert(counted ? ops::kCount : forms.key(name)).second)
      normalisers.push_back({name, counted});
  }
  return normalisers;
}

// A loss whose name begins with '_' is minimised in the place of "loss", which is what users see.
std::optional<std::string> weights_of_reported_loss(const Program& source, const BatchFlow& flow,
                                                    const Names& losses) {
  if (losses.size() != 1 || !losses[0].starts_with('_') || !source.has_var("loss")) return {};
  const Names normalisers = means_behind(flow, "loss").normalisers;
  if (normalisers.size() != 1 || flow.of(normalisers[0]) != Flow::kBatchSum) return {};
  const Op& op = *flow.writer(normalisers[0]);
  if (op.type == ops::kCount) return {};
  return op.inputs[0];
}

}  // namespace

Merging find_merging(const Program& source, const BatchFlow& flow, const OpRegistry& registry) {
  Merging merging;
  for (const Objective& objective : objectives_of(source)) {
    // A tally is added up as it is, whatever the losses are divided by.
    if (source.var(objective.targets[0]).attrs.flag("tally")) continue;
    merging.losses.push_back(objective.loss);
  }
  const Summary summary = flow.summarize(merging.losses);
  Forms forms(source, flow, summary, registry);
  merging.normalisers = find_normalisers(merging.losses, flow, forms);
  if (merging.losses.empty()) return merging;

  Form form = forms.of(merging.losses[0]);
  for (const std::string& loss : merging.losses) form = add(form, forms.of(loss));
  if (form.kind == Form::kSum) merging.rule = MergeRule::kSum;
  if (form.kind == Form::kOther && summary.opaque.empty()) merging.rule = MergeRule::kReduce;
  merging.joins = source.attrs.get_or<std::string>("batch_scope", "") != "trainer" &&
                  std::ranges::any_of(ops_needed_for(source.ops(kForwardBlock), merging.losses),
                                      [&](const Op& op) { return flow.mixes_samples(op); });
  // What a trainer's samples add to the others' gradients must have its final scale at once.
  if (merging.joins && form.kind != Form::kSum) merging.rule = MergeRule::kReduce;
  if (form.kind == Form::kMean && form.normaliser != ops::kCount) {
    merging.sample_weights = flow.writer(merging.normalisers.at(0).name)->inputs[0];
  }
  if (const auto weights = weights_of_reported_loss(source, flow, merging.losses)) {
    merging.sample_weights = weights;
  }
  return merging;
}

void append_weight(Program& program, std::string_view block, const Merging& merging,
                   const OpRegistry& registry) {
  const auto append = [&](const char* type, Names inputs, const char* name, Attrs attrs = {}) {
    append_op(program, block, {type, std::move(inputs), {name}, std::move(attrs)}, registry);
    return name;
  };
  if (merging.sample_weights) {
    append_op(program, block, {ops::kCheckWeights, {*merging.sample_weights}}, registry);
  }
  const bool alone = merging.normalisers.size() == 1;
  Names parts;
  for (const auto& [name, counted] : merging.normalisers) {
    parts.push_back(counted ? append(ops::kCount, {name}, alone ? kWeightVar : "@COUNT") : name);
  }
  if (parts.empty()) {
    append(ops::kFill, {}, kWeightVar, {{"shape", Ints{}}, {"value", 1.0}});
  } else if (parts[0] != kWeightVar) {
    append(alone ? ops::kIdentity : ops::kSum, parts, kWeightVar);
  }
}

}  // namespace cleave
