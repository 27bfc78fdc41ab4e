#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "framework/ir/attrs.h"
#include "rpc/client/router.h"

namespace cleave {

struct SessionOptions {
  Names pservers;
  std::string rendezvous;  // if there are none
  int rank = 0;
  int trainers = 1;  // processes
  TimeLimits limits;
  // The next two need a folder for the job's views.
  std::string views;
  int copies = 1;
  int places = 0;            // at least one for each pserver process
  uint64_t incarnation = 0;  // no other process may have the same
  // The pservers are threads of this process, and always answer: no wait needs interrupting, so
  // an interrupt never costs the job.
  bool embedded = false;
  bool colocated = false;        // each pserver is in the trainer process of its number
  bool is_replaced = false;      // by a launcher, if it ends alone
  bool single_threaded = false;  // no other thread may use the network
  // Called if the job ends because another process has failed or is lost.
  std::function<void()> on_others_failure = [] {};
  // And if the job goes on without this one, which was either drained or taken for dead.
  std::function<void(bool is_drained)> on_parting = [](bool) {};
};

// One trainer process's part in a job: its links to the pservers, and the one wait for their
// replies. Once the job has failed, every call throws its first error. Thread-safe.
class Session {
 public:
  struct Ticket {
    int pserver = 0;
    uint64_t id = 0;
  };

  // Waits until every pserver has admitted this trainer.
  Session(Network& network, SessionOptions options);

  [[nodiscard]] int rank() const { return options_.rank; }
  [[nodiscard]] int trainers() const { return options_.trainers; }
  [[nodiscard]] bool is_embedded() const { return options_.embedded; }
  [[nodiscard]] bool is_colocated() const { return options_.colocated; }
  [[nodiscard]] uint64_t incarnation() const { return options_.incarnation; }
  [[nodiscard]] bool is_single_threaded() const { return options_.single_threaded; }
  [[nodiscard]] int pservers() const { return static_cast<int>(pservers_.size()); }
  [[nodiscard]] std::string name_of(int pserver) const;
  [[nodiscard]] bool is_open() const;
  [[nodiscard]] const TimeLimits& limits() const { return options_.limits; }
  // Whether a signal to this trainer leaves the job to the others. Most engines would end them too.
  [[nodiscard]] bool drains() const { return router_ || options_.is_replaced; }
  [[nodiscard]] int copies() const { return options_.copies; }
  // Rises whenever a pserver has another primary.
  [[nodiscard]] uint64_t latest_term() const { return router_ ? router_->latest_term() : 0; }
  // The pserver and trainer processes that the job has lost.
  [[nodiscard]] int64_t failovers() const;
  // Every pserver hears of a change before this process's next request.
  void share_changes(const wire::Changes& changes);
  [[nodiscard]] uint64_t count_changes() const;
  [[nodiscard]] bool has_lost(uint64_t incarnation) const;
  // The number of the next plan that this process joins.
  uint64_t number_plan();

  Ticket post(int pserver, Message request);
  // These two take a message that has no reply. The second is as in Network.
  void tell(int pserver, Message message);
  void send_ahead(int pserver, Message values);
  // Sends the request to every pserver, and ignores the replies. Never throws.
  void tell_all(const Message& request);
  // The replies, in order. A long wait is reported as one in `call`, with who owes what. A wait
  // that times out or is interrupted fails the job. `meanwhile` runs after each check for that.
  std::vector<Message> wait(std::span<const Ticket> tickets, const std::string& call,
                            const std::function<void()>& meanwhile = {});
  // Lets about that much time pass, as a wait would.
  void pause(Seconds duration);
  // Whether `wait` would return at once.
  bool has_replies(std::span<const Ticket> tickets);
  // Throws in a signal handler that a wait is running: the call that waits is only half done.
  static void check_not_in_wait();

  // Tells the user, in this trainer's name.
  void report(const std::string& text) const;
  void note_others_failure() const { options_.on_others_failure(); }
  // Tells every process, unless the job has failed already.
  void abort(const std::string& cause);
  [[noreturn]] void abort_and_throw(const std::string& cause);
  // Hangs up as if this process had died, so that the job may go on without it.
  [[noreturn]] void withdraw(const std::string& cause);
  void leave();

 private:
  struct Peer {
    std::string address;
    Link link = 0;
    uint64_t probe = 0;  // the id of the one that is unanswered
    std::string notice;
    uint64_t late_probe = 0;  // until it answers one in time, since the job may still suffer
    Seconds progress_at = 0;
  };
  struct Wait;

  void add_pserver(const std::string& address);
  // The replies, or none once a pserver has answered with a view.
  std::vector<Message> ask_at_start(std::span<const Ticket> tickets, const std::string& call);
  void found_job();
  void follow_views();
  void throw_if_ended() const;
  enum class Ending : uint8_t { kFailure, kGoodbye, kExpulsion };
  void end(const std::string& cause, Ending ending = Ending::kFailure);
  void add_changes(const wire::Changes& changes);
  // False if none has come in that time.
  bool read_event(std::unique_lock<std::mutex>& lock, Seconds patience);
  void take(LinkEvent event);
  void watch(Wait& wait);
  [[nodiscard]] std::string describe(const Wait& wait) const;

  Network* network_;
  SessionOptions options_;
  std::optional<wire::View> first_view_;
  std::optional<Router> router_;  // is then the network
  mutable std::mutex mutex_;
  std::condition_variable has_read_;
  bool reading_ = false;
  std::vector<Peer> pservers_;
  std::map<Link, int> pserver_on_;
  uint64_t last_id_ = 0;
  uint64_t plans_ = 0;
  std::map<uint64_t, Message> replies_;
  wire::Changes changes_;
  std::string ended_;  // what calls throw from now on
  std::jthread follower_;
};

}  // namespace cleave
