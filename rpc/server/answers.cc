#include "rpc/server/answers.h"

#include <algorithm>

#include "framework/base/error.h"

namespace cleave {

void Answers::add(Message& request, const std::vector<Value>& answers) {
  wire::Exchange& exchange = *request.as_request().mutable_exchange();
  // A step begins with its pull. Any earlier one was for a batch that was dropped.
  if (exchange.pushes().empty() && exchange.round() == 0) exchanges_.clear();
  const auto ids = std::span(request.values).last(exchange.prefetches_size());
  exchanges_.push_front({std::move(exchange), {ids.begin(), ids.end()}, answers});
  constexpr size_t kMost = 1024;
  if (exchanges_.size() > kMost) exchanges_.pop_back();
}

Value Answers::find_value(const std::string& name, uint32_t round, const Scope& scope) const {
  for (const auto& [asked, ids, values] : exchanges_) {
    if (asked.round() != round) continue;  // a sum has one name forward and backward
    const auto found = std::ranges::find(asked.recvs(), name);
    if (found != asked.recvs().end()) return values.at(found - asked.recvs().begin());
  }
  return scope.at(name);
}

Value Answers::find_rows(const std::string& table, const Tensor& ids) const {
  for (const Answered& exchange : exchanges_) {
    for (int i = 0; i < exchange.asked.prefetches_size(); ++i) {
      if (exchange.asked.prefetches(i) == table &&
          std::ranges::equal(exchange.ids.at(i).data.bytes(), ids.bytes())) {
        return exchange.values.at(exchange.asked.recvs_size() + i);
      }
    }
  }
  fail(
      "a lost trainer's batch had other ids of '{}' than the one that was read in its place: a "
      "dataset's map must give the same batch in every process",
      table);
}

std::vector<Value> Answers::repeat(const Message& request, const Scope& scope) const {
  const wire::Exchange& exchange = request.header.request().exchange();
  std::vector<Value> answers;
  for (const std::string& name : exchange.recvs()) {
    if (!answers.emplace_back(find_value(name, exchange.round(), scope)).present())
      fail("'{}' has no value", name);
  }
  auto ids = std::span(request.values).last(exchange.prefetches_size()).begin();
  for (const std::string& table : exchange.prefetches())
    answers.push_back(find_rows(table, (ids++)->data));
  return answers;
}

}  // namespace cleave
