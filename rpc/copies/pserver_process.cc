// How a PserverProcess passes messages to its copies.
#include "rpc/copies/pserver_process.h"

#include <algorithm>

#include "framework/base/hash.h"
#include "rpc/cluster/placement.h"
#include "rpc/cluster/view_store.h"

namespace cleave {

PserverProcess::PserverProcess(Network& network, PserverOptions options, const OpRegistry& registry,
                               uint64_t seed)
    : network_(&network),
      options_(std::move(options)),
      registry_(&registry),
      id_(mix_bits(seed) | 1U),
      alone_(std::in_place, network, options_, registry),
      clients_(network) {
  // Only now, since the pserver with no view has taken its options.
  options_.all_table_bytes = [this] {
    int64_t bytes = 0;
    for (const auto& [place, copy] : copies_) bytes += copy->pserver().table_bytes();
    return bytes;
  };
}

void PserverProcess::handle(LinkEvent event) {
  if (alone_) return handle_alone(std::move(event));
  guarded([&] {
    dispatch(std::move(event));
    serve();
  });
}

void PserverProcess::handle_alone(LinkEvent event) {
  if (!event.message) callers_.erase(event.link);
  if (!event.message) return alone_->handle(std::move(event));
  const wire::Header& header = event.message->header;
  const wire::Request& request = header.request();
  const bool is_free = alone_->is_unused() && !options_.program && !options_.embedded;
  if (is_free && !request.has_status() && !request.has_resize()) callers_.try_emplace(event.link);
  if (request.has_found()) {
    found_job(event.link, request);
  } else if (is_free && header.has_attach()) {
    callers_[event.link] = header.attach();
    // It is known by the address at which it was called.
    options_.address = header.attach().address();
  } else if (is_free && header.has_view()) {
    if (is_sound(header.view())) enter(header.view());
  } else {
    alone_->handle(std::move(event));
  }
}

void PserverProcess::found_job(Link link, const wire::Request& request) {
  Message reply;
  reply.as_reply().set_id(request.id());
  reply.as_reply().set_process(id_);
  try {
    if (options_.program || options_.embedded)
      fail(
          "copies and max_pservers need pserver processes to which the trainers bring their "
          "program");
    if (!alone_->is_unused())
      fail("the trainers differ in copies or max_pservers: the job has begun with neither");
    wire::View view = request.found();
    const std::filesystem::path folder = allowed_folder(view.folder(), options_.storage);
    if (!view.processes().empty()) {
      view.set_folder(folder / fmt::format("views-{:016x}", id_));
      if (view.places_size() < view.processes_size() || view.copies() < 1 ||
          std::cmp_greater(view.copies(), std::min(view.processes_size(), 2))) {
        fail("the first view is malformed");
      }
      deal_first_places(view);
      check_view(view);
      store_first_view(view);
      return enter(view);
    }
  } catch (const Error& error) {
    refuse(reply.as_reply(), error.what());
  }
  network_->send(link, std::move(reply));
}

void PserverProcess::enter(const wire::View& view) {
  alone_.reset();
  view_ = view;
  for (const auto& [link, attach] : std::map(callers_)) {
    if (!attach.address().empty()) greet(link, attach);
    network_->send(link, view_message(view));
  }
  options_.tell_launcher("views", "pserver", options_.index);
  begin_life();
  guarded([&] { adopt(view); });
}

void PserverProcess::greet(Link link, const wire::Attach& attach) {
  Message answer;
  answer.header.mutable_attach()->set_process(id_);
  network_->send(link, std::move(answer));
  callers_[link] = attach;
  if (attach.client() == 0 || attach.to() != id_) return;
  callers_.erase(link);
  clients_.add(attach, link);
  network_->send(link, view_message(view_));
}

bool PserverProcess::is_sound(const wire::View& view) const {
  try {
    check_view(view);
    if (alone_) allowed_folder(view.folder(), options_.storage);
    return true;
  } catch (const Error& error) {
    network_->report(fmt::format("{} ignores a view: {}", name(), error.what()));
    return false;
  }
}

void PserverProcess::take_view(const wire::View& view) {
  if (view.folder() != view_.folder() || view.number() <= view_.number() ||
      view.places_size() != view_.places_size() || !is_sound(view)) {
    return;
  }
  if (!view.failure().empty() && options_.on_others_failure) options_.on_others_failure();
  adopt(view);
}

void PserverProcess::dispatch(LinkEvent event) {
  const Link link = event.link;
  if (ends_at_) {
    if (!event.message || failure_.empty()) return;
    // Only a failure that is in the view is the job's.
    if (!view_.failure().empty()) network_->send(link, failure_message(failure_));
    return network_->close(link);
  }
  peers_->take(event);
  if (!event.message) {
    clients_.lose(link, event.reason);
    callers_.erase(link);
    std::erase_if(doors_, [&](const auto& door) { return door.second == link; });
    return;
  }
  const wire::Header& header = event.message->header;
  const auto copy_at = [&](uint32_t place) {
    const auto found = copies_.find(static_cast<int>(place));
    return found == copies_.end() ? nullptr : found->second.get();
  };
  if (header.has_route()) {
    Copy* copy = copy_at(header.route().place());
    const std::optional<Client> client = clients_.on(link);
    if (copy != nullptr && client) copy->take_from_trainer(*client, std::move(*event.message));
  } else if (header.has_log()) {
    Copy* copy = copy_at(header.log().place());
    if (copy != nullptr && callers_.contains(link)) copy->take_log(link, std::move(*event.message));
  } else if (header.has_ack()) {
    if (Copy* copy = copy_at(header.ack().place())) copy->take_ack(link, header.ack());
  } else if (header.has_view()) {
    // While this process was frozen, its job may have ended, and another begun that counts on it.
    if (header.view().folder() != view_.folder() &&
        (callers_.erase(link) > 0 || clients_.lose(link, "is of another job"))) {
      network_->close(link);
    }
    take_view(header.view());
  } else if (header.has_attach()) {
    if (!header.attach().address().empty()) greet(link, header.attach());
  } else if (header.request().has_status()) {
    Message reply;
    reply.as_reply().set_id(header.request().id());
    reply.as_reply().mutable_report()->set_text(describe_status());
    network_->send(link, std::move(reply));
  } else if (header.request().has_resize()) {
    answer_resize(link, header.request());
  } else if (header.has_request() || header.has_registration()) {
    callers_.try_emplace(link);
    network_->send(link, view_message(view_));
  }
}

void PserverProcess::guarded(absl::FunctionRef<void()> action) {
  try {
    action();
  } catch (const std::exception& error) {
    const std::string failure = fmt::format("{}: {}", name(), error.what());
    if (ends_at_) return;
    if (!can_expel(view_, id_)) return fail_job(failure);
    end(failure);
  }
}

// A table that spills can move the rows of any other.
bool PserverProcess::can_run(const Copy& copy) const {
  if (!options_.spill) return true;
  return retired_.empty() && std::ranges::all_of(copies_, [&](const auto& entry) {
           return entry.second.get() == &copy || entry.second->is_quiet();
         });
}

void PserverProcess::serve() {
  for (const auto& [place, copy] : copies_) {
    if (can_run(*copy)) copy->serve();
  }
}

bool PserverProcess::is_behind() const {
  const bool is_in_step =
      std::ranges::any_of(copies_, [](const auto& entry) { return entry.second->awaits_backup(); });
  return std::ranges::any_of(copies_, [&](const auto& entry) {
    const Copy& copy = *entry.second;
    return copy.is_behind() && can_run(copy) && (!is_in_step || copy.is_far_behind());
  });
}

void PserverProcess::catch_up() {
  guarded([&] {
    for (const auto& [place, copy] : copies_) {
      if (can_run(*copy)) copy->catch_up();
    }
  });
}

void PserverProcess::tick() {
  if (alone_) return alone_->tick();
  if (!options_.spill ||
      std::ranges::all_of(copies_, [](auto& at) { return at.second->is_quiet(); }))
    retired_.remove_if([](const std::unique_ptr<Copy>& copy) { return copy->is_quiet(); });
  if (ends_at_) return;
  if (std::ranges::any_of(copies_, [](const auto& at) { return at.second->is_far_behind(); }))
    catch_up();
  guarded([&] {
    serve();
    if (network_->now() < watched_at_ + (kTick / 4) &&
        std::ranges::none_of(copies_, [](const auto& at) { return at.second->can_hand_over(); })) {
      return;
    }
    watched_at_ = network_->now();
    look_for_end();
    if (!ends_at_) is_member() ? watch_peers() : try_to_join();
    if (!ends_at_ && is_member()) note_capacity();
    if (!ends_at_ && !stop_reason_.empty()) drain();
    if (!ends_at_) move_copies();
    serve();
  });
}

void PserverProcess::stop(const std::string& reason) {
  if (alone_) return alone_->stop(reason);
  stop_reason_ = reason;
}

bool PserverProcess::ended() const {
  if (alone_) return alone_->ended();
  return ends_at_ && network_->now() >= *ends_at_ && retired_.empty();
}

std::string PserverProcess::name() const {
  if (alone_) return alone_->name();
  return is_member() ? name_process(view_, id_) : options_.name(false);
}

std::string PserverProcess::describe_status() {
  std::string text;
  for (const auto& [place, copy] : copies_) {
    if (copy->is_primary() && can_run(*copy)) text += copy->pserver().describe_status();
  }
  return text + describe_view(view_);
}

PserverFigures PserverProcess::figures() {
  if (alone_) return alone_->figures();
  PserverFigures all{.address = options_.address};
  ViewFigures view{.number = view_.number(),
                   .processes = view_.processes_size(),
                   .failovers = view_.failovers()};
  for (const wire::View::Place& place : view_.places()) {
    view.unprotected += place.has_backup() ? 0 : 1;
    view.copies["primary"] += place.primary().process() == id_ ? 1 : 0;
    view.copies["backup"] += place.backup().process() == id_ ? 1 : 0;
    view.copies["joining"] += place.joining().process() == id_ ? 1 : 0;
  }
  all.view = view;
  for (const auto& [place, copy] : copies_) {
    if (!copy->is_primary()) continue;
    PserverFigures own = copy->pserver().figures();
    for (PlanFigures& plan : own.plans) all.plans.emplace_back(std::move(plan)).pserver = place;
    if (all.index) continue;
    all.index = place;
    all.idle = own.idle;
    all.trainers = own.trainers;
  }
  return all;
}

}  // namespace cleave
