#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "engine/build/builder.h"

// Optimizers and learning-rate schedules. docs/optimizers.md gives the formulas.
// Every function here throws if a setting is out of range.
namespace cleave::optim {

// A factor on the learning rate that follows the job's step number.
struct Schedule {
  std::string op;
  Attrs settings;
};

// Rises evenly from 1 / steps at the first step to 1.
Schedule warmup(int64_t steps);
// Shrinks by `factor` in every `steps` steps: smoothly, or with `staircase` all at once.
Schedule exponential(double factor, int64_t steps, bool staircase = false);
// 1 at first, and factors[i] once boundaries[i] steps are done.
Schedule piecewise(Ints boundaries, Reals factors);
// Falls from 1 to final_factor along half a cosine wave, and stays there.
Schedule cosine(int64_t steps, double final_factor = 0);

inline constexpr double kAdamWDecay = 0.01;

// What every optimizer takes. The gradient is clipped by norm, then by value, then decayed.
struct Options {
  std::optional<double> weight_decay;  // by default 0, and kAdamWDecay for adamw
  std::optional<double> clip_norm;     // over all the gradients of one minimize()
  std::optional<double> clip_value;
  std::vector<Schedule> schedules;  // their factors multiply
};

class Optimizer {
 public:
  struct Slot {
    enum class Size : uint8_t { kPerElement, kPerRow, kOneCount };
    std::string name;
    double start = 0;
    Size size = Size::kPerElement;
  };

  // `op` is an optimizer op, which takes these settings and slots.
  Optimizer(std::string op, double rate, Attrs settings, std::vector<Slot> slots, Options options);

  // Adds the gradients and updates of `params`, or else of every parameter and table that has no
  // optimizer yet. Those that are frozen, or that the loss does not depend on, are left alone.
  // A call that throws changes nothing.
  void minimize(const Variable& loss, const std::optional<std::vector<Variable>>& params = {});

  // The scalar state that holds the base rate, in the program of the latest minimize().
  [[nodiscard]] const std::string& rate_name() const;

 private:
  std::string schedule_rate(Program& program, const std::string& base_rate) const;
  void append_updates(Program& program, const Names& params, const std::string& rate) const;

  std::string op_;
  double rate_;
  Attrs settings_;
  std::vector<Slot> slots_;
  Options options_;
  std::optional<Variable> rate_variable_;
  std::string scheduled_rate_;
};

struct MomentumSettings {
  double momentum = 0.9;
  bool nesterov = false;
};
struct AdagradSettings {
  double initial_accumulator_value = 0;
  double eps = 1e-10;
};
struct RmsPropSettings {
  double alpha = 0.99;
  double eps = 1e-8;
};
struct AdamSettings {
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
};
struct FtrlSettings {
  double l1 = 0;
  double l2 = 0;
  double beta = 0;
  double initial_accumulator_value = 0.1;
};

Optimizer sgd(double rate, const Options& options = {});
Optimizer momentum(double rate, const MomentumSettings& settings = {}, const Options& options = {});
Optimizer adagrad(double rate, const AdagradSettings& settings = {}, const Options& options = {});
Optimizer row_wise_adagrad(double rate, const AdagradSettings& settings = {},
                           const Options& options = {});
Optimizer rmsprop(double rate, const RmsPropSettings& settings = {}, const Options& options = {});
Optimizer adam(double rate, const AdamSettings& settings = {}, const Options& options = {});
Optimizer adamw(double rate, const AdamSettings& settings = {}, const Options& options = {});
Optimizer ftrl(double rate, const FtrlSettings& settings = {}, const Options& options = {});

}  // namespace cleave::optim
