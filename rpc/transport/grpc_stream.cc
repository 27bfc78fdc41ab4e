#include "rpc/transport/grpc_stream.h"

#include "rpc/transport/health.pb.h"

namespace cleave {
namespace {

grpc::ByteBuffer to_buffer(Piece piece) {
  constexpr size_t kWorthSharing = 2048;
  std::vector<grpc::Slice> slices;
  std::string& copied = piece.head;
  for (Piece::Chunk& chunk : piece.chunks) {
    if (chunk.bytes.size() < kWorthSharing) {
      copied.append(reinterpret_cast<const char*>(chunk.bytes.data()), chunk.bytes.size());
      continue;
    }
    if (!copied.empty()) slices.emplace_back(std::exchange(copied, {}));
    // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): gRPC only reads it.
    slices.emplace_back(
        const_cast<std::byte*>(chunk.bytes.data()), chunk.bytes.size(),
        [](void* owner) { std::default_delete<Buffer>()(static_cast<Buffer*>(owner)); },
        std::make_unique<Buffer>(chunk.tensor.buffer()).release());
  }
  if (!copied.empty()) slices.emplace_back(copied);
  return {slices.data(), slices.size()};
}

grpc::Status check_health(GrpcStream& stream) {
  grpc::Slice bytes;
  health::Request asked;
  if (!stream.incoming.DumpToSingleSlice(&bytes).ok() ||
      !asked.ParseFromArray(bytes.begin(), static_cast<int>(bytes.size()))) {
    return {grpc::StatusCode::INVALID_ARGUMENT, "this is no HealthCheckRequest"};
  }
  if (!asked.service().empty() && asked.service() != "cleave.Pserver") {
    return {grpc::StatusCode::NOT_FOUND, "the only service is cleave.Pserver"};
  }
  health::Response answer;
  answer.set_status(health::Response::SERVING);
  stream.queue_text(answer.SerializeAsString());
  return grpc::Status::OK;
}

}  // namespace

int64_t GrpcStream::send(const Packet& packet) {
  std::vector<grpc::ByteBuffer> buffers;
  size_t bytes = 0;
  for (Piece& piece : encoder.encode(packet)) {
    bytes += buffers.emplace_back(to_buffer(std::move(piece))).Length();
  }
  const std::scoped_lock lock(mutex);
  if (ending) return 0;
  for (grpc::ByteBuffer& buffer : buffers)
    (proof.is_done() ? unwritten : withheld).emplace_back().Swap(&buffer);
  unanswered += packet.message && packet.message->header.has_request() ? 1 : 0;
  has_sent = true;
  write_next();
  resume_reading();
  return static_cast<int64_t>(bytes);
}

void GrpcStream::cancel() {
  const std::scoped_lock lock(mutex);
  end();
}

void GrpcStream::write_next() {
  if (!started || writing || ending || unwritten.empty()) return;
  writing = true;
  void* tag = begin(kWrite);
  client ? client->Write(unwritten.front(), tag) : server->Write(unwritten.front(), tag);
  unwritten.pop_front();
}

void GrpcStream::read_next() {
  if (ending) return;
  void* tag = begin(kRead);
  client ? client->Read(&incoming, tag) : server->Read(&incoming, tag);
}

void GrpcStream::read_after(std::span<const Packet> packets) {
  for (const Packet& packet : packets) {
    if (!packet.message) continue;
    const wire::Header& header = packet.message->header;
    unanswered = std::max(unanswered - (header.has_reply() ? 1 : 0), 0);
    owes_read = header.has_reply() ? unanswered == 0 : header.request().exchange().waits();
  }
  // Another thread may have taken those packets, and sent what the read would wait for.
  owes_read &= !has_sent;
  if (!owes_read) read_next();
}

void GrpcStream::resume_reading() {
  if (std::exchange(owes_read, false)) read_next();
}

void GrpcStream::end() {
  resume_reading();  // whose failure finishes the stream
  ending = true;
  if (client) client_context->TryCancel();
  if (server && started && !finishing) server_context->TryCancel();
}

void GrpcStream::answer_health_check() {
  status = check_health(*this);
  write_next();
  ending = true;
}

}  // namespace cleave
