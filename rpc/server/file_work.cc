// How a Pserver keeps serving while it works with files.
#include <fmt/format.h>

#include <algorithm>

#include "rpc/server/pserver.h"

namespace cleave {

bool Pserver::is_in_work(uint64_t plan) const {
  return work_ && std::ranges::count(work_->plans, plan) > 0;
}

bool Pserver::is_busy(uint64_t plan) const {
  // A table that spills can move the rows of any other.
  return work_ && (spills_ || (work_->stops_plans && is_in_work(plan)));
}

bool Pserver::must_defer(const LinkEvent& event) const {
  if (!work_) return false;
  if (!event.message) return deferred_by_link_.contains(event.link);
  const wire::Header& header = event.message->header;
  const wire::Request& request = header.request();
  if (request.has_probe() || request.has_status()) return false;
  if (deferred_by_link_.contains(event.link) || header.has_expect() || header.has_goodbye() ||
      header.has_changes())
    return true;
  return header.has_request() && !request.has_hello() && !request.has_locate() &&
         (CommandRunner::uses_files(request, spills_) || is_busy(request.plan()));
}

void Pserver::defer(LinkEvent event) {
  ++deferred_by_link_[event.link];
  deferred_.push_back(std::move(event));
}

void Pserver::begin_work(FileWork work) {
  work_ = std::move(work);
  hold_work(holds_work_);
}

void Pserver::hold_work(bool holds) {
  holds_work_ = holds;
  if (holds || !work_ || outcome_.valid()) return;
  const auto task = std::make_shared<std::packaged_task<void()>>(std::exchange(work_->run, {}));
  outcome_ = task->get_future();
  options_.in_background([task] { (*task)(); });
}

bool Pserver::has_outcome() const {
  return outcome_.valid() &&
         outcome_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

void Pserver::take_over() {
  for (const auto& [number, plan] : plans_) plan->ledger().inherit_folder();
}

void Pserver::step_down() {
  hold_work(true);
  drop_snapshots();
  give_up_folders();
}

bool Pserver::needs_snapshot() const {
  return members_.rank_on(snapshot_for_) && std::ranges::any_of(plans_, [](const auto& at) {
           return at.second->saver().has_snapshot();
         });
}

void Pserver::drop_snapshots() {
  for (const auto& [number, plan] : plans_) plan->saver().drop();
}

void Pserver::collect_work() {
  while (work_ && tape_.observe([&] { return has_outcome(); })) {
    const FileWork work = *std::exchange(work_, std::nullopt);
    std::future<void> outcome = std::exchange(outcome_, {});
    if (work.changes_values) ++work_done_for_all_copies_;
    if (tape_.is_replaying()) {
      outcome = std::async(std::launch::deferred, [&] {
        if (work.changes_values) work.run();
      });
    }
    if (ended_) {
      give_up_folders();
    } else {
      guarded(0, [&] { work.finish(outcome); });
    }
    release_held();
    while (!work_ && !deferred_.empty()) {
      LinkEvent event = std::move(deferred_.front());
      deferred_.pop_front();
      if (--deferred_by_link_[event.link] == 0) deferred_by_link_.erase(event.link);
      accept(std::move(event));
    }
  }
}

void Pserver::command(int rank, Message request) {
  const uint64_t number = request.header.request().plan();
  const bool uses_files = CommandRunner::uses_files(request.header.request(), spills_);
  if (request.header.request().command().has_freeze()) snapshot_for_ = members_.link(rank);
  std::vector<uint64_t> plans{number};
  const auto other_plan = [&](uint64_t other) -> ServedPlan& {
    plans.push_back(other);
    return plan_of(rank, other);
  };
  const auto runner = std::make_shared<CommandRunner>(
      std::move(request),
      CommandTarget{
          .plan = &plan_of(rank, number),
          .rank = rank,
          .other_plan = other_plan,
          .storage = options_.storage,
          .shortage =
              [this](int64_t more) { return tape_.observe([&] { return find_shortage(more); }); },
          .tape = uses_files ? &tape_ : nullptr});
  const auto finish = [this, runner, plans, link = members_.link(rank),
                       began = network_->now()](std::future<void>& outcome) {
    Message reply = runner->finish(outcome);
    for (const uint64_t plan : plans) count_table_bytes(plan);
    changed_.insert(plans.begin(), plans.end());
    progress_at_ = network_->now();
    // To end after its own part of a last save would fail the job before a slower pserver is done.
    if (stop_at_ && runner->is_save()) {
      stop_at_ = progress_at_ + kGrace + options_.limits.dead + (progress_at_ - began);
    }
    network_->send(link, std::move(reply));
  };
  if (uses_files) {
    begin_work({runner->name(), plans, [runner] { runner->run(); }, finish,
                !runner->goes_behind_steps(), runner->changes_values()});
    return;
  }
  std::future<void> at_once = std::async(std::launch::deferred, [&] { runner->run(); });
  finish(at_once);
}

void Pserver::change_served_tables(int rank, Message request) {
  if (spill_ != nullptr) fail("a pserver that spills cannot serve a predictor");
  if (options_.all_table_bytes) fail("pservers with copies cannot serve a predictor");
  const auto finish = [this, link = members_.link(rank),
                       id = request.header.request().id()](std::future<void>& outcome) {
    answer_or_refuse(link, id, [&](Message&) {
      outcome.get();
      return true;
    });
  };
  const FollowOptions options{.place = {options_.index, options_.pservers},
                              .in_bytes = request.header.request().serving().open().in_bytes(),
                              .memory_limit = options_.memory_limit};
  const auto change = [this, options, request = std::move(request)] {
    const wire::Serving& serving = request.header.request().serving();
    if (!serving.has_open()) return served_tables_.keep(serving.version());
    served_tables_.open(serving.version(), allowed_folder(serving.open().save(), options_.storage),
                        request.values, options, *registry_);
  };
  begin_work({"loading a checkpoint", {}, change, finish});
}

void Pserver::fetch_rows(uint64_t plan, BlockRunner::Wanted wanted, std::function<void()> then) {
  const auto fetch = [wanted = std::move(wanted)] {
    for (const auto& [table, ids] : wanted) table->fetch(ids.read<int64_t>());
  };
  const auto finish = [then = std::move(then)](std::future<void>& outcome) {
    outcome.get();
    then();
  };
  begin_work({"reading rows from its spill folder", {plan}, fetch, finish});
}

void Pserver::expect(int rank, const Message& message) {
  const wire::Expect& expect = message.header.expect();
  const auto plan = plans_.find(expect.plan());
  if (!spills_ || plan == plans_.end() || !plan->second->has_member(rank)) return;
  fetch_rows(expect.plan(), plan->second->blocks().wanted_by(expect, message.values), [] {});
}

void Pserver::post(int rank, Message request) {
  const wire::Request& header = request.header.request();
  ServedPlan& plan = plan_of(rank, header.plan());
  BlockRunner::Wanted wanted;
  if (spills_ && header.has_exchange())
    wanted = plan.blocks().wanted_by(header.exchange(), request.values);
  const auto is_on_disk = [](const auto& one) {
    return one.first->needs_fetch(one.second.template read<int64_t>());
  };
  if (wanted.empty() || !tape_.observe([&] { return std::ranges::any_of(wanted, is_on_disk); })) {
    plan.post(rank, std::move(request));
    return;
  }
  const uint64_t number = header.plan();
  fetch_rows(
      number, std::move(wanted),
      [this, rank, number, link = members_.link(rank), request = std::move(request)]() mutable {
        if (members_.rank_on(link) != rank) return;
        const uint64_t id = request.header.request().id();
        answer_or_refuse(link, id, [&](Message&) {
          plan_of(rank, number).post(rank, std::move(request));
          return false;
        });
      });
}

}  // namespace cleave
