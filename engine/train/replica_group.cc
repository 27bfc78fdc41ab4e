#include "engine/train/replica_group.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <numeric>

#include "engine/build/all_ops.h"
#include "framework/ir/roles.h"
#include "framework/runtime/profile.h"
#include "framework/runtime/trace.h"
#include "transpiler/plan.h"

namespace cleave {
namespace {

// For the end of a message. Where the fault is of no one sample, the largest number is the
// likeliest.
std::string origin_of(int64_t sample, const Feed& feed, const Origins& origins) {
  if (!origins || feed.empty() || feed.begin()->second.samples() == 0) return {};
  if (sample >= 0) return ". The sample is from " + origins(sample);
  float largest = 0;
  sample = 0;
  for (const auto& [name, value] : feed) {
    if (value.kind != VarKind::kDense || value.data.dtype() != DType::kFloat32 ||
        value.data.shape().rank() == 0 || value.samples() != feed.begin()->second.samples()) {
      continue;
    }
    const std::span<const float> numbers = value.data.read<float>();
    for (int64_t i = 0; i < std::ssize(numbers); ++i) {
      if (std::abs(numbers[i]) <= largest) continue;
      largest = std::abs(numbers[i]);
      sample = i / value.data.row_size();
    }
  }
  return fmt::format(". The batch's {} is from {}", largest > 0 ? "largest number" : "first sample",
                     origins(sample));
}

}  // namespace

ReplicaGroup::ReplicaGroup(std::vector<Program> programs, const Names& kept, bool training,
                           Workers& workers, PlanClient& client, StepTimes* times,
                           std::optional<ReplicaMerge> merge)
    : training_(training),
      keeps_values_(!kept.empty()),
      workers_(&workers),
      client_(&client),
      times_(times),
      merge_(std::move(merge)),
      outboxes_(programs.size()),
      watches_(programs.size()) {
  for (Program& program : programs) {
    const OptimizeOptions options{kept, workers.device(0) != nullptr, workers.is_bfloat16()};
    programs_.emplace_back(optimize(std::move(program), options, all_ops()), all_ops(), kept);
  }
  // What is merged first cannot leave early.
  if (merge_ || client.session().is_embedded()) return;
  for (Outbox& outbox : outboxes_)
    outbox.send_ahead = std::bind_front(&PlanClient::send_ahead, client_);
}

ReplicaGroup::Cursors& ReplicaGroup::start(Cursors& cursors) const {
  cursors.assign(replicas(), {});
  return cursors;
}

double* ReplicaGroup::total(double StepTimes::* part) const {
  return times_ == nullptr ? nullptr : &(times_->*part);
}

void ReplicaGroup::send(ExchangeOptions options) {
  // A pserver of this process answers on these threads, unless they have a step to overlap.
  const ThreadPool::Use use(overlaps && client_->session().is_embedded() ? nullptr
                                                                         : workers_->pool());
  options.huge = std::ranges::any_of(watches_, &UpdateWatch::huge);
  const Span span("send", total(&StepTimes::waiting));
  if (merge_) merge_->merge_pushes(outboxes_);
  client_->begin_exchange(outboxes_, options);
}

void ReplicaGroup::await_replies() {
  const Span span("wait", total(&StepTimes::waiting));
  const ThreadPool::Use use(workers_->pool());
  client_->finish_exchange();
}

void ReplicaGroup::announce(Batch& batch) {
  if (!client_->spills()) return;
  resume(blocks_of(kRunsInStep), batch, start(cursors_));
  client_->expect(outboxes_);
}

bool ReplicaGroup::resume(Blocks blocks, Batch& batch, Cursors& cursors, bool trace) {
  if (blocks.empty()) return true;
  const Span span("replicas",
                  total(blocks[0] == kPrepareBlock ? &StepTimes::input : &StepTimes::compute));
  std::atomic<bool> ended = true;
  Profile* const profile = times_ == nullptr ? nullptr : times_->profile;
  Profile together;
  const Profile::Clock::time_point began = Profile::Clock::now();
  const size_t each = replicas() / batch.parts.size();
  std::atomic<size_t> bad_part = batch.parts.size();
  const auto run_replica = [&](int replica) {
    if (batch.samples_of[replica] < 0) return;
    const size_t part = replica / each;
    const CompiledProgram& compiled = programs_[replica];
    const int64_t trainer = compiled.program().attrs.get<int64_t>("trainer");
    // An empty part of a batch launches nothing.
    const bool is_empty =
        batch.samples_of[replica] == 0 && has_batch(program(), *batch.parts[part].feed);
    Device* device = is_empty ? nullptr : workers_->device(replica);
    const RunOptions options{.training = training_,
                             .random_key = random_key(program().seed(), batch.step, trainer),
                             .trace_non_finite = trace,
                             .endpoint = &outboxes_[replica],
                             .device = device,
                             .updates = &watches_[replica],
                             .bfloat16 = workers_->is_bfloat16(),
                             .profile = profile == nullptr ? nullptr : &together};
    for (Cursor& at = cursors[replica]; at.block < blocks.size(); at = {.block = at.block + 1}) {
      const int block = compiled.block_index(blocks[at.block]);
      try {
        if (compiled.resume(block, at.op, batch.scopes[replica], options)) continue;
      } catch (NotFinite& error) {
        bad_part = part;
        const auto before = std::span(batch.samples_of).first(replica).subspan(part * each);
        if (error.sample >= 0) error.sample += std::reduce(before.begin(), before.end());
        throw;
      }
      ended = false;
      return;
    }
  };
  try {
    on_replicas(run_replica);
  } catch (const NotFinite&) {
    batch.shown = bad_part;
    throw;
  }
  if (profile != nullptr) profile->add(together, began);
  return ended;
}

void ReplicaGroup::on_replicas(const std::function<void(int replica)>& task) {
  try {
    const ThreadPool::Use use(workers_->pool());
    parallel_for(replicas(),
                 [&](int64_t replica, int /*slot*/) { task(static_cast<int>(replica)); });
  } catch (const DeviceError& error) {
    Session& session = client_->session();
    session.abort_and_throw(fmt::format("trainer {}: {}", session.rank(), error.what()));
  }
}

void ReplicaGroup::run_to_end(Blocks blocks, Batch& batch, Cursors& cursors) {
  for (uint32_t round = 1; !resume(blocks, batch, cursors); ++round) {
    has_shared_ |= has_sends();
    send({.inference = !training_, .round = round});
    await_replies();
  }
}

bool ReplicaGroup::has_sends() const {
  return std::ranges::any_of(outboxes_, [](const Outbox& outbox) { return !outbox.sends.empty(); });
}

void ReplicaGroup::bind(Batch& batch, const std::optional<Feed>& feed, int first, int count) {
  if (!feed) return batch.samples_of.resize(first + count, -1);
  if (count == 1) {
    batch.samples +=
        batch.samples_of.emplace_back(programs_[first].bind(*feed, batch.scopes[first]));
    return;
  }
  const int64_t samples = check_feed(program(), *feed);
  batch.samples += samples;
  for (int64_t start = 0, replica = 0; replica < count; ++replica) {
    const int64_t size = (samples + count - 1 - replica) / count;
    Feed part = *feed;
    for (auto& [name, value] : part) {
      if (program().var(name).type.shape.has_batch()) value = slice_samples(value, start, size);
    }
    programs_[first + replica].bind(part, batch.scopes[first + replica]);
    start += batch.samples_of.emplace_back(size);
  }
}

void ReplicaGroup::prepare(Batch& batch, std::vector<BatchPart> parts) {
  while (std::ssize(batch.scopes) < replicas()) {
    batch.scopes.emplace_back(programs_[batch.scopes.size()].program());
  }
  batch.parts = std::move(parts);
  batch.shown = std::ranges::find_if(batch.parts,
                                     [](const BatchPart& part) { return part.feed.has_value(); }) -
                batch.parts.begin();
  batch.samples = 0;
  batch.samples_of.clear();
  const int each = replicas() / static_cast<int>(batch.parts.size());
  for (int first = 0; const BatchPart& part : batch.parts)
    bind(batch, part.feed, std::exchange(first, first + each), each);
  run_to_end(blocks_of(kRunsAhead), batch, start(cursors_));
}

void ReplicaGroup::begin_pull(Batch& batch, const ExchangeOptions& options) {
  resume(blocks_of(kRunsInStep), batch, start(batch.cursors));
  send(options);
}

void ReplicaGroup::flush(Batch& batch, const ExchangeOptions& options) {
  batch.samples_of.resize(replicas(), 0);  // if its feed was wrong
  resume(blocks_of(kRunsLast), batch, start(cursors_));
  send(options);
}

void ReplicaGroup::drop_queued() {
  for (Outbox& outbox : outboxes_) outbox.clear();
}

// Runs the batch again, slowly, up to the first op that gives no finite value.
std::string ReplicaGroup::trace(Batch& batch, const std::string& finding) {
  try {
    start(cursors_);
    while (!resume(std::array{std::string(kComputeBlock)}, batch, cursors_, true) && !has_sends()) {
      send({});
      await_replies();
    }
  } catch (const NotFinite& first) {
    drop_queued();
    return fmt::format("{}, and so {}{}", first.what(), finding,
                       origin_of(first.sample, batch.feed(), batch.origins()));
  }
  drop_queued();
  return finding + origin_of(-1, batch.feed(), batch.origins());
}

void ReplicaGroup::compute(Batch& batch) {
  Session& session = client_->session();
  has_shared_ = false;
  for (UpdateWatch& watch : watches_) watch.huge = false;
  const auto drop_out = [&](const std::string& cause) {
    drop_queued();
    // The other trainers' gradients already count on this batch. A job that has failed has its
    // error already, and that may be an interrupt.
    if (has_shared_ && session.trainers() > 1 && session.is_open()) session.abort_and_throw(cause);
  };
  const auto place = [&] {
    const auto each = replicas() / std::ssize(batch.parts);
    const auto trainer = programs_[batch.shown * each].program().attrs.get<int64_t>("trainer");
    return fmt::format("trainer {}, step {}", batch.shown == 0 ? session.rank() : trainer / each,
                       batch.step + 1);
  };
  try {
    run_to_end(blocks_of(kRunsInStep), batch, batch.cursors);
    if (keeps_values_ && workers_->device(0) != nullptr) {
      on_replicas([&](int replica) { workers_->device(replica)->finish(); });
    }
  } catch (const NotFinite& error) {
    drop_queued();
    const std::string finding = trace(batch, error.what());
    const std::string cause = fmt::format("{}: {}", place(), finding);
    drop_out(cause);
    throw BadBatch(cause + ". No weight was changed", batch.step + 1, batch.feed());
  } catch (const Regrouped&) {
    drop_queued();
    throw;
  } catch (const std::exception& error) {
    drop_out(fmt::format("{}: {}", place(), error.what()));
    throw;
  }
}

void ReplicaGroup::run(Feed feed) {
  batch_.step = client_->progress().step();
  std::vector<BatchPart> parts(1);
  parts[0].feed = std::move(feed);
  prepare(batch_, std::move(parts));
  begin_pull(batch_, {.inference = !training_});
  await_replies();
  batch_.step = client_->progress().step();
  compute(batch_);
  if (!training_) return;
  flush(batch_, {.samples = batch_.samples});
  await_replies();
  if (!client_->last_step().overflow().empty()) throw overflow_of(batch_.feed(), {});
}

BadBatch ReplicaGroup::overflow_of(Feed feed, const Origins& origins) const {
  const int64_t step = client_->last_step().applied_at() + 1;
  return {fmt::format("trainer {}, step {}: {}{}. No weight was changed", client_->session().rank(),
                      step, client_->last_step().overflow(), origin_of(-1, feed, origins)),
          step, std::move(feed)};
}

}  // namespace cleave
