#pragma once

#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <vector>

#include "rpc/transport/carrier.h"
#include "rpc/transport/segments.h"
#include "rpc/transport/token_proof.h"
#include "rpc/wire/codec.h"

namespace cleave {

// A connection within one host. Headers travel as the datagrams of a Unix socket, which keeps them
// in order, wakes the receiver and tells of a death. Large arrays travel in shared memory, where
// the receiver uses them.
class LocalChannel final : public Channel {
 public:
  struct Arrivals {
    std::vector<Packet> packets;
    size_t bytes = 0;
    bool has_ended = false;
  };

  // `await_room` is told when `write` becomes due as soon as the socket has room, and when no more.
  LocalChannel(Socket socket, std::span<const std::string> keys,
               std::function<void(bool)> await_room);

  // For the end that dials.
  void greet();
  int64_t send(const Packet& packet) override;
  void cancel() override;
  void write();
  // For one thread at a time. Throws if what has come is malformed or cannot be mapped.
  Arrivals read();
  [[nodiscard]] bool is_proven() const { return proof_.is_done(); }

 private:
  // After the proof of the token, each datagram starts with this, and goes on with the codec's
  // bytes.
  struct Record {
    uint32_t segment = 0;  // has the arrays of the packet that starts here
    uint32_t retired = 0;
  };
  struct Datagram {
    std::string head;
    Piece::Chunk body;
    Socket memory{-1};
  };

  void queue(Record record, Socket memory, std::span<const Piece> pieces);
  void write_while_locked();
  void take_proof(std::string_view message);
  void take(std::span<const std::byte> datagram, const Socket& memory, Arrivals& arrivals);

  Socket socket_;
  std::function<void(bool)> await_room_;

  TokenProof proof_;
  Decoder decoder_;
  std::map<uint32_t, std::shared_ptr<Segment>> peers_segments_;

  Encoder encoder_;
  SegmentPool own_segments_;

  std::mutex mutex_;  // of the rest
  bool may_send_ = false;
  bool awaits_room_ = false;
  std::deque<Datagram> withheld_;  // until the peer has proved the token
  std::deque<Datagram> unwritten_;
};

}  // namespace cleave
