#pragma once

#include <memory>
#include <string>

#include "transpiler/options.h"

namespace cleave {

class OpRegistry;
struct Analysis;
struct Target;

// A program for each role of a job. It holds no addresses, and is the same in every process.
// A large plan makes each program when it is asked for. Copies are cheap, and threads can share
// one.
class Plan {
 public:
  // Throws, with the op and the reason, if the program cannot be distributed exactly.
  // The observer sees the passes of trainer 0 and pserver 0. The registry must outlive the plan.
  Plan(Program source, const PlanOptions& options, const OpRegistry& registry,
       const PassObserver& observer = {});

  [[nodiscard]] const Analysis& analysis() const { return *analysis_; }
  [[nodiscard]] const Program& source() const;
  [[nodiscard]] const PlanOptions& options() const;

  [[nodiscard]] Program trainer_program(int trainer, const PassObserver& observer = {}) const;
  [[nodiscard]] Program pserver_program(int pserver, const PassObserver& observer = {}) const;
  // What that trainer runs: see `optimize`.
  [[nodiscard]] Program optimized_program(int trainer, const OptimizeOptions& options = {},
                                          const PassObserver& observer = {}) const;
  // The blocks prepare, pull and compute of a trainer that wants only these forward values.
  [[nodiscard]] Program inference_program(const Names& fetch) const;

  // One name for each pserver.
  [[nodiscard]] Names trainer_side_table_grad_list(const std::string& table, int trainer) const;
  // One name for each trainer, and none in async mode.
  [[nodiscard]] Names pserver_side_table_grad_list(const std::string& table, int pserver) const;

  // Makes every role's program, and throws unless they fit together: see verify_plan. The
  // constructor has done that if trainers x pservers is at most 64.
  void verify() const;

 private:
  struct Programs;

  [[nodiscard]] Programs make_verified_programs() const;
  [[nodiscard]] Target target(const char* role, int number, int count) const;
  [[nodiscard]] bool trains_table(const std::string& table) const;

  std::shared_ptr<const Analysis> analysis_;
  std::shared_ptr<const Programs> programs_;  // of a small plan
};

// A trainer's program as it runs, or a forward pass alone: with faster ops, without the values that
// nobody needs, and with the order of its blocks. One that is optimized already stays as it is.
Program optimize(Program program, const OptimizeOptions& options, const OpRegistry& registry,
                 const PassObserver& observer = {});

// The source as one executor runs it, block after block: like a distributed step, it checks its
// gradients first and changes nothing if the normaliser is 0.
Program local_program(Program source, const OpRegistry& registry);

}  // namespace cleave
