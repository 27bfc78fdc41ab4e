#include "rpc/server/combiner.h"

#include <algorithm>
#include <set>

#include "framework/base/error.h"
#include "rpc/server/sum.h"
#include "rpc/wire/description.h"
#include "rpc/wire/lent_bytes.h"

namespace cleave {
namespace {

constexpr size_t kMostTextBytes = 400;

std::string trainers_named(const Names& ranks) {
  return (ranks.size() == 1 ? "trainer " : "trainers ") + join_some(ranks, ", ");
}

}  // namespace

Combiner::Combiner(int processes, Respond respond)
    : respond_(std::move(respond)), trainers_(processes) {}

Combiner::Place Combiner::place_of(const wire::TensorPiece& piece) {
  return {piece.name(), piece.round(), piece.number()};
}

void Combiner::check(int rank, const Message& request) const {
  const auto& pieces = request.header.request().combine().pieces();
  if (!trainers_[rank].fate.empty()) fail("trainer {} {}", rank, trainers_[rank].fate);
  if (std::cmp_not_equal(pieces.size(), request.values.size())) {
    fail("there are {} values for {} pieces", request.values.size(), pieces.size());
  }
  std::set<Place> places;
  for (size_t i = 0; const wire::TensorPiece& piece : pieces) {
    const Value& value = request.values[i++];
    if (piece.name().size() + piece.call().size() > kMostTextBytes) fail("a name is too long");
    if (!wire::TensorPiece::Op_IsValid(piece.op()) || piece.root() >= trainers_.size() ||
        value.kind != VarKind::kDense || !value.present() ||
        (value.data.dtype() == DType::kByte) != (piece.op() == wire::TensorPiece::BROADCAST)) {
      fail("the piece of '{}' is malformed", piece.name());
    }
    const auto known = waiting_.find(place_of(piece));
    if (!places.insert(place_of(piece)).second ||
        (known != waiting_.end() && known->second.contains(rank))) {
      fail("a piece of '{}' was sent twice", piece.name());
    }
  }
}

void Combiner::post(int rank, Message request) {
  check(rank, request);
  wire::Combine& combine = *request.as_request().mutable_combine();
  concerned_.insert(rank);
  trainers_[rank].requests.push_back(request.header.request().id());
  for (size_t i = 0; wire::TensorPiece& piece : *combine.mutable_pieces()) {
    const auto at = waiting_.try_emplace(place_of(piece)).first;
    at->second[rank] = {std::move(piece), std::move(request.values[i++].data)};
    ++trainers_[rank].unmatched;
    settle(at);
  }
  for (const wire::TensorPiece& tensor : combine.withdrawn()) withdraw(rank, tensor);
  answer();
}

// The first piece stays. Every trainer sends one, and may be waiting for its error there.
void Combiner::withdraw(int rank, const wire::TensorPiece& tensor) {
  auto at = waiting_.lower_bound({tensor.name(), tensor.round(), 1});
  while (at != waiting_.end() && std::get<0>(at->first) == tensor.name() &&
         std::get<1>(at->first) == tensor.round()) {
    trainers_[rank].unmatched -= static_cast<int64_t>(at->second.erase(rank));
    at = at->second.empty() ? waiting_.erase(at) : std::next(at);
  }
}

void Combiner::drop(int rank, const std::string& fate) {
  if (!trainers_[rank].fate.empty()) return;
  trainers_[rank].fate = fate;
  gone_.push_back(rank);
  concerned_.insert(rank);
  for (auto at = waiting_.begin(); at != waiting_.end();) settle(at++);
  answer();
}

std::string Combiner::find_conflict(const Pieces& pieces) {
  const Piece& first = pieces.begin()->second;
  const auto is_like_first = [&](const auto& entry) {
    const auto& [header, value] = entry.second;
    return header.call() == first.header.call() && header.op() == first.header.op() &&
           header.root() == first.header.root() && value.dtype() == first.value.dtype() &&
           (header.op() == wire::TensorPiece::BROADCAST || value.shape() == first.value.shape());
  };
  if (std::ranges::all_of(pieces, is_like_first)) return {};
  std::map<std::string, Names> ranks_by_call;
  for (const auto& [rank, piece] : pieces) {
    ranks_by_call[piece.header.call()].push_back(std::to_string(rank));
  }
  Names claims;
  for (const auto& [call, ranks] : ranks_by_call) {
    claims.push_back(fmt::format("{} submitted {}", trainers_named(ranks), call));
  }
  return fmt::format("the trainers disagree on '{}': {}", first.header.name(),
                     join_some(claims, "; "));
}

Tensor Combiner::combine(const Pieces& pieces) {
  const wire::TensorPiece& header = pieces.begin()->second.header;
  if (header.op() == wire::TensorPiece::BROADCAST || pieces.size() == 1) {
    return pieces.at(static_cast<int>(header.root())).value;
  }
  std::vector<const Tensor*> terms;
  terms.reserve(pieces.size());
  for (const auto& [rank, piece] : pieces) terms.push_back(&piece.value);
  const auto add_up_in = [&](std::span<std::byte> out) {
    add_up(terms, terms[0]->dtype(), header.op() == wire::TensorPiece::MEAN, out);
  };
  // The sum travels from the lender's array, which is its own again once it has the last piece's
  // result. By then every paced trainer has this one.
  if (std::ranges::all_of(pieces, [](const auto& entry) { return entry.second.header.paced(); })) {
    for (const Tensor* term : terms) {
      auto* loan = dynamic_cast<LentBytes*>(term->buffer().deferred());
      if (loan != nullptr && loan->overwrite(term->offset_bytes(), term->bytes().size(), add_up_in))
        return *term;
    }
  }
  Tensor total(terms[0]->dtype(), terms[0]->shape());
  add_up_in(total.writable_bytes());
  return total;
}

void Combiner::settle(Waiting::iterator at) {
  Pieces& pieces = at->second;
  const auto missed = std::ranges::find_if(gone_, [&](int rank) { return !pieces.contains(rank); });
  if (missed == gone_.end() && pieces.size() < trainers_.size()) return;
  const std::string error = missed == gone_.end()
                                ? find_conflict(pieces)
                                : fmt::format("trainer {} {}, and never submitted '{}'", *missed,
                                              trainers_[*missed].fate, std::get<0>(at->first));
  const Tensor nothing(DType::kByte, {0});
  const Tensor result = error.empty() ? combine(pieces) : nothing;
  for (auto& [rank, piece] : pieces) {
    const bool has_it = piece.header.op() == wire::TensorPiece::BROADCAST &&
                        std::cmp_equal(piece.header.root(), rank);
    piece.header.clear_call();
    piece.header.set_error(error);
    --trainers_[rank].unmatched;
    concerned_.insert(rank);
    trainers_[rank].results.push_back({std::move(piece.header), has_it ? nothing : result});
  }
  waiting_.erase(at);
}

void Combiner::answer() {
  for (const int rank : std::exchange(concerned_, {})) {
    auto& [requests, results, unmatched, fate] = trainers_[rank];
    if (!fate.empty()) results.clear();
    for (; !requests.empty() && (!results.empty() || unmatched == 0 || !fate.empty());
         requests.pop_front()) {
      Message message;
      wire::Reply& reply = message.as_reply();
      reply.set_id(requests.front());
      for (size_t bytes = 0; !results.empty() && bytes < kMaxHeaderBytes / 2; results.pop_front()) {
        bytes += kMostTextBytes + results.front().header.error().size();
        reply.mutable_combined()->mutable_pieces()->Add(std::move(results.front().header));
        message.values.emplace_back(std::move(results.front().value));
      }
      respond_(rank, std::move(message));
    }
  }
}

std::string Combiner::describe_wait(const std::function<std::string(int)>& condition) const {
  Names waits;
  const std::string* last_name = nullptr;
  for (const auto& [place, pieces] : waiting_) {
    const std::string& name = std::get<0>(place);
    if (last_name != nullptr && name == *last_name) continue;
    last_name = &name;
    Names senders;
    Names debtors;
    for (int rank = 0; rank < std::ssize(trainers_); ++rank) {
      if (pieces.contains(rank)) {
        senders.push_back(std::to_string(rank));
      } else {
        debtors.push_back(fmt::format("trainer {}, which {}", rank, condition(rank)));
      }
    }
    waits.push_back(fmt::format("'{}', {} from {}, awaits {}", name,
                                pieces.begin()->second.header.call(), trainers_named(senders),
                                join_some(debtors, "; ")));
  }
  return join_some(waits, "; ");
}

}  // namespace cleave
