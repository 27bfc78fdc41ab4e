#pragma once

#include <deque>
#include <span>
#include <string>
#include <vector>

#include "framework/runtime/scope.h"
#include "rpc/wire/archive.h"

namespace cleave {

// What a pserver has told one trainer for one step. Given the same again, another process computes
// the same gradients, even once the step has changed the values. It copies no tensor.
class Answers {
 public:
  // Takes the request's header and ids.
  void add(Message& request, const std::vector<Value>& answers);
  // The scope has the values that never change, which a trainer asks for only once. Throws if the
  // request is for other rows.
  [[nodiscard]] std::vector<Value> repeat(const Message& request, const Scope& scope) const;

  void transfer(Archive& archive) { archive(exchanges_); }

 private:
  struct Answered {
    void transfer(Archive& archive) { archive(asked, ids, values); }

    wire::Exchange asked;
    std::vector<Value> ids;
    std::vector<Value> values;
  };

  [[nodiscard]] Value find_value(const std::string& name, uint32_t round, const Scope& scope) const;
  [[nodiscard]] Value find_rows(const std::string& table, const Tensor& ids) const;

  std::deque<Answered> exchanges_;  // the newest first
};

}  // namespace cleave
