#include "rpc/wire/codec.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "framework/base/error.h"
#include "framework/base/rows.h"
#include "framework/base/thread_pool.h"
#include "rpc/wire/bfloat16.h"

namespace cleave {
namespace {

static_assert(std::endian::native == std::endian::little, "the wire is little-endian");

// With overlap, a push follows its prefetch by two requests.
constexpr size_t kRecentMessages = 2;
constexpr size_t kWorthKeeping = size_t{64} << 10U;
constexpr size_t kLengthBytes = sizeof(uint32_t);

// The kernel tends to put a message at the start of a page, and large arrays start 0 to 128 bytes
// into one. Zen 3 copies ten times more slowly to a place that is under 32 bytes further into its
// page than the source is, so a large tensor must not follow a short head.
constexpr size_t kWorthPadding = size_t{64} << 10U;
constexpr size_t kPaddingBytes = 256;

size_t whole_lines(size_t bytes) { return round_up(static_cast<int64_t>(bytes), 64); }

bool is_id_list(const Tensor& tensor) {
  constexpr int64_t kWorthNaming = 8;
  return tensor.dtype() == DType::kInt64 && tensor.shape().rank() == 1 &&
         tensor.size() >= kWorthNaming;
}

}  // namespace

std::optional<uint32_t> RecentIds::find(const Tensor& tensor) const {
  if (!is_id_list(tensor)) return std::nullopt;
  const auto same = std::ranges::find_if(lists_, [&](const Tensor& list) {
    return std::ranges::equal(list.read<int64_t>(), tensor.read<int64_t>());
  });
  return same == lists_.end() ? std::nullopt : std::optional<uint32_t>(same - lists_.begin());
}

const Tensor& RecentIds::at(uint32_t number) const {
  if (number >= lists_.size()) fail("there is no recent list of ids number {}", number);
  return lists_[number];
}

void RecentIds::add(const Tensor& tensor) {
  if (!is_id_list(tensor)) return;
  lists_.push_back(tensor);
  ++added_;
}

void RecentIds::end_message() {
  if (added_ == 0) return;
  lists_per_message_.push_back(std::exchange(added_, 0));
  if (lists_per_message_.size() <= kRecentMessages) return;
  lists_.erase(lists_.begin(), lists_.begin() + static_cast<ptrdiff_t>(lists_per_message_.front()));
  lists_per_message_.pop_front();
}

size_t Encoded::array_bytes() const {
  size_t bytes = 0;
  for (const Tensor& array : arrays) bytes += array.bytes().size();
  return bytes;
}

size_t Encoded::shared_bytes() const {
  size_t bytes = 0;
  for (const Tensor& array : arrays) bytes += whole_lines(array.bytes().size());
  return bytes;
}

void Encoded::move_arrays_to(std::span<std::byte> shared) {
  constexpr size_t kRunBytes = size_t{128} << 10U;
  const bool is_large = shared_bytes() >= 2 * kRunBytes;
  std::vector<std::pair<std::span<const std::byte>, std::byte*>> runs;
  for (std::byte* to = shared.data(); const Tensor& array : arrays) {
    const std::span<const std::byte> bytes = array.bytes();
    for (size_t at = 0; at < bytes.size(); at += kRunBytes) {
      runs.emplace_back(bytes.subspan(at, std::min(kRunBytes, bytes.size() - at)), to + at);
    }
    to += whole_lines(bytes.size());
  }
  parallel_ranges(std::ssize(runs), is_large ? 1 : std::ssize(runs),
                  [&](int64_t first, int64_t end) {
                    for (const auto& [from, to] : std::span(runs).subspan(first, end - first)) {
                      std::memcpy(to, from.data(), from.size());
                    }
                  });
  arrays.clear();
}

std::vector<Piece> Encoded::to_pieces() && {
  std::vector<Piece> pieces(1);
  pieces[0].head = std::move(head);
  size_t room = kWirePieceBytes;
  for (const Tensor& array : arrays) {
    for (std::span<const std::byte> left = array.bytes(); !left.empty();) {
      if (room == 0) {
        pieces.emplace_back();
        room = kWirePieceBytes;
      }
      const size_t size = std::min(room, left.size());
      pieces.back().chunks.push_back({array, left.first(size)});
      left = left.subspan(size);
      room -= size;
    }
  }
  return pieces;
}

void Encoder::add(const Tensor& tensor, bool rounds, wire::TensorSpec& spec, Encoded& encoded) {
  rounds &= tensor.dtype() == DType::kFloat32 && tensor.shape().rank() > 0;
  const auto sent = std::ranges::find_if(ahead_, [&](const auto& early) {
    return early.first.bytes().data() == tensor.bytes().data() && early.second == rounds &&
           early.first.shape() == tensor.shape() && early.first.dtype() == tensor.dtype();
  });
  if (sent != ahead_.end()) return spec.set_ahead(sent - ahead_.begin());
  if (const auto number = recent_.find(tensor)) return spec.set_same_as(*number);
  recent_.add(tensor);
  spec.set_dtype(static_cast<uint32_t>(tensor.dtype()));
  spec.mutable_dims()->Add(tensor.shape().begin(), tensor.shape().end());
  spec.set_bfloat16(rounds);
  encoded.arrays.push_back(rounds ? to_bfloat16(tensor) : tensor);
}

Encoded Encoder::lay_out(const Packet& packet) {
  wire::Frame frame;
  *frame.mutable_control() = packet.control;
  Encoded encoded;
  const Message* message = packet.message.get();
  if (message != nullptr && message->header.has_ahead() &&
      ahead_.size() + message->values.size() > kMaxTensorPieces) {
    message = nullptr;
  }
  if (message != nullptr) {
    *frame.mutable_header() = message->header;
    for (const Value& value : message->values) {
      wire::ValueSpec& spec = *frame.add_values();
      spec.set_kind(static_cast<uint32_t>(value.kind));
      add(value.data, message->bfloat16, *spec.mutable_data(), encoded);
      if (value.kind != VarKind::kDense)
        add(value.index, message->bfloat16, *spec.mutable_index(), encoded);
    }
    recent_.end_message();
    if (message->header.request().has_exchange()) ahead_.clear();
    for (size_t i = 0; message->header.has_ahead() && i < message->values.size(); ++i) {
      ahead_.emplace_back(message->values[i].data,
                          frame.values(static_cast<int>(i)).data().bfloat16());
    }
  }
  if (encoded.array_bytes() >= kWorthPadding) frame.mutable_padding()->resize(kPaddingBytes);
  encoded.head.resize(kLengthBytes);
  frame.AppendToString(&encoded.head);
  const auto length = static_cast<uint32_t>(encoded.head.size() - kLengthBytes);
  std::memcpy(encoded.head.data(), &length, kLengthBytes);
  return encoded;
}

void Decoder::lend(std::span<const std::byte> shared, std::shared_ptr<const void> owner) {
  if (packet_ || !head_.empty()) fail("shared memory has come in the middle of a packet");
  lent_ = shared;
  lender_ = std::move(owner);
}

// What is small, or is kept as a recent list of ids, is copied, so that it holds no memory back.
Tensor Decoder::take_lent(DType dtype, const Shape& shape, bool is_rounded) {
  constexpr size_t kWorthBorrowing = 2048;
  const size_t bytes = shape.elements() * (is_rounded ? 2 : size_of(dtype));
  if (whole_lines(bytes) > lent_.size()) fail("an array is larger than its shared memory");
  const auto own = std::exchange(lent_, lent_.subspan(whole_lines(bytes))).first(bytes);
  lent_bytes_ += bytes;
  Tensor tensor(dtype, shape, Buffer::borrow(own.data(), lender_));
  if (is_rounded) {
    if (dtype != DType::kFloat32) fail("only float32 can be rounded");
    from_bfloat16(own, tensor.reset<float>(shape));
  } else if (bytes < kWorthBorrowing || is_id_list(tensor)) {
    tensor.writable_bytes();
  }
  return tensor;
}

Tensor Decoder::make_tensor(const wire::TensorSpec& spec, bool keeps, size_t& total_bytes) {
  if (spec.has_same_as()) return recent_.at(spec.same_as());
  if (spec.has_ahead()) {
    if (spec.ahead() >= ahead_.size()) fail("no value number {} was sent ahead", spec.ahead());
    return ahead_[spec.ahead()];
  }
  if (spec.dtype() > static_cast<uint32_t>(DType::kByte)) fail("no dtype is {}", spec.dtype());
  const auto dtype = static_cast<DType>(spec.dtype());
  const Shape shape(std::span(spec.dims().data(), spec.dims().size()));
  if (!shape.is_static()) fail("a length is negative");
  // An axis of length 0 must not hide others whose product overflows.
  size_t bytes = size_of(dtype);
  for (const int64_t length : shape) {
    if (std::cmp_greater(length, (kMaxMessageBytes - total_bytes) / bytes)) {
      fail("a message can have at most {} GiB", kMaxMessageBytes >> 30U);
    }
    bytes *= std::max<int64_t>(length, 1);
  }
  bytes = shape.elements() * size_of(dtype);
  total_bytes += bytes;
  if (lender_) {
    Tensor lent = take_lent(dtype, shape, spec.bfloat16());
    recent_.add(lent);
    return lent;
  }
  if (keeps && bytes >= kWorthKeeping && !spec.bfloat16()) {
    auto runs = std::make_shared<ScatteredBytes>();
    unfilled_.push_back({bytes, nullptr, runs.get()});
    Tensor kept(dtype, shape, Buffer(std::move(runs)));
    recent_.add(kept);
    return kept;
  }
  Tensor tensor(dtype, shape);
  Tensor* arriving = &tensor;
  if (spec.bfloat16()) {
    const std::span<float> floats = tensor.write<float>();
    arriving = &rounded_.emplace_back(Tensor(DType::kByte, {2 * tensor.size()}), floats).first;
  }
  const std::span<std::byte> space = arriving->writable_bytes();
  if (!space.empty()) unfilled_.push_back({space.size(), space.data(), nullptr});
  recent_.add(tensor);
  return tensor;
}

void Decoder::start_packet(bool can_keep) {
  wire::Frame frame;
  if (!frame.ParseFromArray(head_.data() + kLengthBytes,
                            static_cast<int>(head_.size() - kLengthBytes))) {
    fail("the header cannot be parsed");
  }
  head_.clear();
  packet_ = {.control = frame.control()};
  if (!frame.has_header()) return;
  auto message = std::make_shared<Message>();
  message->header.Swap(frame.mutable_header());
  const wire::Header& header = message->header;
  const bool keeps = can_keep && (header.request().has_combine() || header.reply().has_combined());
  size_t total_bytes = 0;
  for (const wire::ValueSpec& spec : frame.values()) {
    if (spec.kind() >= static_cast<uint32_t>(VarKind::kTable)) fail("no kind is {}", spec.kind());
    Value& value = message->values.emplace_back(make_tensor(spec.data(), keeps, total_bytes));
    value.kind = static_cast<VarKind>(spec.kind());
    if (value.kind != VarKind::kDense) value.index = make_tensor(spec.index(), false, total_bytes);
  }
  recent_.end_message();
  packet_->message = std::move(message);
}

void Decoder::decode(std::span<const std::byte> bytes, std::vector<Packet>& packets,
                     const std::shared_ptr<const void>& owner) {
  const auto take = [&](size_t wanted) {
    const auto taken = bytes.first(std::min(wanted, bytes.size()));
    bytes = bytes.subspan(taken.size());
    return taken;
  };
  const auto fill_head = [&](size_t size) {
    if (head_.size() >= size) return true;
    const auto taken = take(size - head_.size());
    head_.append(reinterpret_cast<const char*>(taken.data()), taken.size());
    return head_.size() == size;
  };
  while (!bytes.empty()) {
    if (packet_) {
      Unfilled& space = unfilled_.front();
      const auto taken = take(space.bytes);
      if (space.runs != nullptr) {
        space.runs->append(taken, owner);
      } else {
        space.next = std::copy_n(taken.data(), taken.size(), space.next);
      }
      space.bytes -= taken.size();
      if (space.bytes == 0) unfilled_.pop_front();
    } else {
      if (!fill_head(kLengthBytes)) return;
      uint32_t length = 0;
      std::memcpy(&length, head_.data(), kLengthBytes);
      if (length > kMaxHeaderBytes) fail("a header can have at most {} bytes", kMaxHeaderBytes);
      if (!fill_head(kLengthBytes + length)) return;
      start_packet(owner != nullptr);
    }
    if (packet_ && unfilled_.empty()) end_packet(packets);
  }
}

void Decoder::end_packet(std::vector<Packet>& packets) {
  for (const auto& [halves, floats] : std::exchange(rounded_, {}))
    from_bfloat16(halves.bytes(), floats);
  lender_.reset();
  Packet& packet = packets.emplace_back(*std::exchange(packet_, std::nullopt));
  if (!packet.message) return;
  if (packet.message->header.request().has_exchange()) ahead_.clear();
  if (!packet.message->header.has_ahead()) return;
  for (const Value& value : packet.message->values) ahead_.push_back(value.data);
  if (ahead_.size() > kMaxTensorPieces) fail("too many values were sent ahead");
  packet.message.reset();
}

}  // namespace cleave
