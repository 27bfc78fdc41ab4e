#include "engine/kvstore/key.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <optional>

#include "engine/kvstore/row_routes.h"
#include "framework/base/error.h"
#include "framework/base/magnitude.h"
#include "framework/ir/roles.h"
#include "framework/runtime/interrupt.h"
#include "framework/runtime/kernel_context.h"
#include "rpc/protocol/remote_state.h"

namespace cleave {
namespace {

// A worker that has so many calls under way on a key waits for the oldest.
constexpr uint32_t kMostUnderWay = 16;

wire::Exchange& exchange_of(Message& request) {
  return *request.header.mutable_request()->mutable_exchange();
}

Tensor part_for(const Slice& slice, const Tensor& whole) {
  return slice.suffix.empty() ? whole : whole.slice_rows(slice.first_row, slice.rows);
}

JoinOptions join_options(const KeyPlan& plan) {
  return {.plan_attrs = plan.attrs(),
          .pserver_program = [&](int pserver) { return plan.pserver_program(pserver); },
          .line = kMostUnderWay};
}

}  // namespace

float check_finite(const std::string& key, const Tensor& value) {
  const float largest = largest_magnitude(value.read<float>());
  if (std::isfinite(largest)) return largest;
  throw NotFinite(
      fmt::format("the value for '{}' holds NaN or infinity. Nothing was changed", key));
}

class Key::Call final : public Handle::Call {
 public:
  Call(std::shared_ptr<Job> job, std::shared_ptr<Collectives> collectives, std::string name)
      : job_(std::move(job)), collectives_(std::move(collectives)), name_(std::move(name)) {}

  void settle() {
    Session& session = job_->session();
    Session::check_not_in_wait();
    if (settled) return;
    collectives_->flush();
    const auto lock = lock_interruptibly(mutex_);
    if (settled) return;
    std::vector<Message> replies = session.wait(tickets, name_);
    for (size_t i = 0; Message& reply : replies) {
      const wire::Reply& header = reply.header.reply();
      // The request was checked before it left, and other pservers may have taken their part.
      if (!header.error().empty()) {
        session.abort_and_throw(
            fmt::format("{}: {}", session.name_of(tickets[i].pserver), header.error()));
      }
      if (!header.progress().halt().empty()) halt = header.progress().halt();
      for (Value& value : reply.values) parts_.push_back(std::move(value.data));
      ++i;
    }
    const std::string overflow = find_overflow(session, replies);
    settled = true;
    if (!overflow.empty())
      throw NotFinite(fmt::format("{}: {}. Nothing was changed", name_, overflow));
  }

  void finish(std::span<std::byte> out) override {
    settle();
    if (routes) {
      if (parts_.size() != tickets.size()) fail("a reply has the wrong number of values");
      routes->gather(parts_, reinterpret_cast<float*>(out.data()));
      return;
    }
    for (const Tensor& part : parts_) {
      if (part.bytes().size() > out.size()) fail("a reply is too long");
      std::copy_n(part.bytes().data(), part.bytes().size(), out.data());
      out = out.subspan(part.bytes().size());
    }
    if (!out.empty()) fail("a reply is too short");
  }

  std::vector<Session::Ticket> tickets;
  std::optional<RowRoutes> routes;
  bool changes = false;
  std::atomic<bool> settled = false;
  std::string halt;  // once settled

 private:
  std::shared_ptr<Job> job_;
  std::shared_ptr<Collectives> collectives_;
  std::string name_;
  std::timed_mutex mutex_;
  std::vector<Tensor> parts_;
};

Key::Key(KeyPlan plan, std::shared_ptr<Job> job, std::shared_ptr<Collectives> collectives)
    : plan_(std::move(plan)),
      job_(std::move(job)),
      collectives_(std::move(collectives)),
      client_(job_->session(), join_options(plan_)) {}

std::shared_ptr<Key::Call> Key::new_call(const char* verb) const {
  return std::make_shared<Call>(job_, collectives_, fmt::format("{}('{}')", verb, name()));
}

void Key::send(const std::shared_ptr<Call>& call, std::vector<Message> requests) {
  const auto lock = lock_interruptibly(mutex_);
  if (left_) fail("this worker no longer has the key '{}'", name());
  // A pserver answers a worker's calls on a key in order, so those before a settled one are done.
  const auto is_settled = [](const auto& earlier) { return earlier->settled.load(); };
  while (under_way_.size() >= kMostUnderWay || std::ranges::any_of(under_way_, is_settled)) {
    under_way_.front()->settle();
    if (halt_.empty()) halt_ = under_way_.front()->halt;
    under_way_.pop_front();
  }
  if (call->changes && !halt_.empty()) throw Error(halt_);
  for (size_t i = 0; const Slice& slice : plan_.slices()) {
    call->tickets.push_back(client_.post(slice.pserver, std::move(requests[i++])));
  }
  under_way_.push_back(call);
}

std::vector<Message> Key::push_requests(VarKind kind) const {
  Message request;
  exchange_of(request).set_phase(std::string(kStepPhase));
  exchange_of(request).add_pushes()->add_names(plan_.input_name(kind, job_->session().rank()));
  return std::vector(plan_.slices().size(), request);
}

Handle Key::send_push(std::vector<Message> requests, float largest) {
  for (Message& request : requests) exchange_of(request).set_huge(largest >= UpdateWatch::kHuge);
  const std::shared_ptr<Call> call = new_call("push");
  call->changes = true;
  send(call, std::move(requests));
  return {call, dense({0})};
}

Handle Key::push(const Tensor& value) {
  const Type& type = plan_.var().type;
  if (plan_.var().is_table()) fail("'{}' is a table, so a push needs row ids", name());
  if (const Type given = dense(value.shape(), value.dtype()); given != type) {
    fail("cannot push {} to '{}', which is {}", to_string(given), name(), to_string(type));
  }
  const float largest = check_finite(name(), value);
  std::vector<Message> requests = push_requests(VarKind::kDense);
  for (size_t i = 0; const Slice& slice : plan_.slices()) {
    requests[i++].values = {part_for(slice, value)};
  }
  return send_push(std::move(requests), largest);
}

Handle Key::push_rows(const ArrayView& rows, std::span<const int64_t> ids) {
  const RowRoutes routes(plan_, ids);
  if (const Type type = dense(plan_.var().type.shape.with_rows(std::ssize(ids)));
      rows.type != type) {
    fail("cannot push {} to '{}': a row for each id makes {}", to_string(rows.type), name(),
         to_string(type));
  }
  std::vector<Message> requests = push_requests(VarKind::kSparseRows);
  float largest = 0;
  for (size_t i = 0;
       Tensor& sums : routes.scatter(reinterpret_cast<const float*>(rows.bytes.data()))) {
    largest = std::max(largest, check_finite(name(), sums));
    requests[i].values = {Value::sparse(routes.ids_of(i), std::move(sums))};
    ++i;
  }
  return send_push(std::move(requests), largest);
}

Handle Key::sit_out() {
  std::vector<Message> requests = push_requests(VarKind::kDense);
  for (Message& request : requests) exchange_of(request).mutable_pushes(0)->clear_names();
  return send_push(std::move(requests), 0);
}

Handle Key::pull() {
  if (plan_.var().is_table()) fail("'{}' is a table, so a pull needs row ids", name());
  std::vector<Message> requests;
  for (const Slice& slice : plan_.slices()) {
    exchange_of(requests.emplace_back()).add_recvs(slice.name());
  }
  const std::shared_ptr<Call> call = new_call("pull");
  send(call, std::move(requests));
  return {call, plan_.var().type};
}

Handle Key::pull_rows(std::span<const int64_t> ids, bool inference) {
  const std::shared_ptr<Call> call = new_call("pull");
  const RowRoutes& routes = call->routes.emplace(plan_, ids);
  std::vector<Message> requests(plan_.slices().size());
  for (size_t i = 0; i < requests.size(); ++i) {
    exchange_of(requests[i]).add_prefetches(plan_.slices()[i].name());
    exchange_of(requests[i]).set_inference(inference);
    requests[i].values = {routes.ids_of(i)};
  }
  send(call, std::move(requests));
  return {call, dense(plan_.var().type.shape.with_rows(std::ssize(ids)))};
}

void Key::await_others() {
  Message request;
  request.header.mutable_request()->mutable_meet()->set_call("the end of the pushes");
  send(new_call("push"), std::vector(plan_.slices().size(), request));
}

void Key::settle() {
  const auto lock = lock_interruptibly(mutex_);
  for (const std::shared_ptr<Call>& call : under_way_) call->settle();
}

void Key::write(const Tensor& value) {
  std::vector<remote::SliceValue> slices;
  for (const Slice& slice : plan_.slices()) {
    slices.push_back({slice.pserver, slice.first_row, part_for(slice, value)});
  }
  remote::write(client_, name(), slices);
}

void Key::leave() {
  if (const auto lock = lock_interruptibly(mutex_); !std::exchange(left_, true)) client_.leave();
}

}  // namespace cleave
