#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>

#include "framework/base/hash.h"
#include "framework/ir/program.h"
#include "framework/runtime/value.h"

namespace cleave {

class Device;
class Profile;

// What the ops of rpc/ talk through. The executor only passes it on.
class Endpoint {
 public:
  virtual ~Endpoint() = default;
};

// What ops tell of a step's gradients and of the values that it writes. See OverflowGuard.
struct UpdateWatch {
  // The square of a sum of thousands of smaller numbers still fits a float.
  static constexpr float kHuge = 1e15F;
  // For a float16 table: a smaller gradient times a smaller rate leaves a smaller weight in range.
  static constexpr float kHugeFactorOfFloat16 = 64;
  static constexpr float kHugeFloat16 = 16384;

  bool trial = false;    // tables stay as they are, and copies of their rows are updated
  bool huge = false;     // a gradient, rate, weight or slot has been
  std::string overflow;  // the first variable that overflowed
};

// What a random op draws from, in one trainer's step. Updates draw from trainer 0's.
inline uint64_t random_key(uint64_t seed, int64_t step, int64_t trainer) {
  return mix_bits(mix_bits(mix_bits(seed) + step) + trainer);
}

struct RunOptions {
  bool training = true;  // false while evaluating and predicting
  // Differs between steps and between trainers. A random op draws from this and its output's name.
  uint64_t random_key = 0;
  // Throws NotFinite at the first op whose output is not finite. This is slow.
  bool trace_non_finite = false;
  Endpoint* endpoint = nullptr;
  Device* device = nullptr;  // null for the CPU
  UpdateWatch* updates = nullptr;
  bool bfloat16 = false;  // for the CPU's large products
  Profile* profile = nullptr;
  // Set by the executor while threads share a batch: where the kernel's samples start in it.
  std::optional<int64_t> tile_start;
};

// What a kernel sees. The shape rule has passed and every input is present, so a kernel checks only
// what depends on the data. It must accept a batch of no samples. An Error that it throws is
// reported with the op's name.
class KernelContext {
 public:
  // One op of a compiled program: its variables as positions in the program and in a scope.
  struct Operands {
    const Op* op = nullptr;
    std::vector<int> inputs;
    std::vector<int> outputs;
  };

  KernelContext(const Program& program, const Operands& operands, std::span<Value> values,
                std::shared_ptr<void>& scratch, const RunOptions& options)
      : program_(&program),
        operands_(&operands),
        values_(values),
        scratch_(&scratch),
        options_(&options) {}

  [[nodiscard]] const Attrs& attrs() const { return operands_->op->attrs; }
  [[nodiscard]] const RunOptions& options() const { return *options_; }

  [[nodiscard]] int inputs() const { return static_cast<int>(operands_->inputs.size()); }
  [[nodiscard]] const Value& input(int i) const { return values_[operands_->inputs[i]]; }
  // Of an input of check_finite.
  [[nodiscard]] float huge_gradient(int i) const {
    return input_var(i).type.kind == VarKind::kSparseRows && attrs().flag("float16")
               ? UpdateWatch::kHugeFactorOfFloat16
               : UpdateWatch::kHuge;
  }
  [[nodiscard]] const Var& input_var(int i) const { return program_->vars()[operands_->inputs[i]]; }

  // For a device, which puts the same value back with its own memory behind it.
  Value& movable_input(int i) { return values_[operands_->inputs[i]]; }

  // An output updated in place is the same Value as its input. Any other must be set whole:
  // `data`, and `index` if it has one. The executor sets `kind`.
  [[nodiscard]] int outputs() const { return static_cast<int>(operands_->outputs.size()); }
  Value& output(int i = 0) { return values_[operands_->outputs[i]]; }
  [[nodiscard]] const Var& output_var(int i = 0) const {
    return program_->vars()[operands_->outputs[i]];
  }

  // Working memory that this op keeps from one run to the next. Always ask for the same T.
  template <typename T>
  T& scratch() {
    if (!*scratch_) *scratch_ = std::make_shared<T>();
    return *static_cast<T*>(scratch_->get());
  }

  // Hands control back to whoever runs the block, once this kernel returns.
  void stop() { stopped_ = true; }
  [[nodiscard]] bool stopped() const { return stopped_; }

 private:
  const Program* program_;
  const Operands* operands_;
  std::span<Value> values_;
  std::shared_ptr<void>* scratch_;
  const RunOptions* options_;
  bool stopped_ = false;
};

}  // namespace cleave
