#include "rpc/protocol/plan_client.h"

#include <algorithm>

#include "framework/base/error.h"
#include "framework/ir/binary.h"
#include "framework/ir/roles.h"
#include "rpc/protocol/description.h"

namespace cleave {
namespace {

wire::Exchange& exchange_of(Message& request) {
  return *request.header.mutable_request()->mutable_exchange();
}

const std::string& overflow_in(const Message& reply) {
  return reply.header.reply().progress().overflow();
}

std::string first_overflow(std::span<const Message> replies) {
  const auto found = std::ranges::find_if_not(replies, &std::string::empty, overflow_in);
  return found == replies.end() ? "" : overflow_in(*found);
}

}  // namespace

std::string find_overflow(Session& session, std::span<const Message> replies) {
  std::string overflow = first_overflow(replies);
  if (!overflow.empty() && std::ranges::any_of(replies, &std::string::empty, overflow_in)) {
    session.abort_and_throw(overflow + ". Other pservers have applied their parts of this push");
  }
  return overflow;
}

PlanClient::PlanClient(Session& session, const JoinOptions& options)
    : session_(&session),
      plan_(session.number_plan()),
      sync_(options.plan_attrs.get<std::string>("mode") == "sync"),
      bfloat16_(options.bfloat16) {
  try {
    join(options);
  } catch (const Error& error) {
    session.abort_and_throw(error.what());
  }
}

void PlanClient::join(const JoinOptions& options) {
  Message request;
  wire::Join& join = *request.header.mutable_request()->mutable_join();
  join.set_fingerprint(options.plan_attrs.get<std::string>("plan"));
  join.set_roll_call(options.roll_call);
  join.set_saves(options.saves);
  join.set_save_steps(options.save_steps);
  join.set_save_seconds(options.save_seconds);
  join.set_line(options.line);
  std::string description;
  const auto describe = [&]() -> const std::string& {
    if (!description.empty()) return description;
    description = describe_plan(options.plan_attrs);
    return options.source_text ? description += options.source_text() : description;
  };

  std::vector<std::pair<int, Message>> requests;
  requests.reserve(session_->pservers());
  for (int pserver = 0; pserver < session_->pservers(); ++pserver) {
    requests.emplace_back(pserver, request);
  }
  std::optional<int> unaware;
  // The first round asks who has the program already, and the second brings it to the others.
  for (int round = 0; round < 2; ++round) {
    const std::vector<Message> replies = ask(requests, "joining the plan");
    const auto asked = std::exchange(requests, {});
    for (size_t i = 0; i < replies.size(); ++i) {
      const wire::Reply& reply = replies[i].header.reply();
      const int pserver = asked[i].first;
      if (reply.mismatch()) {
        fail("the plan of trainer {} differs from the job's: {}", session_->rank(),
             first_difference(describe(), replies[i].values.at(0).data.as_bytes_view()));
      }
      if (reply.counts_size() == 2 && reply.counts(0) == 1) {
        returning_ = true;
        if (pserver == 0) calls_made_before_ = reply.counts(1);
      } else {
        unaware = pserver;
      }
      if (returning_ && unaware) {
        fail("trainer {} returns to the job, but {} was restarted too and has lost its state",
             session_->rank(), session_->name_of(*unaware));
      }
      if (!reply.needs_program()) continue;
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
  wire::Request& header = *request.header.mutable_request();
  header.set_plan(plan_);
  if (pserver == 0 && position_) {
    *header.mutable_position() = *std::exchange(position_, std::nullopt);
  }
  return session_->post(pserver, std::move(request));
}

std::string PlanClient::note(std::span<const Session::Ticket> tickets,
                             std::span<const Message> replies) {
  std::string error;
  for (size_t i = 0; i < replies.size(); ++i) {
    const wire::Reply& reply = replies[i].header.reply();
    if (error.empty() && !reply.error().empty()) {
      error = fmt::format("{}: {}", session_->name_of(tickets[i].pserver), reply.error());
    }
    const std::string halt = progress_.halt().empty() ? reply.progress().halt() : progress_.halt();
    if (tickets[i].pserver == 0 && reply.has_progress()) progress_ = reply.progress();
    progress_.set_halt(halt);
    huge_ |= reply.progress().huge();
  }
  return error;
}

std::vector<Message> PlanClient::ask(std::vector<std::pair<int, Message>> requests,
                                     const std::string& call,
                                     const std::function<void()>& meanwhile) {
  finish_exchange();
  std::vector<Session::Ticket> tickets;
  tickets.reserve(requests.size());
  for (auto& [pserver, request] : requests) tickets.push_back(post(pserver, std::move(request)));
  std::vector<Message> replies = session_->wait(tickets, call, [&] {
    while_waiting_(0);
    if (meanwhile) meanwhile();
  });
  if (const std::string error = note(tickets, replies); !error.empty()) throw Error(error);
  return replies;
}

void PlanClient::add_pushes(const Outbox& outbox) {
  std::map<int, wire::Push*> pushes;
  for (const Outbox::Send& send : outbox.sends) {
    Message& request = parts_[send.pserver].request;
    wire::Push*& push = pushes[send.pserver];
    if (push == nullptr) push = exchange_of(request).add_pushes();
    exchange_of(request).set_phase(outbox.phase);
    push->add_names(*send.name);
    request.values.push_back(send.value);
    phase_ = outbox.phase;
  }
}

// Replicas ask for the same values, which travel once.
void PlanClient::add_recvs(const Outbox& outbox) {
  for (const Outbox::Recv& recv : outbox.recvs) {
    if (const auto kept = frozen_.find(recv.var->name); recv.frozen && kept != frozen_.end()) {
      *recv.answer = kept->second;
      continue;
    }
    Part& part = parts_[recv.pserver];
    const auto same = std::ranges::find_if(
        part.answers, [&](const Part::Answer& other) { return other.var->name == recv.var->name; });
    if (same != part.answers.end()) {
      same->places.push_back(recv.answer);
      continue;
    }
    exchange_of(part.request).add_recvs(recv.var->name);
    part.answers.push_back({recv.var, recv.frozen, {recv.answer}});
  }
}

void PlanClient::add_prefetches(const Outbox& outbox) {
  for (const Outbox::Prefetch& prefetch : outbox.prefetches) {
    Part& part = parts_[prefetch.pserver];
    exchange_of(part.request).add_prefetches(*prefetch.table);
    part.request.values.emplace_back(prefetch.ids);
    part.answers.push_back({prefetch.var, false, {prefetch.answer}});
  }
}

void PlanClient::begin_exchange(std::span<Outbox* const> outboxes, const ExchangeOptions& options) {
  finish_exchange();
  parts_.clear();
  phase_.clear();
  for (const Outbox* outbox : outboxes) add_pushes(*outbox);
  for (const Outbox* outbox : outboxes) add_recvs(*outbox);
  for (const Outbox* outbox : outboxes) add_prefetches(*outbox);
  for (Outbox* outbox : outboxes) outbox->clear();
  if (!parts_.empty() && parts_.rbegin()->first >= session_->pservers()) {
    fail("the job has no pserver {}", parts_.rbegin()->first);
  }
  if (!parts_.empty()) ++exchanges_;
  for (auto& [pserver, part] : parts_) {
    wire::Exchange& exchange = exchange_of(part.request);
    exchange.set_inference(options.inference);
    exchange.set_samples(options.samples);
    exchange.set_stop(options.stop);
    exchange.set_report(options.report);
    exchange.set_huge(options.huge || huge_);
    part.request.bfloat16 = bfloat16_ && !options.inference && phase_ != kReducePhase;
    exchange.set_bfloat16(part.request.bfloat16);
    under_way_.push_back(post(pserver, std::move(part.request)));
  }
}

void PlanClient::deliver(const Part& part, const Message& reply) {
  if (reply.values.size() != part.answers.size()) fail("a reply has the wrong number of values");
  for (size_t i = 0; i < part.answers.size(); ++i) {
    const Part::Answer& answer = part.answers[i];
    check_value(reply.values[i], answer.var->type);
    for (Value* place : answer.places) *place = reply.values[i];
    if (answer.frozen) frozen_[answer.var->name] = reply.values[i];
  }
}

std::vector<Message> PlanClient::await_replies(std::span<const Session::Ticket> tickets) {
  Seconds waited = 0;
  std::vector<Message> replies = session_->wait(
      tickets, phase_.empty() ? "a pull" : fmt::format("step {}", progress_.step() + 1),
      [&] { while_waiting_(waited += kTick); });
  if (const std::string error = note(tickets, replies); !error.empty()) {
    // Other pservers may have taken their part of the push.
    if (!phase_.empty()) session_->abort_and_throw(error);
    throw Error(error);
  }
  return replies;
}

void PlanClient::finish_exchange() {
  if (under_way_.empty()) return;
  std::vector<Session::Ticket> tickets = std::exchange(under_way_, {});
  std::vector<Message> replies = await_replies(tickets);
  if (replies[0].header.reply().tried()) {
    Message verdict;
    exchange_of(verdict).mutable_verdict()->set_overflow(first_overflow(replies));
    for (Session::Ticket& ticket : tickets) ticket = post(ticket.pserver, verdict);
    replies = await_replies(tickets);
  }
  if (phase_ == kStepPhase) {
    last_step_ = progress_;
    last_step_.set_overflow(find_overflow(*session_, replies));
  }
  for (size_t i = 0; i < tickets.size(); ++i) deliver(parts_.at(tickets[i].pserver), replies[i]);
}

std::optional<wire::Meet> PlanClient::describe_call(const std::string& call, Urgency urgency) {
  wire::Meet meet;
  if (urgency == Urgency::kOrdinary) {
    meet.set_number(++calls_);
    if (calls_ <= calls_made_before_) return std::nullopt;
  }
  meet.set_call(call);
  meet.set_urgency(static_cast<int>(urgency));
  meet.set_ends_pass(urgency == Urgency::kEndOfPass);
  meet.set_in_callback(urgency == Urgency::kInsidePass);
  meet.set_saves(urgency == Urgency::kPeriodicSave);
  return meet;
}

PlanClient::Gathered PlanClient::meet(const std::string& call, Urgency urgency,
                                      std::vector<Value> values,
                                      const std::function<void()>& meanwhile) {
  const std::optional<wire::Meet> meet = describe_call(call, urgency);
  return meet ? gather(*meet, std::move(values), meanwhile) : Gathered();
}

PlanClient::Gathered PlanClient::gather(const wire::Meet& meet, std::vector<Value> values,
                                        const std::function<void()>& meanwhile) {
  Message request;
  *request.header.mutable_request()->mutable_meet() = meet;
  // A sync pserver must know who sits out. An async one takes pushes as they come.
  std::vector<std::pair<int, Message>> requests;
  requests.reserve(session_->pservers());
  for (int pserver = 0; pserver < (sync_ ? session_->pservers() : 1); ++pserver) {
    requests.emplace_back(pserver, request);
  }
  requests[0].second.values = std::move(values);
  finish_exchange();
  // The others may write or load meanwhile.
  frozen_.clear();
  const Message reply = std::move(ask(std::move(requests), meet.call(), meanwhile)[0]);

  Gathered gathered;
  std::span<const Value> left = reply.values;
  const wire::Reply& header = reply.header.reply();
  for (int i = 0; i < std::min(header.ranks_size(), header.counts_size()); ++i) {
    const size_t count = std::min<size_t>(header.counts(i), left.size());
    gathered[static_cast<int>(header.ranks(i))].assign(left.begin(), left.first(count).end());
    left = left.subspan(count);
  }
  return gathered;
}

std::string PlanClient::jointly(const std::string& call, Urgency urgency,
                                const std::vector<Value>& values,
                                const std::function<std::string(const Gathered&)>& lead,
                                bool needs_no_idle) {
  std::optional<wire::Meet> opening = describe_call(call, urgency);
  if (!opening) return {};
  opening->set_to_first_only(true);
  opening->set_needs_no_idle(needs_no_idle);
  const auto try_to_lead = [&](const Gathered& gathered) -> std::vector<Value> {
    try {
      return {Tensor::of_bytes(lead(gathered)), Tensor::of_bytes("")};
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
    outcome = leader == session_->rank() ? try_to_lead(gathered) : std::vector<Value>();
    outcome = meet(call, Urgency::kConclusion, std::move(outcome))[leader];
  }
  if (outcome[1].data.size() > 0) throw Error(std::string(outcome[1].data.as_bytes_view()));
  return std::string(outcome[0].data.as_bytes_view());
}

void PlanClient::hold_job(const std::string& cause) {
  Message request;
  request.header.mutable_request()->mutable_meet()->set_call(cause);
  request.header.mutable_request()->mutable_meet()->set_last(true);
  ask({{0, request}}, "the last save");
}

void PlanClient::halt(const std::string& reason) {
  Message request;
  request.header.mutable_request()->set_plan(plan_);
  request.header.mutable_request()->set_halt(reason);
  session_->tell_all(request);
}

bool PlanClient::leave_if_saved(bool ends_well) {
  Message request;
  request.header.mutable_request()->set_leave_if_saved(ends_well);
  if (std::ranges::count(ask({{0, request}}, "close")[0].header.reply().counts(), 1) > 0) {
    return false;
  }
  leave();
  return true;
}

void PlanClient::stop_others() {
  Message request;
  request.header.mutable_request()->set_plan(plan_);
  request.header.mutable_request()->mutable_stop();
  session_->tell_all(request);
}

void PlanClient::leave() {
  Message request;
  request.header.mutable_request()->set_plan(plan_);
  request.header.mutable_request()->mutable_leave();
  session_->tell_all(request);
}

}  // namespace cleave
