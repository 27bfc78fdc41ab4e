#pragma once

#include <absl/functional/function_ref.h>

#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <vector>

#include "rpc/link/network.h"
#include "rpc/wire/archive.h"

namespace cleave {

// A trainer process, by the number that it has drawn. A copy's pserver knows it as a link.
using Client = uint64_t;

// One copy's ends of the trainers' channels. Every copy of a place numbers the same messages alike,
// and keeps those that a trainer has not confirmed, so that any of them can go on for the primary.
class Channels {
 public:
  // Whether it is the trainer's next message, and so no repeat.
  [[nodiscard]] bool is_next(Client client, const wire::Route& route) const;
  // Counts it, and drops what it confirms. False if the channel is closed.
  bool take(Client client, const wire::Route& route);
  // Threads call these at once, for different trainers. `record` is the one that is being made.
  void send(Client client, Message message, uint64_t record);
  void close(Client client, uint64_t record);
  // Its trainer will never ask for anything again.
  void drop_kept(Client client) { channels_[client].kept.clear(); }

  [[nodiscard]] std::vector<Client> open() const;
  [[nodiscard]] uint64_t sent() const { return sent_; }  // over all channels
  void transfer(Archive& archive) { archive(channels_, sent_); }

  // The rest is for a primary, and starts afresh in each term.
  void begin_term();
  void resume(Client client, uint64_t received);
  // Hands out the messages of the records up to that one, for the trainers that have resumed.
  void release(uint64_t safe, absl::FunctionRef<void(Client, Message)> transmit);
  [[nodiscard]] bool holds_any() const { return !holding_.empty(); }

 private:
  struct Channel {
    void transfer(Archive& archive) { archive(received, sent, is_closed, kept); }

    uint64_t received = 0;
    uint64_t sent = 0;
    bool is_closed = false;
    std::deque<std::pair<uint64_t, Message>> kept;  // each with its record
  };

  std::mutex mutex_;
  std::map<Client, Channel> channels_;
  uint64_t sent_ = 0;
  std::map<Client, uint64_t> released_;  // up to that number
  std::set<Client> holding_;
};

}  // namespace cleave
