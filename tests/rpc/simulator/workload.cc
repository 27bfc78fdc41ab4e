#include "tests/rpc/simulator/workload.h"

#include <fmt/format.h>

#include <numeric>

#include "engine/build/all_ops.h"
#include "engine/build/nn.h"
#include "engine/build/optim.h"
#include "engine/executor.h"
#include "tests/rpc/simulator/dice.h"

namespace cleave::sim {
namespace {

constexpr int kMostBatches = 5;
constexpr int kLargestBatch = 12;
constexpr int kWidth = 3;
constexpr int kIds = 24;

optim::Optimizer draw_optimizer(Dice& dice, const Workload& workload) {
  const double rate = workload.is_sync() ? 0.05 : 0.01;  // or stale gradients may diverge
  optim::Options options;
  if (workload.clips) options.clip_norm = 0.3;
  if (dice.chance(0.3)) options.schedules = {optim::exponential(0.5, 3)};
  if (dice.chance(0.4)) return optim::sgd(2 * rate, options);
  if (dice.chance(0.5)) return optim::momentum(rate, {}, options);
  return optim::adam(rate, {.eps = 1e-3}, options);
}

Program build_model(const Workload& workload, Dice& dice) {
  Builder builder({.seed = dice.from(0, 1000)});
  const Variable x = builder.input("x", {kBatch, kWidth});
  const Variable id = builder.input("id", {kBatch}, DType::kInt64);
  const Variable y = builder.input("y", {kBatch, 1});
  const Variable weight = builder.input("weight", {kBatch, 1});
  const Variable sample = builder.input("sample", {kBatch}, DType::kInt64);
  Variable hidden = nn::tanh(x + nn::lookup(builder.table("emb", kWidth), id));
  if (workload.has_batch_norm) hidden = nn::batch_norm(hidden, 0.1, 0.1);
  const Variable guess = nn::linear(hidden, 1);
  Variable loss = nn::mean(nn::squared_error(guess, y));
  if (workload.has_two_tasks) loss = loss + nn::mean(nn::square(guess), {.weight = weight});
  draw_optimizer(dice, workload).minimize(loss);
  if (!workload.is_sync()) {
    const Variable tally = builder.table(Workload::kTally, 1, {.init = 0.0});
    optim::sgd(1).minimize(-nn::sum(nn::lookup(tally, sample)), std::vector{tally});
  }
  return builder.program();
}

template <typename Read>
Weights read_all(const Workload& workload, const Read& read) {
  Weights weights;
  for (const Var& var : workload.program.vars()) {
    if (!var.persistent()) continue;
    Ints ids(var.name == Workload::kTally ? workload.first_sample(workload.epochs, 0, 0) : kIds);
    std::iota(ids.begin(), ids.end(), 0);
    weights[var.name] = var.is_table() ? read(var.name, ids) : read(var.name);
  }
  return weights;
}

}  // namespace

Workload::Workload(uint64_t seed) : seed(seed) {
  Dice dice(seed);
  options.mode = dice.chance(0.55) ? Mode::kSync : Mode::kAsync;
  options.replicas = dice.chance(0.1) ? 2 : 1;
  options.threads = 1;  // more would send in an order of their own
  options.min_block_size = 1;
  options.placement = static_cast<Placement>(dice.from(0, 2));
  options.overlap = !is_sync() && dice.chance(0.4);
  if (!is_sync() && dice.chance(0.4)) options.max_lead = dice.from(1, 3);
  batch_sizes.resize(dice.chance(0.15) ? 1 : dice.from(2, 3));
  const bool uneven = dice.chance(0.5);
  const int usual = dice.from(2, kMostBatches);
  for (std::vector<int>& sizes : batch_sizes) {
    sizes.resize(uneven && &sizes != &batch_sizes.back() ? dice.from(0, kMostBatches) : usual);
    for (int& size : sizes) size = uneven ? dice.from(0, kLargestBatch) : kLargestBatch;
  }
  clips = dice.chance(0.3);
  has_two_tasks = dice.chance(0.3);
  steps_by_hand = is_sync() && dice.chance(0.15);
  epochs = steps_by_hand ? 1 : dice.from(1, 2);
  evaluates = steps_by_hand || dice.chance(0.25);
  has_callback = dice.chance(0.3);
  Dice more(~seed);
  has_batch_norm = is_sync() && !uneven && more.chance(0.4);
  calls_often = is_sync() && more.chance(0.3);
  program = build_model(*this, dice);
}

int64_t Workload::samples() const {
  int64_t samples = 0;
  for (const std::vector<int>& sizes : batch_sizes) {
    samples += std::reduce(sizes.begin(), sizes.end());
  }
  return samples * epochs;
}

int64_t Workload::first_sample(int64_t epoch, int rank, int64_t number) const {
  return ((((epoch * trainers()) + rank) * kMostBatches) + number) * kLargestBatch;
}

Feed Workload::batch(int64_t epoch, int rank, int64_t number) const {
  const int size = batch_sizes[rank][number];
  const int64_t first = first_sample(epoch, rank, number);
  Dice dice(mix_bits(seed) + first);
  Feed feed;
  const auto draw = [&](const char* name, int width, double least) {
    for (float& element : feed[name].data.reset<float>({size, width})) {
      element = static_cast<float>(dice.between(least, 1));
    }
  };
  draw("x", kWidth, -1);
  draw("y", 1, 0);
  draw("weight", 1, 0.1);
  for (int64_t& id : feed["id"].data.reset<int64_t>({size})) id = dice.from(0, kIds - 1);
  const std::span<int64_t> samples = feed["sample"].data.reset<int64_t>({size});
  std::iota(samples.begin(), samples.end(), first);
  return feed;
}

std::string Workload::describe() const {
  std::string text = fmt::format("{}, {} epochs, {} replicas, batches",
                                 is_sync() ? "sync" : "async", epochs, options.replicas);
  for (const std::vector<int>& sizes : batch_sizes) {
    text += fmt::format(" [{}]", fmt::join(sizes, " "));
  }
  if (options.max_lead) text += fmt::format(", max_lead {}", *options.max_lead);
  for (const auto& [has, name] : {std::pair{options.overlap, "overlap"},
                                  {clips, "clipping"},
                                  {has_two_tasks, "two tasks"},
                                  {steps_by_hand, "steps by hand"},
                                  {has_batch_norm, "batch norm"},
                                  {calls_often, "many calls"},
                                  {evaluates, "evaluation"},
                                  {has_callback, "a callback"}}) {
    if (has) text += fmt::format(", {}", name);
  }
  return text;
}

const Plan& Workload::plan(int pservers) const {
  const PlanOptions wanted{.trainers = trainers() * options.replicas,
                           .pservers = pservers,
                           .mode = options.mode,
                           .placement = options.placement,
                           .min_block_size = options.min_block_size,
                           .max_lead = options.max_lead};
  return plans_.try_emplace(pservers, program, wanted, all_ops()).first->second;
}

Weights Workload::read(Trainer& trainer) const {
  return read_all(*this, [&](const auto&... what) { return trainer.read(what...); });
}

Weights Workload::run_locally() const {
  Executor executor{Cluster()};
  for (int step = 0; step < epochs * kMostBatches; ++step) {
    std::map<std::string, std::vector<Value>> parts;
    for (int rank = 0; rank < trainers(); ++rank) {
      if (step % kMostBatches >= batches(rank)) continue;
      for (auto& [name, value] : batch(step / kMostBatches, rank, step % kMostBatches)) {
        parts[name].push_back(std::move(value));
      }
    }
    Feed joined;
    for (const auto& [name, values] : parts) joined[name] = join_samples(values);
    if (!joined.empty()) executor.run(program, joined);
  }
  return read_all(*this, [&](const auto&... what) { return executor.read(program, what...); });
}

std::optional<Feed> Batches::next() {
  before_batch_();
  if (pass_.first_batch >= workload_->batches(pass_.rank)) return std::nullopt;
  return workload_->batch(pass_.epoch, pass_.rank, pass_.first_batch++);
}

}  // namespace cleave::sim
