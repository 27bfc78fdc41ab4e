#pragma once

#include <fstream>
#include <string>
#include <string_view>

#include "framework/base/environment.h"

namespace cleave::environment {

// Adds a line to the file from which `cleave launch` judges a process that has ended, if there is
// one: see Roll in python/cleave/_launcher/roles.py.
inline void tell_launcher(std::string_view what, std::string_view role, int number) {
  const std::string roll = variable("CLEAVE_ROLL");
  if (roll.empty()) return;
  std::ofstream(roll, std::ios::app) << fmt::format("{} {} {}\n", what, role, number);
}

}  // namespace cleave::environment
