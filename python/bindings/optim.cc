#include "engine/build/optim.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "python/bindings/convert.h"

namespace cleave::python {
namespace {

using nb::literals::operator""_a;
using optim::Optimizer;
using optim::Options;
using optim::Schedule;
using Limit = std::optional<double>;
using Schedules = std::optional<std::variant<Schedule, std::vector<Schedule>>>;
using Betas = std::pair<double, double>;

// Python tells optimizers apart by their class, so each needs a C++ type of its own.
template <auto kMake>
struct Named : Optimizer {
  explicit Named(Optimizer optimizer) : Optimizer(std::move(optimizer)) {}
};

std::vector<Schedule> to_list(const Schedules& schedules) {
  if (!schedules) return {};
  if (const auto* one = std::get_if<Schedule>(&*schedules)) return {*one};
  return std::get<std::vector<Schedule>>(*schedules);
}

// A class whose constructor takes the rate, the fields of Settings, and then the options.
template <auto kMake, typename Settings, typename... Fields, typename... Args>
void bind_optimizer(nb::module_& module, const char* name, const char* doc, double weight_decay,
                    const Args&... fields) {
  const auto construct = [](Named<kMake>* self, double rate, Fields... values, double decay,
                            Limit clip_norm, Limit clip_value, const Schedules& schedule) {
    const Options options{decay, clip_norm, clip_value, to_list(schedule)};
    if constexpr (std::is_void_v<Settings>) {
      new (self) Named<kMake>(kMake(rate, options));
    } else {
      new (self) Named<kMake>(kMake(rate, Settings{values...}, options));
    }
  };
  nb::class_<Named<kMake>, Optimizer>(module, name, doc)
      .def("__init__", construct, "rate"_a, fields..., nb::kw_only(),
           "weight_decay"_a = weight_decay, "clip_norm"_a = nb::none(), "clip_value"_a = nb::none(),
           "schedule"_a = nb::none());
}

// PyTorch gives Adam its betas as a pair.
struct PairedAdamSettings : optim::AdamSettings {
  PairedAdamSettings(Betas betas, double epsilon)
      : AdamSettings{betas.first, betas.second, epsilon} {}
};

void minimize(Optimizer& self, const Variable& loss, nb::handle params) {
  if (params.is_none()) {
    self.minimize(loss);
    return;
  }
  const bool several = nb::isinstance<nb::iterable>(params) && !nb::isinstance<nb::str>(params);
  std::vector<Variable> chosen;
  for (const nb::handle param : several ? nb::borrow(params) : nb::make_tuple(params)) {
    chosen.push_back(nb::isinstance<Variable>(param) ? nb::cast<Variable>(param)
                                                     : loss.builder().variable(to_name(param)));
  }
  self.minimize(loss, chosen);
}

void bind_schedules(nb::module_& module) {
  nb::class_<Schedule>(module, "Schedule", "A factor on the learning rate that follows the step.")
      .def_static("warmup", optim::warmup, "steps"_a,
                  "Rises evenly from `1 / steps` at the first step to 1.")
      .def_static("exponential", optim::exponential, "factor"_a, "steps"_a, nb::kw_only(),
                  "staircase"_a = false,
                  "Shrinks by `factor` in every `steps` steps: smoothly, or all at once.")
      .def_static("piecewise", optim::piecewise, "boundaries"_a, "factors"_a,
                  "1 at first, and `factors[i]` once `boundaries[i]` steps are done.")
      .def_static("cosine", optim::cosine, "steps"_a, "final_factor"_a = 0.0,
                  "Falls from 1 to `final_factor` along half a cosine wave, and stays there.");
}

}  // namespace

void bind_optim(nb::module_& module) {
  bind_schedules(module);
  nb::class_<Optimizer>(module, "Optimizer", "A rule that updates parameters and tables.")
      .def("minimize", minimize, "loss"_a, "params"_a = nb::none(),
           nb::sig("def minimize(self, loss: Variable, params: Variable | str | "
                   "collections.abc.Iterable[Variable | str] | None = None) -> None"),
           "Adds the gradients and updates of `params`, or else of everything that has no "
           "optimizer yet. What is frozen, or not used by the loss, is left alone.")
      .def_prop_ro("rate_name", &Optimizer::rate_name,
                   "The variable that holds the base rate, for `Trainer.read` and `write`.");

  const optim::MomentumSettings momentum;
  const optim::AdagradSettings adagrad;
  const optim::RmsPropSettings rmsprop;
  const optim::AdamSettings adam;
  const optim::FtrlSettings ftrl;
  const Betas betas{adam.beta1, adam.beta2};
  bind_optimizer<optim::sgd, void>(module, "SGD", "Plain gradient descent.", 0);
  bind_optimizer<optim::momentum, optim::MomentumSettings, double, bool>(
      module, "Momentum", "PyTorch's SGD with momentum.", 0, "momentum"_a = momentum.momentum,
      "nesterov"_a = momentum.nesterov);
  bind_optimizer<optim::adagrad, optim::AdagradSettings, double, double>(
      module, "Adagrad", "PyTorch's Adagrad.", 0,
      "initial_accumulator_value"_a = adagrad.initial_accumulator_value, "eps"_a = adagrad.eps);
  bind_optimizer<optim::row_wise_adagrad, optim::AdagradSettings, double, double>(
      module, "RowWiseAdagrad", "Adagrad with one accumulator for each row, of mean squares.", 0,
      "initial_accumulator_value"_a = adagrad.initial_accumulator_value, "eps"_a = adagrad.eps);
  bind_optimizer<optim::rmsprop, optim::RmsPropSettings, double, double>(
      module, "RMSProp", "PyTorch's RMSprop.", 0, "alpha"_a = rmsprop.alpha, "eps"_a = rmsprop.eps);
  bind_optimizer<optim::adam, PairedAdamSettings, Betas, double>(
      module, "Adam", "PyTorch's Adam, and on a table its SparseAdam.", 0, "betas"_a = betas,
      "eps"_a = adam.eps);
  bind_optimizer<optim::adamw, PairedAdamSettings, Betas, double>(
      module, "AdamW", "Adam with weight decay that bypasses the moments.", optim::kAdamWDecay,
      "betas"_a = betas, "eps"_a = adam.eps);
  bind_optimizer<optim::ftrl, optim::FtrlSettings, double, double, double, double>(
      module, "FTRL", "FTRL-Proximal, whose `l1` brings weights to exactly 0.", 0, "l1"_a = ftrl.l1,
      "l2"_a = ftrl.l2, "beta"_a = ftrl.beta,
      "initial_accumulator_value"_a = ftrl.initial_accumulator_value);
}

}  // namespace cleave::python
