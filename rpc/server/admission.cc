// How a Pserver admits trainers, and the plans that they bring.
#include "framework/ir/binary.h"
#include "rpc/server/pserver.h"
#include "rpc/wire/description.h"

namespace cleave {

void Pserver::admit(Link link, const wire::Hello& hello) {
  if (hello.rank() >= hello.trainers() || hello.trainers() > kMaxProcesses ||
      (members_.size() > 0 && std::cmp_greater_equal(hello.rank(), members_.size()) &&
       members_.count(MemberState::kAwaited) == 0)) {
    fail("a job of {} trainers has no trainer {}",
         members_.size() > 0 ? members_.size() : hello.trainers(), hello.rank());
  }
  const PserverPlace place = checked_place(hello.pserver(), hello.pservers());
  if (members_.rank_on(link)) fail("this connection already is a trainer's");
  const auto rank = static_cast<int>(hello.rank());
  const bool in_range = rank < members_.size();
  if (in_range && members_.state(rank) == MemberState::kPresent && goes_on_without(rank) &&
      !network_->health(members_.link(rank)).connected) {
    lose(rank, "was restarted");
  }
  if (in_range && (members_.state(rank) == MemberState::kPresent ||
                   members_.state(rank) == MemberState::kLeft)) {
    fail("the job already has a trainer {}", rank);
  }
  const auto turn_away = [&](const std::string& cause) {
    if (in_range && members_.state(rank) == MemberState::kLost) throw Error(cause);
    throw JobMismatch(cause);  // the job still needs this trainer, and cannot have it
  };
  if (members_.size() > 0 && std::cmp_not_equal(hello.trainers(), members_.size())) {
    turn_away(fmt::format("the trainer count differs: trainer {} has {}, but the job has {}", rank,
                          hello.trainers(), members_.size()));
  }
  if (knows_place_ && (place.pserver != options_.index || place.pservers != options_.pservers)) {
    turn_away(fmt::format(
        "the pserver order or count differs: trainer {} takes {} of {} for pserver {} of {}", rank,
        name(), options_.pservers, hello.pserver(), hello.pservers()));
  }
  knows_place_ = true;
  options_.index = place.pserver;
  options_.pservers = place.pservers;
  members_.resize(static_cast<int>(hello.trainers()));
  members_.take(rank, link, hello.incarnation());
  if (options_.program) {
    std::string description = describe_plan(options_.program->attrs);
    try {
      add_plan(0, *std::exchange(options_.program, std::nullopt), std::move(description));
    } catch (const std::exception& error) {
      throw StateLost(error.what());
    }
  }
  progress_at_ = network_->now();
}

void Pserver::join(int rank, const Message& request, Message& reply) {
  const wire::Request& header = request.header.request();
  wire::Reply& answer = reply.as_reply();
  if (!plans_.contains(header.plan())) {
    if (request.values.size() != 2) {
      answer.set_status(wire::NEEDS_PROGRAM);
      return;
    }
    Program program = parse_binary(request.values[0].data.as_bytes_view());
    // It would train alone what the others have finished.
    if (members_.is_newcomer(rank) && program.attrs.get<std::string>("mode") == "sync")
      fail("trainer {} returns with a program that the job does not train", rank);
    add_plan(header.plan(), std::move(program),
             std::string(request.values[1].data.as_bytes_view()));
  }
  ServedPlan& plan = *plans_.at(header.plan());
  if (plan.fingerprint() != header.join().fingerprint()) {
    answer.set_status(wire::PLAN_DIFFERS);
    reply.values.emplace_back(Tensor::of_bytes(plan.description()));
    return;
  }
  if (plan.has_lost(rank)) network_->report(fmt::format("{}: trainer {} is back", name(), rank));
  answer.mutable_joined()->set_returning(plan.has_lost(rank));
  answer.mutable_joined()->set_calls_made(plan.calls_made());
  plan.join(rank, members_.incarnation(rank), header.join());
  changed_.insert(header.plan());
  plan.fill(*answer.mutable_progress());
}

void Pserver::add_plan(uint64_t number, Program program, std::string description) {
  ServedPlan::Surroundings surroundings{
      .respond = [this](int rank,
                        Message reply) { network_->send(members_.link(rank), std::move(reply)); },
      .clock = [this] { return network_->now(); },
      .over_limit =
          [this, number] {
            count_table_bytes(number);
            return tape_.observe([&] { return check_memory(); });
          },
      // A save would hold the steps until its work can start, and so counts as too dear.
      .bytes_to_save =
          [this, number] {
            return tape_.observe(
                [&] { return holds_work_ ? INT64_MAX / 2 : plans_.at(number)->blocks().bytes(); });
          },
      .changes = &changes_};
  auto plan = std::make_unique<ServedPlan>(
      std::move(program), std::move(description), members_.size(), *registry_,
      TableStorage{options_.threads, spill_}, std::move(surroundings),
      ShardSaverOptions{options_.small_save_bytes, options_.in_background});
  const PserverPlace place = plan->blocks().place();
  if (place.pserver != options_.index || place.pservers != options_.pservers) {
    fail("the program is for pserver {} of {}, not {} of {}", place.pserver, place.pservers,
         options_.index, options_.pservers);
  }
  for (int rank = 0; rank < members_.size(); ++rank) {
    if (members_.state(rank) == MemberState::kLeft) plan->leave(rank);
    if (members_.state(rank) == MemberState::kLost) plan->lose(rank);
  }
  plans_[number] = std::move(plan);
  count_table_bytes(number);
}

}  // namespace cleave
