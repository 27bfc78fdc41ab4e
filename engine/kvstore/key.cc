#include "engine/kvstore/key.h"

#include <algorithm>
#include <atomic>
#include <cmath>

#include "framework/base/error.h"
#include "framework/base/magnitude.h"
#include "framework/base/rows.h"
#include "framework/base/simd.h"
#include "framework/ir/roles.h"
#include "framework/runtime/interrupt.h"
#include "framework/runtime/routes.h"
#include "framework/runtime/variables.h"
#include "framework/tables/id_index.h"
#include "rpc/client/remote_state.h"

namespace cleave {
namespace {

// A worker that has so many calls under way on a key waits for the oldest.
constexpr uint32_t kMostUnderWay = 16;

// An id travels once, however often it is listed, and a table's padding id does not travel.
struct DistinctIds {
  DistinctIds(const Var& var, std::span<const int64_t> listed) : positions(listed.size()) {
    if (var.type.shape.rank() == 0) fail("'{}' is one number, and has no rows", var.name);
    check_ids(listed, var);
    thread_local IdIndex index;
    index.restart(var.padding_id());
    index.find_positions(listed, positions);
    ids = Tensor::of<int64_t>({std::ssize(index.distinct())}, index.distinct());
  }

  Tensor ids;
  std::vector<int64_t> positions;  // of each listed id among those, or -1
};

Routes routes_of(const KeyPlan& plan, const Tensor& ids) {
  const auto list = ids.read<int64_t>();
  if (plan.var().is_table())
    return Routes::by_hash(list, static_cast<int>(plan.slices().size()), plan.var().shards());
  Ints rows;
  for (const Slice& slice : plan.slices()) rows.push_back(slice.rows);
  return Routes::by_rows(list, rows);
}

Tensor add_up_repeats(const float* rows, std::span<const int64_t> positions, const Shape& shape) {
  Tensor sums;
  vectorized([=, to = sums.reset<float>(shape).data(), width = shape.row_size()] {
    for (int64_t i = 0, seen = 0; i < std::ssize(positions); ++i) {
      if (positions[i] == seen) {
        copy_row(to + (seen++ * width), rows + (i * width), width);
      } else if (positions[i] >= 0) {
        add_row(to + (positions[i] * width), rows + (i * width), width);
      }
    }
  });
  return sums;
}

void repeat_rows(const Tensor& rows, std::span<const int64_t> positions, float* to) {
  vectorized([=, from = rows.read<float>().data(), width = rows.row_size()] {
    for (int64_t i = 0; i < std::ssize(positions); ++i) {
      positions[i] < 0 ? zero_row(to + (i * width), width)
                       : copy_row(to + (i * width), from + (positions[i] * width), width);
    }
  });
}

}  // namespace

float check_finite(const std::string& key, const Tensor& value) {
  const float largest = largest_magnitude(value.read<float>());
  if (std::isfinite(largest)) return largest;
  throw NotFinite(
      fmt::format("the value for '{}' holds NaN or infinity. Nothing was changed", key));
}

class Key::Call {
 public:
  Call(const Key& key, const char* verb)
      : answers(key.plan_.slices().size()),
        job_(key.job_),
        collectives_(key.collectives_),
        name_(fmt::format("{}('{}')", verb, key.name())) {}

  void settle() {
    Session& session = job_->session();
    Session::check_not_in_wait();
    if (settled) return;
    collectives_->flush();
    const auto lock = lock_interruptibly(mutex_);
    if (settled) return;
    std::string overflow;
    try {
      Replies replies = await(name_);
      halt = std::move(replies.halt);
      overflow = std::move(replies.overflow);
    } catch (const Error& error) {
      // The request was checked before it left, and later ones are on their way already.
      if (session.is_open()) session.abort_and_throw(error.what());
      throw;
    }
    settled = true;
    if (!overflow.empty())
      throw NotFinite(fmt::format("{}: {}. Nothing was changed", name_, overflow));
  }

  void finish(std::span<std::byte> out) {
    settle();
    if (!write_result) return;
    std::vector<Tensor> parts(answers.size());
    std::ranges::transform(answers, parts.begin(), &Value::data);
    write_result(parts, out);
  }

  std::function<Replies(const std::string& call)> await;
  std::vector<Value> answers;  // from each slice
  std::function<void(std::span<const Tensor> parts, std::span<std::byte> out)> write_result;
  std::atomic<bool> settled = false;
  std::string halt;  // once settled

 private:
  std::shared_ptr<Job> job_;
  std::shared_ptr<Collectives> collectives_;
  std::string name_;
  std::timed_mutex mutex_;
};

Key::Key(KeyPlan plan, std::shared_ptr<Job> job, std::shared_ptr<Collectives> collectives)
    : plan_(std::move(plan)),
      job_(std::move(job)),
      collectives_(std::move(collectives)),
      client_(job_->session(),
              {.plan_attrs = plan_.attrs(),
               .pserver_program = [&](int pserver) { return plan_.pserver_program(pserver); },
               .queue = kMostUnderWay}) {
  for (const Slice& slice : plan_.slices()) {
    const Shape& whole = plan_.var().type.shape;
    slices_.push_back({.name = slice.name(),
                       .type = dense(slice.suffix.empty() ? whole : whole.with_rows(slice.rows))});
  }
}

std::unique_lock<std::timed_mutex> Key::await_turn(bool pushes) {
  auto lock = lock_interruptibly(mutex_);
  if (left_) fail("this worker no longer has the key '{}'", name());
  // A pserver answers a worker's calls on a key in order, so those before a settled one are done.
  const auto is_settled = [](const auto& earlier) { return earlier->settled.load(); };
  while (under_way_.size() >= kMostUnderWay || std::ranges::any_of(under_way_, is_settled)) {
    under_way_.front()->settle();
    if (halt_.empty()) halt_ = under_way_.front()->halt;
    under_way_.pop_front();
  }
  if (pushes && !halt_.empty()) throw Error(halt_);
  return lock;
}

void Key::exchange(const std::shared_ptr<Call>& call, Outbox& outbox,
                   const ExchangeOptions& options) {
  const auto lock = await_turn(!outbox.sends.empty());
  call->await = [sent = client_.send({&outbox, 1}, options)](const auto& name) mutable {
    return sent.finish(name);
  };
  under_way_.push_back(call);
}

Handle Key::send_push(std::vector<Value> gradients, float largest) {
  const int rank = job_->session().rank();
  const std::string weight = plan_.weight_name(rank);
  const Names names = gradients.empty() ? Names() : plan_.gradient_names(gradients[0].kind, rank);
  Outbox outbox;
  outbox.phase = kStepPhase;
  for (size_t i = 0; const Slice& slice : plan_.slices()) {
    outbox.sends.push_back(
        {slice.pserver, &weight, Tensor::scalar(gradients.empty() ? 0.0F : 1.0F)});
    if (!gradients.empty())
      outbox.sends.push_back({slice.pserver, &names[i], std::move(gradients[i])});
    ++i;
  }
  const auto call = std::make_shared<Call>(*this, "push");
  const float huge =
      plan_.var().is_float16() ? UpdateWatch::kHugeFactorOfFloat16 : UpdateWatch::kHuge;
  exchange(call, outbox, {.huge = largest >= huge});
  return {std::bind_front(&Call::finish, call), dense({0})};
}

Handle Key::push(const Tensor& value) {
  const Type& type = plan_.var().type;
  if (plan_.var().is_table()) fail("'{}' is a table, so a push needs row ids", name());
  if (const Type given = dense(value.shape(), value.dtype()); given != type) {
    fail("cannot push {} to '{}', which is {}", to_string(given), name(), to_string(type));
  }
  std::vector<Value> parts;
  for (const Slice& slice : plan_.slices()) parts.emplace_back(remote::part_for(slice, value));
  return send_push(std::move(parts), check_finite(name(), value));
}

Handle Key::push_rows(const ArrayView& rows, std::span<const int64_t> ids) {
  const DistinctIds distinct(plan_.var(), ids);
  const Shape& whole = plan_.var().type.shape;
  if (const Type type = dense(whole.with_rows(std::ssize(ids))); rows.type != type) {
    fail("cannot push {} to '{}': a row for each id makes {}", to_string(rows.type), name(),
         to_string(type));
  }
  const Tensor sums = add_up_repeats(reinterpret_cast<const float*>(rows.bytes.data()),
                                     distinct.positions, whole.with_rows(distinct.ids.size()));
  const float largest = check_finite(name(), sums);
  return send_push(routes_of(plan_, distinct.ids).split(Value::sparse(distinct.ids, sums)),
                   largest);
}

Handle Key::sit_out() { return send_push({}, 0); }

Handle Key::pull() {
  if (plan_.var().is_table()) fail("'{}' is a table, so a pull needs row ids", name());
  const auto call = std::make_shared<Call>(*this, "pull");
  call->write_result = [](std::span<const Tensor> parts, std::span<std::byte> out) {
    for (std::byte* to = out.data(); const Tensor& part : parts) {
      to = std::copy_n(part.bytes().data(), part.bytes().size(), to);
    }
  };
  Outbox outbox;
  for (size_t i = 0; i < slices_.size(); ++i) {
    outbox.recvs.push_back({plan_.slices()[i].pserver, &slices_[i], false, &call->answers[i]});
  }
  exchange(call, outbox, {});
  return {std::bind_front(&Call::finish, call), plan_.var().type};
}

Handle Key::pull_rows(std::span<const int64_t> ids, bool inference) {
  DistinctIds distinct(plan_.var(), ids);
  const int64_t width = plan_.var().type.shape.row_size();
  Routes routes = routes_of(plan_, distinct.ids);
  const auto call = std::make_shared<Call>(*this, "pull");
  Outbox outbox;
  for (size_t i = 0; Value& part : routes.split(distinct.ids)) {
    outbox.prefetches.push_back({plan_.slices()[i].pserver, &slices_[i].name, std::move(part.data),
                                 dense({kDynamic, width}), &call->answers[i]});
    ++i;
  }
  call->write_result = [width, routes = std::move(routes),
                        positions = std::move(distinct.positions)](std::span<const Tensor> parts,
                                                                   std::span<std::byte> out) {
    repeat_rows(routes.merge(parts, width), positions, reinterpret_cast<float*>(out.data()));
  };
  exchange(call, outbox, {.inference = inference});
  return {std::bind_front(&Call::finish, call),
          dense(plan_.var().type.shape.with_rows(std::ssize(ids)))};
}

void Key::await_others() {
  const auto call = std::make_shared<Call>(*this, "push");
  const auto lock = await_turn(false);
  Message request;
  request.as_request().mutable_barrier()->set_call("the end of the pushes");
  std::vector<Session::Ticket> tickets;
  for (const Slice& slice : plan_.slices()) tickets.push_back(client_.post(slice.pserver, request));
  call->await = [&session = job_->session(), tickets](const std::string& name) {
    Replies replies(session, tickets, session.wait(tickets, name));
    if (!replies.error.empty()) throw Error(replies.error);
    return replies;
  };
  under_way_.push_back(call);
}

void Key::settle() {
  const auto lock = lock_interruptibly(mutex_);
  for (const std::shared_ptr<Call>& call : under_way_) call->settle();
}

void Key::leave() {
  if (const auto lock = lock_interruptibly(mutex_); !std::exchange(left_, true)) client_.leave();
}

}  // namespace cleave
