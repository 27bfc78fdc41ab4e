#pragma once

#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/generic/generic_stub.h>

#include <array>
#include <deque>
#include <mutex>

#include "rpc/transport/address.h"
#include "rpc/transport/carrier.h"
#include "rpc/transport/token_proof.h"
#include "rpc/wire/codec.h"

namespace cleave {

// One call, from either end. It lives until gRPC has handed back every tag. Its mutex covers all
// but the encoder, which is the sender's, and `incoming` and the decoder, which are the reader's.
struct GrpcStream final : Channel {
  enum Operation : uint8_t { kStart, kRead, kWrite, kFinish };
  struct Tag {
    GrpcStream* stream;
    Operation operation;
  };

  explicit GrpcStream(std::span<const std::string> keys) : proof(keys) {}

  Tag* begin(Operation operation) {
    ++unfinished;
    return &tags.at(operation);
  }

  void queue_text(const std::string& text) {
    const grpc::Slice slice(text);
    unwritten.emplace_back(&slice, 1);
  }

  // These two take the mutex.
  int64_t send(const Packet& packet) override;
  void cancel() override;

  // Each does nothing unless the stream is ready for it.
  void write_next();
  void read_next();
  // After these packets. To start a read makes gRPC send a window update, which costs as much as a
  // small message, unless a write has carried that. So if no message is due before this end's next
  // one, the read waits for that, or for `resume_reading`.
  void read_after(std::span<const Packet> packets);
  void resume_reading();
  void end();
  // gRPC's own health service would add threads that poll the pserver's connections.
  void answer_health_check();

  std::mutex mutex;
  TokenProof proof;
  Connection connection = 0;
  std::string dialled;  // the address, if this end dials
  std::vector<Address> addresses;
  bool dialled_with_tls = false;
  std::array<Tag, 4> tags{{{this, kStart}, {this, kRead}, {this, kWrite}, {this, kFinish}}};
  int unfinished = 0;
  bool is_health_check = false;
  bool started = false;
  bool writing = false;
  bool owes_read = false;
  bool has_sent = false;  // since its last read ended
  int unanswered = 0;     // of this end's requests
  bool ending = false;
  bool finishing = false;

  std::shared_ptr<grpc::Channel> channel;
  std::unique_ptr<grpc::ClientContext> client_context;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> client;
  std::unique_ptr<grpc::GenericServerContext> server_context;
  std::unique_ptr<grpc::GenericServerAsyncReaderWriter> server;
  grpc::Status status;

  Encoder encoder;
  Decoder decoder;
  std::deque<grpc::ByteBuffer> withheld;  // until the peer has proved the token
  std::deque<grpc::ByteBuffer> unwritten;
  grpc::ByteBuffer incoming;
};

}  // namespace cleave
