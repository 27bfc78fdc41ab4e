#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "engine/data/sample.h"

namespace cleave::data {

inline constexpr size_t kMostClasses = 1000;

struct Class {
  std::string spelling;  // the first
  int64_t count = 0;
};
// By class_key.
using Classes = std::map<std::string, Class>;

// What a sample of the data shows of one column. Counts are of cells that are not missing.
struct Profile {
  const Sample* sample = nullptr;
  const SampleColumn* column = nullptr;

  int64_t cells = 0;
  int64_t numbers = 0;
  int64_t fractions = 0;        // numbers that are not whole
  int64_t codes = 0;            // digits that start with 0, or too many for a double
  int64_t hashes = 0;           // hexadecimal of 6 digits or more
  int64_t dressed_numbers = 0;  // such as 1,234.5 or $12 or 2,5
  std::string dressed_example;
  int64_t dates = 0;
  int64_t lists = 0;  // cells that are lists for certain
  int64_t unknown = 0;
  std::map<char, int64_t> cells_with;  // each list separator, outside brackets
  bool repeats = false;
  std::vector<double> values;  // each row's number, or NaN

  [[nodiscard]] const std::string& name() const { return column->name; }
  // A few stray words do not make a column of numbers categorical: they are reported as bad lines.
  [[nodiscard]] bool holds_numbers() const;
  [[nodiscard]] int64_t with(char separator) const;
  [[nodiscard]] std::vector<double> present_values() const;
  // Stops at one more than kMostClasses.
  [[nodiscard]] Classes classes() const;
};

// The sample must outlive it.
Profile profile_of(const Sample& sample, int place);

}  // namespace cleave::data
