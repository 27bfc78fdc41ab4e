#pragma once

#include <map>
#include <string>
#include <string_view>

#include "transpiler/pass.h"

namespace cleave {

// Finds out whether a value is computed as a pattern says, and names the parts.
//
//   x                  any value, and the same one wherever `x` stands
//   type(a, b)         the output of such an op, on such inputs
//   y:type(a, b)       the same, named `y`
class Match {
 public:
  explicit Match(const Mentions& writers) : writers_(&writers) {}

  // Names from earlier calls stay bound. A call that fails binds none.
  bool operator()(const std::string& value, std::string_view pattern);

  [[nodiscard]] const std::string& operator[](const char* name) const { return bound_.at(name); }
  // The op that writes that value.
  [[nodiscard]] const Op& op(const char* name) const {
    return *writers_->of(bound_.at(name)).ops.at(0);
  }

 private:
  bool consume(const std::string& value, std::string_view& pattern);

  const Mentions* writers_;
  std::map<std::string, std::string, std::less<>> bound_;
};

}  // namespace cleave
