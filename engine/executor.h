#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "engine/cluster.h"
#include "framework/ir/program.h"
#include "framework/runtime/device.h"
#include "framework/runtime/value.h"

namespace cleave {

// Runs programs as they are, and keeps each one's values from run to run. Calls take turns.
//
//   a program as it was built    one step in this process: the run that defines the maths
//   plan.trainer_program(t)      one step as trainer t of the cluster
//   plan.pserver_program(p)      serves at the cluster's address p until the job ends
class Executor {
 public:
  explicit Executor(Cluster cluster = Cluster::settings_from_environment(),
                    DeviceOptions device = {});
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;
  ~Executor();

  // Fetched parameters are read after the step, except from a trainer program, which gives them
  // as it pulled them.
  Feed run(const Program& program, Feed feed = {}, const Names& fetch = {});
  // A parameter or state of a program as it was built, or of the plan of a trainer program.
  Tensor read(const Program& program, const std::string& name);
  Tensor read(const Program& program, const std::string& name, std::span<const int64_t> ids);

  // Leaves the job.
  void close();
  // Fails the job, and tells every process why.
  void abort(const std::string& cause);

 private:
  struct State;

  State& state();

  std::unique_ptr<State> state_;
};

}  // namespace cleave
