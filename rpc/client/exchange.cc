#include "rpc/client/exchange.h"

#include <algorithm>

#include "framework/base/error.h"
#include "framework/base/thread_pool.h"
#include "framework/ir/roles.h"
#include "framework/runtime/variables.h"
#include "framework/tables/id_index.h"
#include "rpc/cluster/coordinator.h"

namespace cleave {

Replies::Replies(const Session& session, std::span<const Session::Ticket> tickets,
                 std::vector<Message> received)
    : messages(std::move(received)) {
  for (size_t i = 0; i < messages.size(); ++i) {
    const wire::Reply& reply = messages[i].header.reply();
    const int pserver = tickets[i].pserver;
    if (error.empty() && reply.status() == wire::REFUSED) {
      error = fmt::format("{}: {}", session.name_of(pserver), reply.error());
    }
    if (pserver == Coordinator::kPserver && reply.has_progress()) progress = reply.progress();
    if (halt.empty()) halt = reply.progress().halt();
    if (overflow.empty()) overflow = reply.progress().overflow();
    is_interrupted |= reply.status() == wire::INTERRUPTED;
    huge |= reply.progress().huge();
    spills |= reply.progress().spills();
  }
}

Exchange::Exchange(Session& session, Post post, std::span<Outbox> outboxes,
                   const ExchangeOptions& options, Feed& frozen)
    : session_(&session), post_(std::move(post)), frozen_(&frozen) {
  for (const Outbox& outbox : outboxes) add_pushes(outbox);
  for (const Outbox& outbox : outboxes) add_recvs(outbox);
  if (outboxes.size() > 1 && !session.is_embedded()) {
    unite_prefetches(outboxes);
  } else {
    for (const Outbox& outbox : outboxes) add_prefetches(outbox);
  }
  for (Outbox& outbox : outboxes) outbox.clear();
  if (!parts_.empty() && parts_.rbegin()->first >= session.pservers()) {
    fail("the job has no pserver {}", parts_.rbegin()->first);
  }
  std::vector<std::pair<int, Message>> requests;
  for (auto& [pserver, part] : parts_) {
    wire::Exchange& exchange = part.exchange();
    exchange.set_inference(options.inference);
    exchange.set_samples(options.samples);
    exchange.set_stop(options.stop);
    exchange.set_report(options.report);
    exchange.set_waits(options.waits);
    exchange.set_huge(options.huge);
    exchange.set_round(options.round);
    exchange.set_goal(options.goal);
    if (options.stand_in != nullptr) *exchange.mutable_stand_in() = *options.stand_in;
    // Any pserver may be the only one that has applied a lost trainer's push.
    if (options.goal != 0 || pserver == Coordinator::kPserver) {
      part.request.as_request().mutable_positions()->Add(options.positions.begin(),
                                                         options.positions.end());
    }
    part.request.bfloat16 =
        options.bfloat16 && !options.inference && !phase_.starts_with(kReducePhase);
    exchange.set_bfloat16(part.request.bfloat16);
    requests.emplace_back(pserver, std::move(part.request));
  }
  tickets_.resize(requests.size());
  parallel_for(std::ssize(requests), [&](int64_t i, int /*slot*/) {
    tickets_[i] = post_(requests[i].first, std::move(requests[i].second));
  });
}

void Exchange::add_pushes(const Outbox& outbox) {
  std::map<int, wire::Push*> pushes;
  for (const Outbox::Send& send : outbox.sends) {
    Part& part = parts_[send.pserver];
    wire::Push*& push = pushes[send.pserver];
    if (push == nullptr) push = part.exchange().add_pushes();
    part.exchange().set_phase(phase_ = outbox.phase);
    push->add_names(*send.name);
    part.request.values.push_back(send.value);
  }
}

// Replicas ask for the same values, which travel once.
void Exchange::add_recvs(const Outbox& outbox) {
  std::map<int, size_t> searched;
  for (const auto& [pserver, var, frozen, answer] : outbox.recvs) {
    if (frozen && frozen_->contains(var->name)) {
      *answer = frozen_->at(var->name);
      continue;
    }
    Part& part = parts_[pserver];
    // Replicas ask in the same order, so the search goes on from where the last one ended.
    size_t& at = searched[pserver];
    while (at < part.answers.size() && part.answers[at].name != var->name) ++at;
    if (at++ < part.answers.size()) {
      part.answers[at - 1].places.push_back(answer);
      continue;
    }
    part.exchange().add_recvs(var->name);
    part.answers.push_back({var->name, var->type, frozen, {answer}});
  }
}

void Exchange::add_prefetches(const Outbox& outbox) {
  for (const Outbox::Prefetch& prefetch : outbox.prefetches) {
    Part& part = parts_[prefetch.pserver];
    part.exchange().add_prefetches(*prefetch.table);
    part.request.values.emplace_back(prefetch.ids);
    part.answers.push_back({{}, prefetch.type, false, {prefetch.answer}});
  }
}

void Exchange::unite_prefetches(std::span<const Outbox> all) {
  std::vector<const Outbox*> outboxes;  // of those that do not sit the step out
  for (const Outbox& outbox : all) {
    if (!outbox.prefetches.empty()) outboxes.push_back(&outbox);
  }
  if (outboxes.empty()) return;
  const std::vector<Outbox::Prefetch>& first = outboxes[0]->prefetches;
  std::vector<std::pair<Tensor, Part::Answer>> united(first.size());
  parallel_for(std::ssize(first), [&](int64_t i, int /*slot*/) {
    thread_local IdIndex index;
    index.reset(index.size());
    auto& [ids, answer] = united[i];
    answer = {{}, first[i].type, false};
    for (const Outbox* outbox : outboxes) {
      const Outbox::Prefetch& own = outbox->prefetches.at(i);
      answer.places.push_back(own.answer);
      index.insert(own.ids.read<int64_t>(), answer.positions.emplace_back(own.ids.size()));
    }
    ids = Tensor::of<int64_t>({index.size()}, index.ids());
  });
  for (size_t i = 0; i < first.size(); ++i) {
    Part& part = parts_[first[i].pserver];
    united[i].second.type.shape[0] = united[i].first.size();
    part.exchange().add_prefetches(*first[i].table);
    part.request.values.emplace_back(std::move(united[i].first));
    part.answers.push_back(std::move(united[i].second));
  }
}

void Exchange::deliver(const Part& part, const Message& reply) {
  if (reply.values.size() != part.answers.size()) fail("a reply has the wrong number of values");
  for (size_t i = 0; i < part.answers.size(); ++i) {
    const Part::Answer& answer = part.answers[i];
    check_value(reply.values[i], answer.type);
    for (Value* place : answer.places) *place = reply.values[i];
    parallel_for(std::ssize(answer.positions), [&](int64_t replica, int /*slot*/) {
      *answer.places[replica] =
          variables::pick_rows(reply.values[i].data, answer.positions[replica]);
    });
    if (answer.frozen) (*frozen_)[answer.name] = reply.values[i];
  }
}

Replies Exchange::finish(const std::string& call, const std::function<void()>& meanwhile) {
  const auto await = [&] {
    Replies replies(*session_, tickets_, session_->wait(tickets_, call, meanwhile));
    if (replies.error.empty()) return replies;
    if (!phase_.empty()) session_->abort_and_throw(replies.error);
    throw Error(replies.error);
  };
  Replies replies = await();
  if (!replies.is_interrupted && replies.messages.at(0).header.reply().status() == wire::TRIED) {
    Message verdict;
    verdict.as_request().mutable_exchange()->mutable_verdict()->set_overflow(replies.overflow);
    for (Session::Ticket& ticket : tickets_) ticket = post_(ticket.pserver, verdict);
    replies = await();
  }
  if (replies.is_interrupted) return replies;
  for (size_t i = 0; i < tickets_.size(); ++i) {
    const Message& reply = replies.messages[i];
    if (reply.header.reply().progress().overflow().empty() && !replies.overflow.empty()) {
      session_->abort_and_throw(replies.overflow +
                                ". Other pservers have applied their parts of this push");
    }
    deliver(parts_.at(tickets_[i].pserver), reply);
  }
  return replies;
}

}  // namespace cleave
