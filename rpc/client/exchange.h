#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "rpc/client/rpc_ops.h"
#include "rpc/client/session.h"

namespace cleave {

// The replies to one request at each of some pservers.
struct Replies {
  Replies(const Session& session, std::span<const Session::Ticket> tickets,
          std::vector<Message> received);

  std::vector<Message> messages;
  std::optional<wire::Progress> progress;  // the coordinator's, if it was asked
  // Each is what the first pserver that has one says.
  std::string error;
  std::string halt;
  std::string overflow;
  bool huge = false;
  bool spills = false;
  bool is_interrupted = false;  // by any
};

struct ExchangeOptions {
  bool inference = false;
  int64_t samples = 0;
  bool stop = false;
  bool report = false;
  bool huge = false;                      // some gradient is
  bool bfloat16 = false;                  // for the values and gradients of steps
  bool waits = false;                     // as in wire::Exchange
  std::vector<wire::Position> positions;  // after the batches of its pushes
  uint32_t round = 0;
  uint64_t goal = 0;
  const wire::StandIn* stand_in = nullptr;
};

// One round trip, of a trainer or of a KVStore key: a request to each pserver that the outboxes
// name, with all that they have for it.
class Exchange {
 public:
  // Threads call it at once, for different pservers.
  using Post = std::function<Session::Ticket(int pserver, Message request)>;

  // Empties the outboxes, and posts the requests. Values that never change are asked for only once,
  // and then kept in `frozen`.
  Exchange(Session& session, Post post, std::span<Outbox> outboxes, const ExchangeOptions& options,
           Feed& frozen);

  [[nodiscard]] bool empty() const { return parts_.empty(); }
  // That of its pushes, if it has any.
  [[nodiscard]] const std::string& phase() const { return phase_; }
  // Waits as Session::wait does, and puts the answers in their places. Throws if a pserver refuses
  // its part. If others may have applied theirs, that fails the job, and so does an overflow on
  // only some. One that is interrupted gives no answers.
  Replies finish(const std::string& call, const std::function<void()>& meanwhile = {});

 private:
  // One request, and where each value of its reply goes.
  struct Part {
    struct Answer {
      std::string name;
      Type type;
      bool frozen;
      std::vector<Value*> places;
      // If the replicas' ids were united: for each place, the positions of its rows in the answer.
      std::vector<Ints> positions;
    };

    wire::Exchange& exchange() { return *request.as_request().mutable_exchange(); }

    Message request;
    std::vector<Answer> answers;
  };

  void add_pushes(const Outbox& outbox);
  void add_recvs(const Outbox& outbox);
  void add_prefetches(const Outbox& outbox);
  // Replicas ask the same tables in the same order, and an id then travels once.
  void unite_prefetches(std::span<const Outbox> all);
  void deliver(const Part& part, const Message& reply);

  Session* session_;
  Post post_;
  Feed* frozen_;
  std::map<int, Part> parts_;
  std::vector<Session::Ticket> tickets_;
  std::string phase_;
};

}  // namespace cleave
