#pragma once

#include <cstddef>
#include <deque>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "rpc/wire/message.h"
#include "rpc/wire/scattered_bytes.h"

// Between packets and the pieces that one connection carries. A packet's first piece starts with
// the length of its wire::Frame, in four bytes, and that frame.
namespace cleave {

// The lists of ids in a connection's last few messages, which both ends keep alike. A push names
// the list of its own prefetch instead of carrying it again.
class RecentIds {
 public:
  [[nodiscard]] std::optional<uint32_t> find(const Tensor& tensor) const;
  // Throws if there is no such list.
  [[nodiscard]] const Tensor& at(uint32_t number) const;
  // Keeps the tensor if it is such a list.
  void add(const Tensor& tensor);
  void end_message();

 private:
  std::deque<Tensor> lists_;
  std::deque<size_t> lists_per_message_;
  size_t added_ = 0;
};

struct Piece {
  // Some bytes of a tensor, which keeps them alive and unchanged.
  struct Chunk {
    Tensor tensor;
    std::span<const std::byte> bytes;
  };

  std::string head;
  std::vector<Chunk> chunks;
};

// A packet's head, and the arrays whose bytes follow it.
struct Encoded {
  std::string head;
  std::vector<Tensor> arrays;

  [[nodiscard]] size_t array_bytes() const;
  // In shared memory each array starts on a cache line.
  [[nodiscard]] size_t shared_bytes() const;
  // Copies them there, for Decoder::lend, and leaves only the head.
  void move_arrays_to(std::span<std::byte> shared);
  std::vector<Piece> to_pieces() &&;
};

class Encoder {
 public:
  Encoded lay_out(const Packet& packet);
  std::vector<Piece> encode(const Packet& packet) { return lay_out(packet).to_pieces(); }

 private:
  void add(const Tensor& tensor, bool rounds, wire::TensorSpec& spec, Encoded& encoded);

  RecentIds recent_;
  // Since the last exchange. To hold a tensor keeps its elements as they are.
  std::vector<std::pair<Tensor, bool>> ahead_;  // with whether it was rounded
};

class Decoder {
 public:
  // Takes the next bytes, cut anywhere, and appends the packets that they complete.
  // Throws if they are malformed, and cannot be used after that.
  // With an owner that keeps the bytes alive, the large pieces of an allreduce are not copied.
  void decode(std::span<const std::byte> bytes, std::vector<Packet>& packets,
              const std::shared_ptr<const void>& owner = nullptr);
  // The arrays of the packet that starts next are in that memory, which its large ones then use for
  // as long as they keep `owner`.
  void lend(std::span<const std::byte> shared, std::shared_ptr<const void> owner);
  // How many bytes of arrays have come that way since the last call.
  size_t take_lent_bytes() { return std::exchange(lent_bytes_, 0); }

 private:
  // Where the rest of a tensor goes: one of the two pointers is null.
  struct Unfilled {
    size_t bytes;
    std::byte* next;
    ScatteredBytes* runs;
  };

  void start_packet(bool can_keep);
  Tensor make_tensor(const wire::TensorSpec& spec, bool keeps, size_t& total_bytes);
  Tensor take_lent(DType dtype, const Shape& shape, bool is_rounded);
  void end_packet(std::vector<Packet>& packets);

  RecentIds recent_;
  std::vector<Tensor> ahead_;
  std::span<const std::byte> lent_;
  std::shared_ptr<const void> lender_;
  size_t lent_bytes_ = 0;
  std::string head_;
  std::optional<Packet> packet_;
  std::deque<Unfilled> unfilled_;
  std::vector<std::pair<Tensor, std::span<float>>> rounded_;  // what arrives, and where it belongs
};

}  // namespace cleave
