#include "rpc/client/save.h"

#include <algorithm>
#include <chrono>

#include "framework/base/error.h"
#include "framework/checkpoints/checkpoint.h"
#include "framework/ir/binary.h"
#include "rpc/cluster/coordinator.h"

namespace cleave::remote {

Save::Save(PlanClient& client, const std::filesystem::path& folder, const Program& source, int keep,
           std::span<const uint64_t> with_plans, std::string_view attachment)
    : client_(&client),
      source_(&source),
      keep_(keep),
      attachment_(attachment),
      with_plans_(with_plans.begin(), with_plans.end()) {
  name_.set_folder(folder.native());
  begin();
  if (stage_ == Stage::kDiscarding) finish();
}

void Save::begin() {
  name_.set_name(new_save_name(client_->progress().step()));
  term_ = client_->session().latest_term();
  error_.clear();
  try {
    if (take_snapshots()) {
      Message write;
      write.as_request().mutable_command()->set_write(name_.name());
      post(Stage::kWriting, client_->to_all(write));
      return;
    }
    discard("an idle trainer pushed in the middle of the save", true);
  } catch (const Error& error) {
    if (!client_->session().is_open()) throw;
    discard(error.what());
  }
}

bool Save::has_met_failover() const { return client_->session().latest_term() != term_; }

bool Save::take_snapshots() {
  Message begin;
  wire::Save& save = *begin.as_request().mutable_query()->mutable_begin_save();
  *save.mutable_save() = name_;
  save.mutable_with_plans()->Add(with_plans_.begin(), with_plans_.end());
  // One that has been lost since is idle no more, but its last push may still be half applied.
  *save.mutable_idle() = client_->last_meeting().idle();
  const wire::Reply::Saving begun = client_->ask_coordinator(begin, "save").header.reply().saving();
  if (begun.has_parent()) save.set_parent(begun.parent());

  Message freeze;
  *freeze.as_request().mutable_command()->mutable_freeze() = save;
  bool agree = true;
  for (const Message& reply : client_->ask(client_->to_all(freeze), "save")) {
    is_large_ |= reply.header.reply().saving().is_large();
    agree &= std::ranges::equal(reply.header.reply().saving().pushes(), begun.pushes());
  }
  return agree;
}

// Not through the client, which is another thread's.
void Save::post(Stage stage, PlanClient::Requests requests) {
  tickets_.clear();
  for (auto& [pserver, request] : requests) {
    request.as_request().set_plan(client_->plan_number());
    tickets_.push_back(client_->session().post(pserver, std::move(request)));
  }
  stage_ = stage;
}

void Save::discard(const std::string& error, bool try_again) {
  error_ = fmt::format("cannot save to {}: {}", name_.folder(), error);
  Message request;
  wire::Discard& discard = *request.as_request().mutable_command()->mutable_discard();
  *discard.mutable_save() = name_;
  discard.set_try_again(try_again || (is_behind_ && has_met_failover()));
  post(Stage::kDiscarding, client_->to_all(request));
}

void Save::take(std::vector<Message> messages) {
  const Replies replies(client_->session(), tickets_, std::move(messages));
  const bool was_under_way = replies.messages[Coordinator::kPserver].header.reply().yes();
  if (stage_ == Stage::kDiscarding) {
    // A pserver that refused the folder refuses this too, for the same reason.
    if (is_behind_ && (!was_under_way || has_met_failover())) error_.clear();
    stage_ = Stage::kEnded;
  } else if (!replies.error.empty()) {
    discard(replies.error);
  } else if (stage_ == Stage::kWriting) {
    Message commit{
        .values = {Tensor::of_bytes(to_binary(*source_)), Tensor::of_bytes(attachment_)}};
    commit.as_request().mutable_query()->mutable_commit()->set_name(name_.name());
    commit.as_request().mutable_query()->mutable_commit()->set_keep(keep_);
    for (const Message& reply : replies.messages) commit.values.push_back(reply.values.at(0));
    post(Stage::kCommitting, {{Coordinator::kPserver, std::move(commit)}});
  } else if (was_under_way) {
    stage_ = Stage::kEnded;
  } else {
    discard("another save has taken its place");
  }
}

void Save::advance() {
  Session& session = client_->session();
  try {
    while (stage_ != Stage::kEnded && session.has_replies(tickets_))
      take(session.wait(tickets_, "save"));
  } catch (const std::exception& error) {
    error_ = error.what();
    stage_ = Stage::kEnded;
  }
}

void Save::go_behind() {
  is_behind_ = true;
  if (client_->session().is_single_threaded()) return;
  // It polls, since a thread that waits would be the one to read the replies to the steps.
  thread_ = std::jthread([this](const std::stop_token& stop) {
    while (stage_ != Stage::kEnded && !stop.stop_requested()) {
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
      advance();
    }
  });
}

bool Save::has_ended() {
  if (!thread_.joinable()) advance();
  return stage_ == Stage::kEnded;
}

void Save::finish() {
  thread_ = {};
  while (stage_ != Stage::kEnded) {
    take(client_->wait(tickets_, "save"));
    if (stage_ == Stage::kEnded && !error_.empty() && !is_behind_ && has_met_failover()) begin();
  }
  if (!error_.empty()) throw Error(error_);
}

}  // namespace cleave::remote
