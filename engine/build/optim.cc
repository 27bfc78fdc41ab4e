#include "engine/build/optim.h"

#include <algorithm>
#include <numeric>

#include "engine/build/all_ops.h"
#include "engine/build/nn.h"
#include "engine/build/tally.h"
#include "framework/base/error.h"
#include "framework/ir/autodiff.h"
#include "framework/ir/structural_ops.h"
#include "operators/update/update.h"

namespace cleave::optim {
namespace {

using Size = Optimizer::Slot::Size;

void check_settings(std::string_view owner, const Attrs& settings) {
  try {
    check_update_settings(settings);
  } catch (const Error& error) {
    fail("{}: {}", owner, error.what());
  }
}

Schedule make_schedule(const char* op, Attrs settings) {
  check_settings(op, settings);
  return {op, std::move(settings)};
}

Var state(std::string name, const Type& type, double start) {
  return {.name = std::move(name),
          .role = Role::kState,
          .type = type,
          .attrs = {{"init", "constant"}, {"init_args", Reals{start}}}};
}

Var slot_var(const Var& parameter, const Optimizer::Slot& slot) {
  Type type = slot.size == Size::kOneCount ? dense({}, DType::kInt64) : parameter.type;
  if (slot.size == Size::kPerRow && type.shape.rank() > 0) type.shape = {type.shape[0], 1};
  Var var = state(parameter.name + "." + slot.name, type, slot.start);
  var.attrs.set("slot_of", parameter.name);
  return var;
}

void append_update(Program& program, Op op) {
  append_op(program, kUpdateBlock, std::move(op), all_ops());
}

// Appends an op with one result, and returns that result's name.
std::string compute(Program& program, std::string_view stem, std::string type, Names inputs,
                    Attrs attrs = {}) {
  std::string name = program.unique_name(stem);
  append_update(program, {std::move(type), std::move(inputs), {name}, std::move(attrs)});
  return name;
}

Names candidates(const Builder& builder, const std::optional<std::vector<Variable>>& params) {
  Names chosen;
  for (const Variable& param : params.value_or(std::vector<Variable>())) {
    const Var& var = builder.program().var(chosen.emplace_back(builder.name_of(param)));
    if (var.role != Role::kParameter) fail("'{}' is not a parameter or a table", var.name);
    if (var.attrs.has("minimizes") && !var.attrs.flag("tally") && !var.attrs.flag("tracks")) {
      fail("'{}' already has an optimizer", var.name);
    }
  }
  Names names;
  for (const Var& var : builder.program().vars()) {
    if (var.trainable() && !var.attrs.has("minimizes") &&
        (!params || std::ranges::count(chosen, var.name) > 0)) {
      names.push_back(var.name);
    }
  }
  return names;
}

// The program with its backward block made anew and no update block. Leaves in `params` those
// that get a gradient.
Program with_gradients(Program program, const std::string& loss, Names& params) {
  for (const std::string& name : params) program.var_attrs(name).set("minimizes", loss);
  const Program trial = differentiate(program, all_ops());
  const auto is_unused = [&](const std::string& name) { return !trial.has_var(grad_name(name)); };
  for (const std::string& name : params) {
    if (is_unused(name)) program.var_attrs(name).erase("minimizes");
  }
  std::erase_if(params, is_unused);
  if (params.empty()) {
    fail("'{}' depends on no trainable parameter that this optimizer could update", loss);
  }
  return differentiate(program, all_ops());
}

bool works_on_rows(const Op& op) {
  const OpDef& def = all_ops().at(op.type);
  return def.has(kRowWise) || def.has(kSumsRows);
}

// Ops on scalars come first: the old program's, and then those that `add_scalars` appends.
template <typename AddScalars>
void carry_updates(const Program& old, Program& program, const AddScalars& add_scalars) {
  const std::vector<Op>& earlier = old.ops(kUpdateBlock);
  const auto scalars_end = std::ranges::find_if(earlier, works_on_rows);
  if (earlier.empty()) {
    program.clone_variable(state(kStepVar, dense({}, DType::kInt64), 0));
    append_update(program, {ops::kIncrement, {kStepVar}, {kStepVar}});
  }
  std::for_each(earlier.begin(), scalars_end, [&](const Op& op) { append_update(program, op); });
  add_scalars();
  std::for_each(scalars_end, earlier.end(), [&](const Op& op) { append_update(program, op); });
}

// Makes each step subtract from the parameters their gradients, as plain SGD at the rate 1 does.
void subtract_gradients(const Variable& objective, Names params, const char* mark) {
  Builder builder = objective.builder();
  Program program = with_gradients(builder.program(), objective.name(), params);
  std::erase_if(params,
                [&](const std::string& name) { return program.var(name).attrs.flag(mark); });
  std::string one;
  carry_updates(builder.program(), program, [&] {
    one = compute(program, "@ONE", ops::kFill, {}, {{"shape", Ints{}}, {"value", 1.0}});
  });
  for (const std::string& name : params) {
    program.var_attrs(name).set(mark, true);
    append_update(program, {"sgd", {name, grad_name(name), one}, {name}});
  }
  builder.edit() = std::move(program);
}

}  // namespace

// The gradient of minus the rows' sum is minus the counts.
void tally(const Variable& table, const Variable& rows) {
  Ints axes(rows.shape().rank());
  std::iota(axes.begin(), axes.end(), 0);
  subtract_gradients(table.builder().op("reduce_sum", {rows}, {{"axes", axes}, {"scale", -1.0}}),
                     {table.name()}, "tally");
}

void track(const std::vector<std::pair<Variable, Variable>>& figures, double momentum) {
  Builder builder = figures.at(0).first.builder();
  std::optional<Variable> objective;
  // A second use in one step follows the first, of whose move it leaves only a part.
  if (const auto earlier = figures[0].first.var().attrs.get_if<std::string>("minimizes"))
    objective = builder.variable(*earlier) * (1 - momentum);
  Names params;
  for (const auto& [parameter, figure] : figures) {
    const Variable term = nn::sum(parameter * nn::stop_gradient(figure * -momentum));
    objective = objective ? *objective + term : term;
    params.push_back(parameter.name());
  }
  subtract_gradients(nn::identity(*objective, builder.new_name({}, "_tracking")), params, "tracks");
  // The old value fades on its pserver. Taken from an async trainer's stale copy, it would diverge.
  for (Op& update : builder.edit().block(kUpdateBlock).ops) {
    if (update.type != "sgd" || std::ranges::count(params, update.outputs[0]) == 0) continue;
    const double kept = 1 - update.attrs.get_or<double>("weight_decay", 0);
    update.attrs.set("weight_decay", 1 - (kept * (1 - momentum)));
  }
}

Schedule warmup(int64_t steps) { return make_schedule("warmup", {{"steps", steps}}); }

Schedule exponential(double factor, int64_t steps, bool staircase) {
  return make_schedule("exponential_decay",
                       {{"factor", factor}, {"steps", steps}, {"staircase", staircase}});
}

Schedule piecewise(Ints boundaries, Reals factors) {
  return make_schedule("piecewise_decay",
                       {{"boundaries", std::move(boundaries)}, {"factors", std::move(factors)}});
}

Schedule cosine(int64_t steps, double final_factor) {
  return make_schedule("cosine_decay", {{"steps", steps}, {"final_factor", final_factor}});
}

Optimizer::Optimizer(std::string op, double rate, Attrs settings, std::vector<Slot> slots,
                     Options options)
    : op_(std::move(op)),
      rate_(rate),
      settings_(std::move(settings)),
      slots_(std::move(slots)),
      options_(std::move(options)) {
  if (options_.weight_decay.value_or(0) != 0) settings_.set("weight_decay", *options_.weight_decay);
  check_settings(op_, settings_);
  check_settings(op_, {{"rate", rate},
                       {"clip_norm", options_.clip_norm.value_or(1)},
                       {"clip_value", options_.clip_value.value_or(1)}});
  for (const Slot& slot : slots_) check_settings(op_, {{"initial_accumulator_value", slot.start}});
}

void Optimizer::minimize(const Variable& loss, const std::optional<std::vector<Variable>>& params) {
  const Builder builder = loss.builder();
  const Program& old = builder.program();
  const bool has_rate = rate_variable_ && &rate_variable_->builder().program() == &old;
  try {
    Names trained = candidates(builder, params);
    Program program = with_gradients(old, loss.name(), trained);

    const std::string base_rate = has_rate ? rate_name() : old.unique_name("learning_rate");
    std::string rate = scheduled_rate_;
    carry_updates(old, program, [&] {
      if (!has_rate) rate = schedule_rate(program, base_rate);
    });
    append_updates(program, trained, rate);

    builder.edit() = std::move(program);
    rate_variable_ = builder.variable(base_rate);
    scheduled_rate_ = std::move(rate);
  } catch (const Error& error) {
    fail("minimize: {}", error.what());
  }
}

const std::string& Optimizer::rate_name() const {
  if (!rate_variable_) fail("the optimizer has no rate variable until minimize is called");
  return rate_variable_->name();
}

std::string Optimizer::schedule_rate(Program& program, const std::string& base_rate) const {
  Var var = state(base_rate, dense({}), rate_);
  var.attrs.set("rate", true);
  program.add_var(std::move(var));
  std::string rate = base_rate;
  for (const auto& [op, settings] : options_.schedules) {
    rate = compute(program, base_rate + "@NOW", op, {rate, kStepVar}, settings);
  }
  return rate;
}

void Optimizer::append_updates(Program& program, const Names& params,
                               const std::string& rate) const {
  std::string factor;
  if (options_.clip_norm) {
    Names gradients;
    for (const std::string& name : params) gradients.push_back(grad_name(name));
    const std::string squares = compute(program, "@SQUARES", "sum_squares", gradients);
    factor =
        compute(program, "@CLIP", "clip_factor", {squares}, {{"clip_norm", *options_.clip_norm}});
  }
  for (const std::string& name : params) {
    std::string gradient = grad_name(name);
    if (options_.clip_norm) {
      gradient = compute(program, gradient + ".shrunk", "shrink_gradient", {gradient, factor});
    }
    if (options_.clip_value) {
      gradient = compute(program, grad_name(name) + ".clipped", "clip_gradient", {gradient},
                         {{"clip_value", *options_.clip_value}});
    }
    Op op{op_, {name, gradient, rate}, {name}, settings_};
    const double multiplier = program.var(name).attrs.get_or("rate_multiplier", 1.0);
    if (multiplier != 1) op.attrs.set("rate_multiplier", multiplier);
    for (const Slot& slot : slots_) {
      Var var = slot_var(program.var(name), slot);
      if (program.has_var(var.name)) {
        fail("the name '{}' is taken, but the optimizer needs it for its state", var.name);
      }
      op.inputs.push_back(var.name);
      op.outputs.push_back(var.name);
      program.add_var(std::move(var));
    }
    append_update(program, std::move(op));
  }
}

Optimizer sgd(double rate, const Options& options) { return {"sgd", rate, {}, {}, options}; }

Optimizer momentum(double rate, const MomentumSettings& settings, const Options& options) {
  Attrs attrs{{"momentum", settings.momentum}};
  if (settings.nesterov) attrs.set("nesterov", true);
  return {"momentum", rate, attrs, {{"momentum_buffer"}}, options};
}

Optimizer adagrad(double rate, const AdagradSettings& settings, const Options& options) {
  const Optimizer::Slot sum{"sum", settings.initial_accumulator_value};
  return {"adagrad", rate, {{"eps", settings.eps}}, {sum}, options};
}

Optimizer row_wise_adagrad(double rate, const AdagradSettings& settings, const Options& options) {
  const Optimizer::Slot sum{"sum", settings.initial_accumulator_value, Size::kPerRow};
  return {"row_wise_adagrad", rate, {{"eps", settings.eps}}, {sum}, options};
}

Optimizer rmsprop(double rate, const RmsPropSettings& settings, const Options& options) {
  const Attrs attrs{{"alpha", settings.alpha}, {"eps", settings.eps}};
  return {"rmsprop", rate, attrs, {{"square_avg"}}, options};
}

namespace {

Optimizer with_moments(const char* op, double rate, const AdamSettings& settings,
                       const Options& options) {
  const Attrs attrs{{"beta1", settings.beta1}, {"beta2", settings.beta2}, {"eps", settings.eps}};
  return {op, rate, attrs, {{"exp_avg"}, {"exp_avg_sq"}, {"step", 0, Size::kOneCount}}, options};
}

}  // namespace

Optimizer adam(double rate, const AdamSettings& settings, const Options& options) {
  return with_moments("adam", rate, settings, options);
}

Optimizer adamw(double rate, const AdamSettings& settings, const Options& options) {
  Options decayed = options;
  decayed.weight_decay = options.weight_decay.value_or(kAdamWDecay);
  return with_moments("adamw", rate, settings, decayed);
}

Optimizer ftrl(double rate, const FtrlSettings& settings, const Options& options) {
  const Attrs attrs{{"l1", settings.l1}, {"l2", settings.l2}, {"beta", settings.beta}};
  const Optimizer::Slot accumulator{"accumulator", settings.initial_accumulator_value};
  return {"ftrl", rate, attrs, {accumulator, {"linear"}}, options};
}

}  // namespace cleave::optim
