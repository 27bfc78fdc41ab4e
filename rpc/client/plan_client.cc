#include "rpc/client/plan_client.h"

#include <algorithm>

#include "framework/base/error.h"
#include "framework/ir/binary.h"
#include "framework/ir/roles.h"
#include "rpc/cluster/coordinator.h"
#include "rpc/wire/description.h"

namespace cleave {

PlanClient::PlanClient(Session& session, const JoinOptions& options)
    : session_(&session),
      plan_(session.number_plan()),
      sync_(options.plan_attrs.get<std::string>("mode") == "sync"),
      bfloat16_(options.bfloat16) {
  try {
    join(options);
    is_waiting_to_return_ = returning_ && sync_;
  } catch (const Error& error) {
    session.abort_and_throw(error.what());
  }
}

void PlanClient::join(const JoinOptions& options) {
  Message request;
  wire::Join& join = *request.as_request().mutable_join();
  join.set_fingerprint(options.plan_attrs.get<std::string>("plan"));
  join.set_roll_call(options.roll_call);
  join.set_saves(options.saves);
  join.set_save_steps(options.save_steps);
  join.set_save_seconds(options.save_seconds);
  join.set_queue(options.queue);
  std::string description;
  const auto describe = [&]() -> const std::string& {
    if (!description.empty()) return description;
    description = describe_plan(options.plan_attrs);
    return options.source_text ? description += options.source_text() : description;
  };

  Requests requests = to_all(request);
  std::optional<int> unaware;
  // The first round asks who has the program already, and the second brings it to the others.
  for (int round = 0; round < 2; ++round) {
    const std::vector<Message> replies = ask(requests, "joining the plan");
    const auto asked = std::exchange(requests, {});
    for (size_t i = 0; i < replies.size(); ++i) {
      const wire::Reply& reply = replies[i].header.reply();
      const int pserver = asked[i].first;
      if (reply.status() == wire::PLAN_DIFFERS) {
        fail("the plan of trainer {} differs from the job's: {}", session_->rank(),
             first_difference(describe(), replies[i].values.at(0).data.as_bytes_view()));
      }
      if (reply.joined().returning()) {
        returning_ = true;
        if (pserver == Coordinator::kPserver) calls_made_before_ = reply.joined().calls_made();
      } else {
        unaware = pserver;
      }
      if (returning_ && unaware) {
        fail("trainer {} returns to the job, but {} was restarted too and has lost its state",
             session_->rank(), session_->name_of(*unaware));
      }
      if (reply.status() != wire::NEEDS_PROGRAM) continue;
      if (!options.pserver_program) {
        fail(
            "{} has no program: run plan.pserver_program({}) there with an Executor, or train "
            "with a Trainer, which brings it",
            session_->name_of(pserver), pserver);
      }
      requests.emplace_back(pserver, request).second.values = {
          Tensor::of_bytes(to_binary(options.pserver_program(pserver))),
          Tensor::of_bytes(describe())};
    }
  }
}

Session::Ticket PlanClient::post(int pserver, Message request) {
  wire::Request& header = request.as_request();
  header.set_plan(plan_);
  header.set_changes(changes_);
  if (pserver == Coordinator::kPserver && !positions_.empty()) {
    for (wire::Position& position : std::exchange(positions_, {}))
      *header.add_positions() = std::move(position);
  }
  return session_->post(pserver, std::move(request));
}

PlanClient::Requests PlanClient::to_all(const Message& request) const {
  Requests requests(session_->pservers());
  for (int pserver = 0; auto& entry : requests) entry = {pserver++, request};
  return requests;
}

void PlanClient::note(const Replies& replies) {
  const std::string halt = progress_.halt().empty() ? replies.halt : progress_.halt();
  if (halt != progress_.halt() && halt != own_halt_) session_->note_others_failure();
  if (replies.progress) progress_ = *replies.progress;
  progress_.set_halt(halt);
  huge_ |= replies.huge;
  spills_ |= replies.spills;
}

std::vector<Message> PlanClient::wait(std::span<const Session::Ticket> tickets,
                                      const std::string& call,
                                      const std::function<void()>& meanwhile) {
  return session_->wait(tickets, call, [&] {
    while_waiting_(0);
    if (meanwhile) meanwhile();
  });
}

std::vector<Message> PlanClient::ask(Requests requests, const std::string& call,
                                     const std::function<void()>& meanwhile) {
  return collect(std::move(requests), call, meanwhile).messages;
}

Message PlanClient::meet(const Requests& requests, const std::string& call,
                         const std::function<void()>& meanwhile) {
  const std::vector<wire::Position> positions = positions_;
  while (true) {
    Replies replies = collect(requests, call, meanwhile);
    Message& reply = replies.messages[Coordinator::kPserver];
    if (replies.is_interrupted) regroup();
    if (reply.header.reply().status() != wire::INTERRUPTED) {
      last_meeting_ = reply.header.reply().progress();
      return std::move(reply);
    }
    positions_ = positions;
  }
}

Replies PlanClient::collect(Requests requests, const std::string& call,
                            const std::function<void()>& meanwhile) {
  finish_exchange();
  std::vector<Session::Ticket> tickets;
  tickets.reserve(requests.size());
  for (auto& [pserver, request] : requests) tickets.push_back(post(pserver, std::move(request)));
  Replies replies(*session_, tickets, wait(tickets, call, meanwhile));
  note(replies);
  if (!replies.error.empty()) throw Error(replies.error);
  return replies;
}

Message PlanClient::ask_coordinator(Message request, const std::string& call) {
  return std::move(ask({{Coordinator::kPserver, std::move(request)}}, call)[0]);
}

Exchange PlanClient::send(std::span<Outbox> outboxes, const ExchangeOptions& options) {
  return {*session_, std::bind_front(&PlanClient::post, this), outboxes, options, frozen_};
}

void PlanClient::begin_exchange(std::span<Outbox> outboxes, ExchangeOptions options) {
  finish_exchange();
  options.huge |= huge_;
  options.bfloat16 = bfloat16_;
  options.waits = !spills_;
  options.goal = stand_in_ ? 1 : goal_;
  options.stand_in = stand_in_ ? &*stand_in_ : nullptr;
  Exchange exchange = send(outboxes, options);
  if (exchange.empty()) return;
  if (!exchange.phase().empty()) pushed_goal_ = options.goal;
  ++exchanges_;
  under_way_ = std::move(exchange);
}

void PlanClient::send_ahead(int pserver, std::vector<Value> values) {
  Message message{.values = std::move(values), .bfloat16 = bfloat16_};
  message.header.mutable_ahead();
  session_->send_ahead(pserver, std::move(message));
}

void PlanClient::expect(std::span<Outbox> outboxes) {
  std::map<int, Message> messages;
  for (Outbox& outbox : outboxes) {
    for (const Outbox::Prefetch& prefetch : outbox.prefetches) {
      Message& message = messages[prefetch.pserver];
      message.header.mutable_expect()->set_plan(plan_);
      message.header.mutable_expect()->add_tables(*prefetch.table);
      message.values.emplace_back(prefetch.ids);
    }
    outbox.clear();
  }
  for (auto& [pserver, message] : messages) session_->tell(pserver, std::move(message));
}

void PlanClient::finish_exchange() {
  std::optional<Exchange> exchange = std::exchange(under_way_, std::nullopt);
  if (!exchange) return;
  Seconds waited = 0;
  const Replies replies = exchange->finish(
      exchange->phase().empty() ? "a pull" : fmt::format("step {}", progress_.step() + 1),
      [&] { while_waiting_(waited += kTick); });
  note(replies);
  const bool is_step = exchange->phase() == kStepPhase;
  if (replies.is_interrupted) end_interrupted(replies, is_step);
  if (!is_step || stand_in_) return;
  last_step_ = progress_;
  last_step_.set_overflow(replies.overflow);
}

void PlanClient::end_interrupted(const Replies& replies, bool is_step) {
  if (goal_ == 0) {
    const auto told = std::ranges::find(replies.messages, true, [](const Message& reply) {
      return reply.header.reply().has_changes();
    });
    const wire::Change& loss = *told->header.reply().changes().changes().rbegin();
    session_->abort_and_throw(
        fmt::format("trainer {} {}, and no other process can compute batches that are its own",
                    loss.rank(), loss.reason()));
  }
  const auto applied = std::ranges::find(replies.messages, wire::OK, [](const Message& reply) {
    return reply.header.reply().status();
  });
  const bool was_applied = is_step && applied != replies.messages.end() && replies.overflow.empty();
  if (was_applied) last_step_ = applied->header.reply().progress();
  regroup();
  throw Regrouped(was_applied);
}

std::optional<wire::Barrier> PlanClient::describe_call(const std::string& call, Urgency urgency) {
  wire::Barrier barrier;
  if (is_waiting_to_return_) return std::nullopt;
  if (urgency == Urgency::kOrdinary) {
    barrier.set_number(++calls_);
    if (calls_ <= calls_made_before_) return std::nullopt;
  }
  barrier.set_call(call);
  barrier.set_urgency(static_cast<int>(urgency));
  barrier.set_ends_pass(urgency == Urgency::kEndOfPass);
  barrier.set_in_callback(urgency == Urgency::kInsidePass);
  barrier.set_saves(urgency == Urgency::kPeriodicSave);
  return barrier;
}

PlanClient::Gathered PlanClient::barrier(const std::string& call, Urgency urgency,
                                         std::vector<Value> values,
                                         const std::function<void()>& meanwhile) {
  const std::optional<wire::Barrier> barrier = describe_call(call, urgency);
  if (is_waiting_to_return_) return {{session_->rank(), std::move(values)}};
  return barrier ? gather(*barrier, std::move(values), meanwhile) : Gathered();
}

PlanClient::Gathered PlanClient::gather(const wire::Barrier& barrier, std::vector<Value> values,
                                        const std::function<void()>& meanwhile) {
  Message request;
  *request.as_request().mutable_barrier() = barrier;
  // A sync pserver must know who sits out. An async one takes pushes as they come.
  Requests requests = sync_ ? to_all(request) : Requests{{Coordinator::kPserver, request}};
  requests[Coordinator::kPserver].second.values = std::move(values);
  finish_exchange();
  // The others may write or load meanwhile.
  frozen_.clear();
  const Message reply = meet(requests, barrier.call(), meanwhile);

  Gathered gathered;
  std::span<const Value> left = reply.values;
  const wire::Reply::Gathered& header = reply.header.reply().gathered();
  for (int i = 0; i < std::min(header.ranks_size(), header.values_size()); ++i) {
    const size_t count = std::min<size_t>(header.values(i), left.size());
    gathered[static_cast<int>(header.ranks(i))].assign(left.begin(), left.first(count).end());
    left = left.subspan(count);
  }
  return gathered;
}

std::string PlanClient::jointly(const std::string& call, Urgency urgency,
                                const std::vector<Value>& values,
                                const std::function<std::string(const Gathered&)>& task,
                                bool needs_no_idle) {
  std::optional<wire::Barrier> opening = describe_call(call, urgency);
  if (!opening) return {};
  opening->set_to_first_only(true);
  opening->set_needs_no_idle(needs_no_idle);
  const auto run_task = [&](const Gathered& gathered) -> std::vector<Value> {
    try {
      return {Tensor::of_bytes(task(gathered)), Tensor::of_bytes("")};
    } catch (const std::exception& error) {
      if (!session_->is_open()) throw;
      return {Tensor::of_bytes(""), Tensor::of_bytes(error.what())};
    }
  };
  std::vector<Value> outcome;
  while (outcome.size() != 2) {
    const Gathered gathered = gather(*opening, values);
    if (gathered.empty()) fail("the reply to {} names no trainer", call);
    const int leader = gathered.begin()->first;
    outcome = leader == session_->rank() ? run_task(gathered) : std::vector<Value>();
    outcome = barrier(call, Urgency::kConclusion, std::move(outcome))[leader];
  }
  if (outcome[1].data.size() > 0) throw Error(std::string(outcome[1].data.as_bytes_view()));
  return std::string(outcome[0].data.as_bytes_view());
}

void PlanClient::hold_job(const std::string& cause) {
  Message request;
  request.as_request().mutable_barrier()->set_call(cause);
  request.as_request().mutable_barrier()->set_last(true);
  meet({{Coordinator::kPserver, request}}, "the last save");
}

void PlanClient::tell_all(const std::function<void(wire::Request&)>& fill) {
  Message request;
  request.as_request().set_plan(plan_);
  fill(request.as_request());
  session_->tell_all(request);
}

void PlanClient::halt(const std::string& reason) {
  tell_all([&](wire::Request& request) { request.set_halt(own_halt_ = reason); });
}

void PlanClient::drain(const std::string& reason) {
  Message request;
  request.as_request().set_drain(own_halt_ = reason);
  request.as_request().set_plan(plan_);
  session_->tell(Coordinator::kPserver, std::move(request));
}

void PlanClient::await_drain(const std::string& reason) {
  Message request;
  request.as_request().set_drain(own_halt_ = reason);
  ask_coordinator(request, "leaving the job");
}

void PlanClient::stop_others() { tell_all(&wire::Request::mutable_stop); }

void PlanClient::leave() { tell_all(&wire::Request::mutable_leave); }

bool PlanClient::leave_if_saved(bool ends_well) {
  Message request;
  request.as_request().set_leave_if_saved(ends_well);
  const bool has_left = ask_coordinator(request, "close").header.reply().yes();
  if (has_left) leave();
  return has_left;
}

}  // namespace cleave
