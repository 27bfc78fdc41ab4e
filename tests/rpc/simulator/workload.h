#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "engine/trainer.h"

namespace cleave::sim {

// Every parameter, slot and counter, and every row that the data can touch, by name.
using Weights = std::map<std::string, Tensor>;

// What a job trains, and how: all that decides the bits of a sync run.
struct Workload {
  // An async model has this table, whose row for a sample counts how often it was applied.
  static constexpr const char* kTally = "tally";

  explicit Workload(uint64_t seed);

  [[nodiscard]] bool is_sync() const { return options.mode == Mode::kSync; }
  [[nodiscard]] int trainers() const { return static_cast<int>(batch_sizes.size()); }
  [[nodiscard]] int batches(int rank) const { return static_cast<int>(batch_sizes[rank].size()); }
  [[nodiscard]] int64_t samples() const;
  // The samples of a batch have the numbers from this on.
  [[nodiscard]] int64_t first_sample(int64_t epoch, int rank, int64_t number) const;
  [[nodiscard]] Feed batch(int64_t epoch, int rank, int64_t number) const;
  [[nodiscard]] std::string describe() const;

  // Transpiling takes longer than a simulated job, so each plan is made once.
  [[nodiscard]] const Plan& plan(int pservers) const;
  [[nodiscard]] Weights read(Trainer& trainer) const;
  // The run that defines the maths: one executor, on the trainers' batches joined.
  [[nodiscard]] Weights run_locally() const;

  uint64_t seed;
  TrainerOptions options;
  std::vector<std::vector<int>> batch_sizes;  // by rank
  int epochs;
  bool clips;           // by global norm
  bool has_two_tasks;   // with normalisers of their own, which takes a reduce phase
  bool steps_by_hand;   // instead of calling train
  bool has_batch_norm;  // whose sums take several round trips, forward and backward
  bool calls_often;     // train, for a few steps each time
  bool evaluates;       // at the end
  bool has_callback;    // which evaluates now and then in sync mode
  Program program;

 private:
  mutable std::map<int, Plan> plans_;
};

// A workload's data, which calls `before_batch` each time that it is read.
class Batches final : public BatchSource {
 public:
  Batches(const Workload& workload, std::function<void()> before_batch)
      : workload_(&workload), before_batch_(std::move(before_batch)) {}

  void start(const Pass& pass) override { pass_ = pass; }
  std::optional<Feed> next() override;
  [[nodiscard]] std::string identity() const override { return "simulated"; }
  [[nodiscard]] std::unique_ptr<BatchSource> fork() const override {
    return std::make_unique<Batches>(*workload_, before_batch_);
  }
  [[nodiscard]] bool can_fork() const override { return true; }

 private:
  const Workload* workload_;
  std::function<void()> before_batch_;
  Pass pass_;
};

}  // namespace cleave::sim
