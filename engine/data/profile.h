#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <string>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "engine/data/layout.h"
#include "engine/data/source.h"

namespace cleave::data {

// Running mean and deviation, by Welford's method.
struct Moments {
  int64_t count = 0;
  double mean = 0;
  double squares = 0;
  double least = std::numeric_limits<double>::infinity();
  double most = -std::numeric_limits<double>::infinity();

  void add(double x);
  [[nodiscard]] double deviation() const;
};

// One way to write a class.
struct Spelling {
  std::string key;
  int64_t count = 0;
};

// What a sample of the data shows of one column. Counts are of cells that are not missing.
struct Profile {
  static constexpr size_t kMostClasses = 1000;
  static constexpr int64_t kCellsTriedAsDates = 100;

  std::string name;
  int64_t cells = 0;
  int64_t numbers = 0;
  int64_t fractions = 0;        // numbers that are not whole
  int64_t codes = 0;            // digits that start with 0, or too many for a double
  int64_t hashes = 0;           // hexadecimal of 6 digits or more
  int64_t dressed_numbers = 0;  // such as 1,234.5 or $12 or 2,5
  std::string dressed_example;
  int64_t dates = 0;  // among the first kCellsTriedAsDates
  int64_t lists = 0;  // cells that are lists for certain
  size_t fewest_entries = std::numeric_limits<size_t>::max();
  size_t most_entries = 0;
  std::map<char, int64_t> cells_with;  // each likely list separator
  bool repeats = false;
  std::unordered_set<uint64_t> seen;               // until one repeats
  std::map<std::string, std::string> spelling;     // by class_key, until there are too many
  std::unordered_map<uint64_t, Spelling> spelled;  // the cells that `spelling` has seen, by hash
  Moments plain;
  Moments logged;
  Moments magnitudes;  // ln(1 + |x|) of the numbers that are not 0
};

struct Sample {
  std::string format;
  std::vector<Profile> columns;
  int64_t rows = 0;

  [[nodiscard]] Names names() const;
};

// Passes over bad lines, which are reported when the data is read.
Sample take_sample(const Sources& sources, const ReadOptions& read, Expected expected,
                   int64_t most_rows);

double signed_log(double x);

}  // namespace cleave::data
