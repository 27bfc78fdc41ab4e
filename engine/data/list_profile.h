#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "engine/data/profile.h"

namespace cleave::data {

// What a sample shows of a column when its cells are read as lists.
struct ListProfile {
  std::string separators;
  size_t length = 0;  // of nearly all that have entries; 0 if it varies
  size_t longest = 0;
  bool has_weights = false;
  bool is_of_numbers = false;
  bool has_fractions = false;
  bool is_vector = false;
  std::string padding;
  std::vector<double> numbers;  // its weights if it has any, and otherwise its entries
};

// Whether it is text whose cells seldom recur while their parts do, such as genres or search terms.
bool has_recurring_words(const Profile& profile);

// `given` is the user's separator, or empty.
ListProfile list_profile_of(const Profile& profile, const std::string& given);

}  // namespace cleave::data
