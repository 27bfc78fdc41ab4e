#pragma once

#include <gmock/gmock.h>

#include <string>
#include <vector>

#include "framework/base/error.h"
#include "framework/ir/text.h"
#include "framework/runtime/compiled_program.h"
#include "operators/operators.h"

namespace cleave {

// One block in the text form, whose inputs are set without checks, as a faulty peer might.
class TextRun {
 public:
  TextRun(const std::string& declarations, const std::string& ops)
      : compiled_(
            parse_text("cleave 1\nprogram {}\n" + declarations + "\nblock main:\n" + ops + "\n"),
            registry()),
        scope_(compiled_.program()) {}

  bool operator()(const Feed& values) {
    for (const auto& [name, value] : values) scope_.at(name) = value;
    return compiled_.run(0, scope_);
  }

  [[nodiscard]] const Value& at(std::string_view name) const { return scope_.at(name); }
  [[nodiscard]] std::vector<float> floats(std::string_view name) const {
    return list<float>(at(name).data);
  }
  [[nodiscard]] Ints ints(std::string_view name) const { return list<int64_t>(at(name).data); }
  [[nodiscard]] Ints index(std::string_view name) const { return list<int64_t>(at(name).index); }

 private:
  template <typename T>
  static std::vector<T> list(const Tensor& tensor) {
    return {tensor.read<T>().begin(), tensor.read<T>().end()};
  }
  static const OpRegistry& registry() {
    static const OpRegistry all = [] {
      OpRegistry ops;
      add_operators(ops);
      return ops;
    }();
    return all;
  }

  CompiledProgram compiled_;
  Scope scope_;
};

inline Tensor id_list(const Ints& ids) { return Tensor::of<int64_t>({std::ssize(ids)}, ids); }

inline Tensor float_rows(int64_t width, const std::vector<float>& elements) {
  return Tensor::of<float>({std::ssize(elements) / width, width}, elements);
}

inline Value sparse_rows(const Ints& ids, int64_t width, const std::vector<float>& elements) {
  return Value::sparse(id_list(ids), float_rows(width, elements));
}

// The message of the Error that `call` throws.
template <typename Call>
std::string refusal(const Call& call) {
  try {
    call();
  } catch (const Error& error) {
    return error.what();
  }
  return "(nothing was thrown)";
}

}  // namespace cleave
