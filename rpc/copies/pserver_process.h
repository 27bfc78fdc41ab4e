#pragma once

#include <absl/functional/function_ref.h>

#include <list>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "rpc/copies/copy.h"

namespace cleave {

// A pserver process. It starts as one Pserver, and stays that in a job with no views. Once it hears
// of a view, it holds the copies that the view gives it, watches the other processes, and proposes
// the next view. No process has a special part in that. No message makes it throw.
class PserverProcess {
 public:
  // No other process may have the same seed.
  PserverProcess(Network& network, PserverOptions options, const OpRegistry& registry,
                 uint64_t seed);

  void handle(LinkEvent event);
  // Does what is due by now.
  void tick();
  // Whether a backup has work that is best done while no event waits. `catch_up` does some of it.
  [[nodiscard]] bool is_behind() const;
  void catch_up();
  // Drains it, if another process can take its copies. Otherwise as Pserver::stop.
  void stop(const std::string& reason);

  [[nodiscard]] bool ended() const;
  [[nodiscard]] std::string name() const;
  [[nodiscard]] PserverFigures figures();
  // Why it has ended, unless the job has finished or this process was drained.
  [[nodiscard]] const std::string& failure() const { return alone_ ? alone_->failure() : failure_; }

 private:
  // Of the process with no view.
  void handle_alone(LinkEvent event);
  void found_job(Link link, const wire::Request& request);
  void enter(const wire::View& view);

  void dispatch(LinkEvent event);
  void greet(Link link, const wire::Attach& attach);
  // Reports it if not.
  [[nodiscard]] bool is_sound(const wire::View& view) const;
  void take_view(const wire::View& view);
  // An error makes this process leave the job.
  void guarded(absl::FunctionRef<void()> action);
  [[nodiscard]] bool can_run(const Copy& copy) const;
  void serve();
  [[nodiscard]] std::string describe_status();

  // In view_changes.cc.
  [[nodiscard]] bool is_member() const { return find_process(view_, id_) != nullptr; }
  void begin_life();
  void adopt(const wire::View& view);
  void assign_copies();
  void knock_at_doors();
  // Applies the change to the latest view, unless it returns false. Says whether that was proposed.
  bool change_view(absl::FunctionRef<bool(wire::View& next)> change);
  void leave_view();
  void watch_peers();
  void try_to_join();
  void move_copies();
  void drain();
  void look_for_end();
  void fail_job(const std::string& failure);
  void end(const std::string& failure);

  // In resizing.cc.
  void answer_resize(Link link, const wire::Request& request);
  std::string resize(Copy& coordinator, const wire::Resize& wanted);
  std::string keep_pservers(int wanted);
  void note_capacity();

  Network* network_;
  PserverOptions options_;
  const OpRegistry* registry_;
  ProcessId id_;
  std::optional<Pserver> alone_;
  std::map<Link, wire::Attach> callers_;  // all who have dialled it, but trainers of the view

  wire::View view_;
  Clients clients_;
  std::optional<ViewLinks> peers_;
  std::map<std::string, Link> doors_;
  std::map<int, std::unique_ptr<Copy>> copies_;  // by place
  std::list<std::unique_ptr<Copy>> retired_;
  Seconds born_at_ = 0;
  Seconds watched_at_ = 0;
  Seconds cut_off_at_ = 0;
  Seconds may_read_at_ = 0;  // the views' storage
  bool storage_fails_ = false;
  std::optional<Seconds> views_gone_at_;
  std::optional<Seconds> finished_at_;  // its primaries
  std::string stop_reason_;
  std::optional<Seconds> ends_at_;
  std::string failure_;
};

}  // namespace cleave
