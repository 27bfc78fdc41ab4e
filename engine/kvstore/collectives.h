#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "engine/job.h"
#include "engine/kvstore/collective.h"
#include "engine/kvstore/handle.h"
#include "rpc/client/session.h"

namespace cleave {

// One worker's side of allreduce and broadcast. It cuts tensors into pieces, deals those to the
// pservers, and packs small ones into one request. Thread-safe.
class Collectives : public std::enable_shared_from_this<Collectives> {
 public:
  // The pieces meet under that plan, which this process has joined.
  Collectives(std::shared_ptr<Job> job, uint64_t plan);

  void run(const Collective& call, const ArrayView& value, std::span<std::byte> out);
  Handle begin(const Collective& call, const ArrayView& value);
  void flush();
  // From now on, a wait for a result that has not come throws.
  void close();

 private:
  struct Transfer;
  // What is under way with one pserver.
  struct Lane {
    Message unsent;
    size_t unsent_bytes = 0;
    std::deque<Session::Ticket> requests;
    bool has_reader = false;
  };
  using Lock = std::unique_lock<std::mutex>;

  std::shared_ptr<Transfer> start(const Collective& call, const ArrayView& value);
  // With `lends`, the piece travels from the elements' own memory.
  void send_next(Transfer& transfer, const Tensor& elements, bool lends);
  void await(Transfer& transfer, size_t piece);
  // Writes the piece's result to its place in `out`.
  void receive(Transfer& transfer, size_t piece, std::span<std::byte> out);
  bool fails_for_all(const Transfer& transfer);

  // These need the lock.
  void post(int pserver);
  void post_all();
  void read_reply(int pserver, const std::string& call, Lock& lock);
  void take(Message reply);
  void withdraw(const Transfer& transfer);

  std::shared_ptr<Job> job_;
  uint64_t plan_;
  int rank_;
  std::mutex mutex_;
  std::condition_variable has_read_;
  std::vector<Lane> lanes_;
  std::map<std::string, uint64_t> rounds_;
  std::map<std::pair<std::string, uint64_t>, std::shared_ptr<Transfer>> under_way_;
  bool closed_ = false;
};

}  // namespace cleave
