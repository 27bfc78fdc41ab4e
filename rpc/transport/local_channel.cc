#include "rpc/transport/local_channel.h"

#include <array>
#include <cstring>

#include "framework/base/error.h"
#include "framework/base/owning_process.h"

namespace cleave {
namespace {

constexpr size_t kDatagramBytes = size_t{32} << 10U;
constexpr size_t kWorthASegment = size_t{8} << 10U;
// No proof over gRPC has this, so none can be passed on between the two.
constexpr std::string_view kLocalBinding = "local";

// The parts of a sendmsg or a recvmsg, with room for one descriptor.
struct Envelope {
  Envelope(std::span<iovec> parts, bool with_descriptor) {
    header.msg_iov = parts.data();
    header.msg_iovlen = parts.size();
    if (!with_descriptor) return;
    header.msg_control = control.data();
    header.msg_controllen = CMSG_LEN(sizeof(int));
  }

  msghdr header{};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
};

}  // namespace

LocalChannel::LocalChannel(Socket socket, std::span<const std::string> keys,
                           std::function<void(bool)> await_room)
    : socket_(std::move(socket)), await_room_(std::move(await_room)), proof_(keys) {}

void LocalChannel::greet() {
  const std::scoped_lock lock(mutex_);
  unwritten_.push_back({proof_.greet()});
  write_while_locked();
}

int64_t LocalChannel::send(const Packet& packet) {
  // There is no time on a wire to hide.
  if (packet.message && packet.message->header.has_ahead()) return 0;
  Encoded encoded = encoder_.lay_out(packet);
  const size_t bytes = encoded.head.size() + encoded.array_bytes();
  const uint32_t retired = own_segments_.retire();
  SegmentPool::Taken taken;
  if (encoded.array_bytes() >= kWorthASegment) taken = own_segments_.take(encoded.shared_bytes());
  if (taken.number != 0) encoded.move_arrays_to(taken.bytes);
  queue({taken.number, retired}, std::move(taken.memory), std::move(encoded).to_pieces());
  return static_cast<int64_t>(bytes);
}

void LocalChannel::queue(Record record, Socket memory, std::span<const Piece> pieces) {
  const std::scoped_lock lock(mutex_);
  std::deque<Datagram>& datagrams = may_send_ ? unwritten_ : withheld_;
  const auto begin = [&] {
    const Record own = std::exchange(record, {});
    return &datagrams.emplace_back(
        Datagram{{reinterpret_cast<const char*>(&own), sizeof(own)}, {}, std::move(memory)});
  };
  Datagram* last = begin();
  // Small arrays are copied, and share a datagram.
  const auto add = [&](std::span<const std::byte> bytes, const Tensor* owner) {
    while (!bytes.empty()) {
      if (!last->body.bytes.empty() || last->head.size() == kDatagramBytes) last = begin();
      const auto some = bytes.first(std::min(bytes.size(), kDatagramBytes - last->head.size()));
      bytes = bytes.subspan(some.size());
      if (owner != nullptr && some.size() >= kWorthASegment) {
        last->body = {*owner, some};
      } else {
        last->head.append(reinterpret_cast<const char*>(some.data()), some.size());
      }
    }
  };
  for (const Piece& piece : pieces) {
    add(std::as_bytes(std::span(piece.head)), nullptr);
    for (const Piece::Chunk& chunk : piece.chunks) add(chunk.bytes, &chunk.tensor);
  }
  write_while_locked();
}

void LocalChannel::cancel() { ::shutdown(socket_.descriptor(), SHUT_RDWR); }

void LocalChannel::write() {
  const std::scoped_lock lock(mutex_);
  write_while_locked();
}

void LocalChannel::write_while_locked() {
  for (; !unwritten_.empty(); unwritten_.pop_front()) {
    auto& [head, body, memory] = unwritten_.front();
    // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): it is only read.
    std::array<iovec, 2> parts{{{head.data(), head.size()},
                                {const_cast<std::byte*>(body.bytes.data()), body.bytes.size()}}};
    const int descriptor = memory.descriptor();
    Envelope envelope(parts, descriptor >= 0);
    if (cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header)) {
      *rights = {
          .cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
      std::memcpy(CMSG_DATA(rights), &descriptor, sizeof(int));
    }
    if (::sendmsg(socket_.descriptor(), &envelope.header, MSG_DONTWAIT | MSG_NOSIGNAL) >= 0)
      continue;
    if (errno == EAGAIN) break;
    // What the peer has sent can still be read, and the end is found after that.
    ::shutdown(socket_.descriptor(), SHUT_RDWR);
  }
  if (awaits_room_ == unwritten_.empty()) await_room_(awaits_room_ = !unwritten_.empty());
}

LocalChannel::Arrivals LocalChannel::read() {
  constexpr int kMostAtOnce = 256;  // so that other connections get their turn
  Arrivals arrivals;
  std::array<std::byte, kDatagramBytes> buffer;  // NOLINT(*-member-init)
  for (int count = 0; count < kMostAtOnce; ++count) {
    iovec part{buffer.data(), buffer.size()};
    Envelope envelope({&part, 1}, proof_.is_done());
    const ssize_t size =
        ::recvmsg(socket_.descriptor(), &envelope.header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    // A peer that closes with unread datagrams is reported once, before its own last ones.
    if (size < 0 && errno == ECONNRESET) continue;
    if (size <= 0) {
      arrivals.has_ended = size == 0 || errno != EAGAIN;
      break;
    }
    int descriptor = -1;
    if (const cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header)) {
      std::memcpy(&descriptor, CMSG_DATA(rights), sizeof(int));
    }
    const Socket memory(descriptor);
    if ((envelope.header.msg_flags & (MSG_TRUNC | MSG_CTRUNC)) != 0)
      fail("a datagram is cut short");
    if (proof_.is_done()) {
      take(std::span(buffer).first(size), memory, arrivals);
    } else {
      take_proof({reinterpret_cast<const char*>(buffer.data()), static_cast<size_t>(size)});
    }
  }
  return arrivals;
}

void LocalChannel::take_proof(std::string_view message) {
  const std::scoped_lock lock(mutex_);
  std::string answer = proof_.answer(message, kLocalBinding);
  if (!answer.empty()) unwritten_.push_back({std::move(answer)});
  may_send_ = proof_.is_done();
  if (may_send_) std::ranges::move(std::exchange(withheld_, {}), std::back_inserter(unwritten_));
  write_while_locked();
}

void LocalChannel::take(std::span<const std::byte> datagram, const Socket& memory,
                        Arrivals& arrivals) {
  Record record;
  if (datagram.size() < sizeof(record)) fail("a datagram is too short");
  std::memcpy(&record, datagram.data(), sizeof(record));
  datagram = datagram.subspan(sizeof(record));
  peers_segments_.erase(record.retired);
  if (memory.descriptor() >= 0) peers_segments_[record.segment] = std::make_shared<Segment>(memory);
  if (peers_segments_.size() > SegmentPool::kMostSegments) fail("there are too many segments");
  if (record.segment != 0) {
    const std::shared_ptr<Segment> segment = peers_segments_.at(record.segment);
    // A fork has copies of the arrays' references, but the arrays are still in use in its parent.
    const auto give_back = [segment, owner = OwningProcess()](const void*) {
      if (!owner.is_another()) segment->in_use().store(0, std::memory_order_release);
    };
    decoder_.lend(segment->bytes(), std::shared_ptr<const void>(segment.get(), give_back));
  }
  decoder_.decode(datagram, arrivals.packets);
  arrivals.bytes += datagram.size() + decoder_.take_lent_bytes();
}

}  // namespace cleave
