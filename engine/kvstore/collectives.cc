#include "engine/kvstore/collectives.h"

#include <absl/cleanup/cleanup.h>

#include <algorithm>
#include <chrono>

#include "engine/build/builder.h"
#include "framework/base/error.h"
#include "framework/base/hash.h"
#include "framework/runtime/interrupt.h"
#include "rpc/wire/lent_bytes.h"
#include "rpc/wire/scattered_bytes.h"

namespace cleave {
namespace {

// Each message costs as much as copying some hundreds of kilobytes, and a large one leaves the
// cache.
constexpr size_t kLargestPiece = kWirePieceBytes;
constexpr size_t kSmallestPiece = size_t{64} << 10U;
constexpr size_t kWorthSending = size_t{256} << 10U;
constexpr size_t kWorthLending = size_t{256} << 10U;
constexpr size_t kPiecesAheadEach = 2;  // pserver
// A result of this size would not stay in the cache until it is read.
constexpr size_t kWorthStreaming = size_t{16} << 20U;

size_t divide_up(size_t a, size_t b) { return (a + b - 1) / b; }

wire::Combine& combine_of(Message& request) { return *request.as_request().mutable_combine(); }

wire::TensorPiece header_of(const Collective& call, const Type& type, int workers) {
  check_name(call.name);
  wire::TensorPiece header;
  header.set_name(call.name);
  const std::string described = call.original_type.empty() ? to_string(type) : call.original_type;
  if (call.op == Collective::Op::kBroadcast) {
    if (call.root < 0 || call.root >= workers) {
      fail("the root must be from 0 to {}, not {}", workers - 1, call.root);
    }
    header.set_op(wire::TensorPiece::BROADCAST);
    header.set_root(call.root);
    header.set_call(fmt::format("a broadcast of {:.150} by trainer {}", described, call.root));
    return header;
  }
  const bool mean = call.op == Collective::Op::kMean;
  if (type.dtype == DType::kByte || (mean && type.dtype == DType::kInt64)) {
    fail("cannot take the {} of '{}', which is {}", mean ? "mean" : "sum", call.name, described);
  }
  header.set_op(mean ? wire::TensorPiece::MEAN : wire::TensorPiece::SUM);
  header.set_call(fmt::format("a {} of {:.150}", mean ? "mean" : "sum", described));
  return header;
}

// The value as a list, in that buffer. A broadcast has bytes for elements.
Tensor elements_of(const Collective& call, const ArrayView& value, Buffer buffer) {
  const DType dtype = call.op == Collective::Op::kBroadcast ? DType::kByte : value.type.dtype;
  return {dtype, {static_cast<int64_t>(value.bytes.size() / size_of(dtype))}, std::move(buffer)};
}

}  // namespace

// A tensor is cut into pieces, each of which one pserver adds up or passes on.
struct Collectives::Transfer {
  template <typename Byte>
  [[nodiscard]] std::span<Byte> piece_of(std::span<Byte> whole, size_t piece) const {
    const auto rest = whole.subspan(piece * piece_bytes);
    return rest.first(std::min(rest.size(), piece_bytes));
  }
  [[nodiscard]] int pserver_of(size_t piece) const {
    return static_cast<int>((first_pserver + piece) % pservers);
  }
  [[nodiscard]] bool is_broadcast() const { return header.op() == wire::TensorPiece::BROADCAST; }
  [[nodiscard]] bool has_root(int rank) const {
    return is_broadcast() && std::cmp_equal(header.root(), rank);
  }

  struct Piece {
    Tensor result;
    bool arrived = false;
  };

  wire::TensorPiece header;
  // The first piece's pserver follows from the name alone, so that any two shapes meet there.
  size_t first_pserver = 0;
  size_t pservers = 0;
  size_t piece_bytes = 0;
  std::vector<Piece> pieces;
  // How many pieces may be sent without their results. 0 sets no limit.
  size_t window = 0;
  size_t sent = 0;
  size_t arrived = 0;
  std::string error;
};

Collectives::Collectives(std::shared_ptr<Job> job, uint64_t plan)
    : job_(std::move(job)),
      plan_(plan),
      rank_(job_->session().rank()),
      lanes_(job_->session().pservers()) {}

std::shared_ptr<Collectives::Transfer> Collectives::start(const Collective& call,
                                                          const ArrayView& value) {
  auto transfer = std::make_shared<Transfer>();
  transfer->header = header_of(call, value.type, job_->session().trainers());
  transfer->pservers = lanes_.size();
  transfer->first_pserver = hash_bytes(call.name) % lanes_.size();
  const size_t even =
      divide_up(value.bytes.size(), lanes_.size() * sizeof(double)) * sizeof(double);
  transfer->piece_bytes = std::clamp(even, kSmallestPiece, kLargestPiece);
  transfer->pieces.resize(
      std::max<size_t>(divide_up(value.bytes.size(), transfer->piece_bytes), 1));
  const Lock lock(mutex_);
  transfer->header.set_round(rounds_[call.name]++);
  under_way_[{call.name, transfer->header.round()}] = transfer;
  return transfer;
}

void Collectives::send_next(Transfer& transfer, const Tensor& elements, bool lends) {
  const size_t number = transfer.sent++;
  const size_t element_bytes = size_of(elements.dtype());
  const bool listens = transfer.is_broadcast() && !transfer.has_root(rank_);
  const size_t bytes = listens ? 0 : transfer.piece_of(elements.bytes(), number).size();
  const auto first = static_cast<int64_t>(number * transfer.piece_bytes / element_bytes);
  const auto count = static_cast<int64_t>(bytes / element_bytes);
  // With two axes, the codec does not take integers for a list of ids and keep them.
  Tensor piece = elements.slice_rows(first, count).reshaped({1, count});
  if (!lends) piece.writable_bytes();

  const Lock lock(mutex_);
  if (!transfer.error.empty()) return;
  if (transfer.has_root(rank_)) transfer.pieces[number].result = piece;
  const int pserver = transfer.pserver_of(number);
  Lane& lane = lanes_[pserver];
  wire::TensorPiece& header = *combine_of(lane.unsent).add_pieces() = transfer.header;
  header.set_number(number);
  header.set_paced(transfer.window > 0 && number + transfer.window < transfer.pieces.size());
  lane.unsent.values.emplace_back(std::move(piece));
  lane.unsent_bytes += bytes;
  if (lane.unsent_bytes >= kWorthSending || lane.unsent.values.size() == kMaxTensorPieces) {
    post(pserver);
  }
}

void Collectives::post(int pserver) {
  Lane& lane = lanes_[pserver];
  combine_of(lane.unsent);
  lane.unsent.as_request().set_plan(plan_);
  lane.unsent_bytes = 0;
  lane.requests.push_back(job_->session().post(pserver, std::exchange(lane.unsent, {})));
}

void Collectives::post_all() {
  for (int pserver = 0; pserver < std::ssize(lanes_); ++pserver) {
    if (lanes_[pserver].unsent.header.has_request()) post(pserver);
  }
}

void Collectives::flush() {
  const Lock lock(mutex_);
  post_all();
}

void Collectives::close() {
  const Lock lock(mutex_);
  closed_ = true;
  if (job_->is_open()) post_all();
}

// Workers that disagree on a size have sent pieces that nothing will ever match.
void Collectives::withdraw(const Transfer& transfer) {
  for (size_t i = 0; i < std::min(transfer.pieces.size(), lanes_.size()); ++i) {
    Lane& lane = lanes_[transfer.pserver_of(i)];
    *combine_of(lane.unsent).add_withdrawn() = transfer.header;
  }
}

void Collectives::take(Message reply) {
  const wire::Reply& header = reply.header.reply();
  if (header.status() == wire::REFUSED) job_->session().abort_and_throw(header.error());
  for (size_t i = 0; const wire::TensorPiece& arrival : header.combined().pieces()) {
    Tensor& value = reply.values.at(i++).data;
    const auto at = under_way_.find({arrival.name(), arrival.round()});
    if (at == under_way_.end()) continue;
    Transfer& transfer = *at->second;
    Transfer::Piece& piece = transfer.pieces.at(arrival.number());
    piece.arrived = true;
    if (!transfer.has_root(rank_)) piece.result = std::move(value);
    transfer.error = arrival.error();
    if (!transfer.error.empty()) withdraw(transfer);
    if (!transfer.error.empty() || ++transfer.arrived == transfer.pieces.size()) {
      under_way_.erase(at);
    }
  }
}

// One waiting thread reads a lane for all.
void Collectives::read_reply(int pserver, const std::string& call, Lock& lock) {
  Lane& lane = lanes_[pserver];
  if (lane.has_reader) {
    has_read_.wait_for(lock, std::chrono::duration<Seconds>(kTick));
    lock.unlock();
    check_interrupt();
    lock.lock();
    return;
  }
  if (lane.requests.empty()) post(pserver);
  const Session::Ticket ticket = lane.requests.front();
  lane.requests.pop_front();
  lane.has_reader = true;
  lock.unlock();
  absl::Cleanup end_reading = [&] {
    lock.lock();
    lane.has_reader = false;
    has_read_.notify_all();
  };
  Message reply = std::move(job_->session().wait({&ticket, 1}, call)[0]);
  std::move(end_reading).Invoke();
  take(std::move(reply));
}

void Collectives::await(Transfer& transfer, size_t piece) {
  std::ignore = job_->session();  // throws in a fork, where the lock may be held for good
  Session::check_not_in_wait();
  const std::string& name = transfer.header.name();
  Lock lock(mutex_);
  while (!transfer.pieces[piece].arrived && transfer.error.empty()) {
    if (closed_) fail("the store was closed before '{}' had its result", name);
    post_all();
    read_reply(transfer.pserver_of(piece),
               fmt::format("{}('{}')", transfer.is_broadcast() ? "broadcast" : "allreduce", name),
               lock);
  }
  if (!transfer.error.empty()) {
    if (!closed_) post_all();
    throw Error(transfer.error);
  }
}

void Collectives::receive(Transfer& transfer, size_t piece, std::span<std::byte> out) {
  await(transfer, piece);
  const Tensor& result = transfer.pieces[piece].result;
  const auto place = transfer.piece_of(out, piece);
  if (result.size() * size_of(result.dtype()) != place.size()) {
    fail("a piece of '{}' came back with another size", transfer.header.name());
  }
  // This process's pserver may have made it there.
  if (place.empty() || run_from(result, 0).data() == place.data()) return;
  copy_bytes(result, 0, place,
             out.size() >= kWorthStreaming ? Stores::kPastCache : Stores::kCached);
}

bool Collectives::fails_for_all(const Transfer& transfer) {
  const Lock lock(mutex_);
  return !transfer.error.empty();
}

void Collectives::run(const Collective& call, const ArrayView& value, std::span<std::byte> out) {
  check_result_fits(value.type, out);
  const std::less before;
  if (out.data() != value.bytes.data() && before(out.data(), std::to_address(value.bytes.end())) &&
      before(value.bytes.data(), std::to_address(out.end()))) {
    // A result could overwrite what is still to be sent.
    begin(call, value).wait(out);
    return;
  }
  Session::check_not_in_wait();
  const std::shared_ptr<Transfer> transfer = start(call, value);
  transfer->window = kPiecesAheadEach * lanes_.size();
  // A sum that has come back no longer needs its terms. A broadcast's result is the piece itself.
  const bool lends = value.owner && out.size() >= kWorthLending && !transfer->is_broadcast() &&
                     job_->session().trainers() > 1;
  const auto loan = std::make_shared<LentBytes>(out, value.owner);
  const Tensor elements = elements_of(call, value,
                                      lends && out.data() == value.bytes.data()
                                          ? Buffer(loan)
                                          : Buffer::borrow(value.bytes.data(), value.owner));
  const size_t count = transfer->pieces.size();
  try {
    for (size_t piece = 0; piece < count; ++piece) {
      while (transfer->sent < std::min(count, piece + transfer->window)) {
        send_next(*transfer, elements, lends);
      }
      receive(*transfer, piece, out);
      transfer->pieces[piece].result = {};
    }
  } catch (...) {
    loan->recall();
    // The others could still get a sum, of whatever the caller writes to its array next.
    if (lends && !fails_for_all(*transfer))
      job_->abort(fmt::format("it left allreduce('{}') unfinished", call.name));
    throw;
  }
}

Handle Collectives::begin(const Collective& call, const ArrayView& value) {
  const std::shared_ptr<Transfer> transfer = start(call, value);
  const Tensor elements = elements_of(call, value, Buffer::borrow(value.bytes.data(), nullptr));
  while (transfer->sent < transfer->pieces.size()) send_next(*transfer, elements, false);
  // Its shares can be too small to fill a request.
  if (value.bytes.size() >= kWorthSending) flush();
  const auto finish = [self = shared_from_this(), transfer](std::span<std::byte> out) {
    for (size_t i = 0; i < transfer->pieces.size(); ++i) self->receive(*transfer, i, out);
  };
  return {finish, value.type};
}

}  // namespace cleave
