#pragma once

#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "rpc/link/network.h"
#include "rpc/wire/archive.h"

namespace cleave {

// A pserver's part in allreduce and broadcast. It matches the trainers' pieces by name, whatever
// their order and however they were packed into requests, and combines them in the order of rank.
class Combiner {
 public:
  using Respond = std::function<void(int rank, Message reply)>;

  Combiner(int processes, Respond respond);

  // Throws, having changed nothing, if the request is malformed.
  void post(int rank, Message request);
  // Every tensor that lacks this trainer's piece fails, now or later. `fate` follows its name.
  void drop(int rank, const std::string& fate);
  // Who owes which tensor; empty if nobody waits.
  [[nodiscard]] std::string describe_wait(const std::function<std::string(int)>& condition) const;
  void transfer(Archive& archive);

 private:
  struct Piece {
    void transfer(Archive& archive) { archive(header, value); }

    wire::TensorPiece header;
    Tensor value;
  };
  struct Trainer {
    void transfer(Archive& archive) { archive(requests, results, unmatched, fate); }

    std::deque<uint64_t> requests;  // that are not answered
    std::deque<Piece> results;      // that are not sent
    int64_t unmatched = 0;
    std::string fate;
  };
  using Place = std::tuple<std::string, uint64_t, uint32_t>;  // name, round, number
  using Pieces = std::map<int, Piece>;                        // by rank
  using Waiting = std::map<Place, Pieces>;

  [[nodiscard]] static Place place_of(const wire::TensorPiece& piece);
  [[nodiscard]] static std::string find_conflict(const Pieces& pieces);
  [[nodiscard]] static Tensor combine(const Pieces& pieces);
  void check(int rank, const Message& request) const;
  // Hands out the results, or an error, unless the pieces must wait for more.
  void settle(Waiting::iterator at);
  void withdraw(int rank, const wire::TensorPiece& tensor);
  void answer();

  Respond respond_;
  std::vector<Trainer> trainers_;
  std::vector<int> gone_;
  std::set<int> concerned_;  // the trainers whose requests may have become due
  Waiting waiting_;
};

}  // namespace cleave
