#pragma once

#include <atomic>
#include <deque>
#include <mutex>

#include "rpc/cluster/view_links.h"

namespace cleave {

// A trainer's network in a job with copies. Each of its links is a channel to one place of the
// view, whichever process is the primary there. It keeps a message until both copies have it, and
// sends it again to a new primary. So the session above it sees no failover.
class Router final : public Network {
 public:
  Router(Network& network, const wire::View& view, wire::Attach own, const TimeLimits& limits);

  // The calls give the places in their order.
  Link connect(const std::string& /*address*/) override { return ++connected_; }
  void send(Link link, Message message) override;
  void send_ahead(Link link, Message values) override;
  void close(Link link) override;
  LinkHealth health(Link link) override;
  std::optional<LinkEvent> next(Seconds patience) override;
  Seconds now() override { return network_->now(); }
  void report(const std::string& line) override { network_->report(line); }

  [[nodiscard]] wire::View view() const;
  // Rises whenever a place has another primary.
  [[nodiscard]] uint64_t latest_term() const { return latest_term_; }
  // Whether some channel is open, or its primary has yet to confirm its end.
  [[nodiscard]] bool has_channels() const;
  // What was sent is still delivered, but not to a new primary.
  void hang_up();

 private:
  struct Channel {
    std::mutex mutex;  // keeps the order of the numbers on the link
    Link link = 0;
    std::optional<uint64_t> term;
    bool shares_link = false;
    uint64_t sent = 0;
    uint64_t received = 0;
    std::deque<Message> kept;
    bool is_closed = false;
    // These two are under the router's mutex.
    bool is_gone = false;
    std::optional<Seconds> orphaned_at;
  };

  void transmit(int place, Message message);
  void adopt(const wire::View& view);
  void take(LinkEvent event);
  void receive(Message message);
  void end_channel(int place, LinkEvent last);
  void fail_all(const std::string& failure);
  void give_up_orphans();

  Network* network_;
  Seconds patience_;  // for a new view, once a primary is lost
  Link connected_ = 0;
  std::deque<Channel> channels_;
  std::atomic<uint64_t> latest_term_ = 0;
  mutable std::mutex mutex_;  // is taken before a channel's
  wire::View view_;
  ViewLinks links_;
  std::deque<LinkEvent> ready_;
  Seconds looked_at_ = 0;
  bool has_hung_up_ = false;
};

}  // namespace cleave
