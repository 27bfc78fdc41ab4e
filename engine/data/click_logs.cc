#include "engine/data/click_logs.h"

#include <fmt/format.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cmath>
#include <cstring>
#include <memory>
#include <vector>

#include "engine/data/order.h"
#include "formats/column_names.h"
#include "framework/base/auc.h"

namespace cleave::data {
namespace {

constexpr std::array<double, kCriteoCategories> kCardinalities{
    40,     24,    200'000, 50'000, 300, 20,     12'000,  600,   3,
    30'000, 5'000, 200'000, 3'000,  27,  15'000, 100'000, 10,    5'000,
    2'000,  4,     150'000, 18,     15,  60'000, 100,     40'000};
constexpr double kMissingShare = 0.1;
constexpr double kBaseLogit = -1.6;

// A fixed number of mean 0 and deviation 1 for each value of each column.
double planted(uint64_t column, uint64_t value) {
  return (Random(column, value).uniform() - 0.5) * std::sqrt(12.0);
}

// Appends one sample's features, and returns the logit of its click. That is a sum of an effect for
// each category, the product of two more for C1 and C2, and a slope for each count's logarithm.
double draw_features(Random& random, fmt::memory_buffer& text) {
  double logit = kBaseLogit;
  for (int column = 0; column < kCriteoCounts; ++column) {
    text.push_back('\t');
    if (random.uniform() < kMissingShare) continue;
    const auto count = static_cast<int64_t>(std::exp(4 * random.uniform())) - 1;
    logit += 0.12 * (column % 2 == 0 ? 1 : -1) * std::log1p(count);
    fmt::format_to(std::back_inserter(text), "{}", count);
  }
  double interaction = 0.4;
  for (int column = 0; column < kCriteoCategories; ++column) {
    // About Zipf's law: the chance of a value falls as one over its rank.
    const auto rank = static_cast<uint64_t>(std::pow(kCardinalities[column] + 1, random.uniform()));
    logit += (kCardinalities[column] < 1000 ? 0.35 : 0.1) * planted(column, rank);
    if (column < 2) interaction *= planted(kCriteoCategories + column, rank);
    fmt::format_to(std::back_inserter(text), "\t{:08x}", Random(rank, column).bits() >> 32U);
  }
  return logit + interaction;
}

}  // namespace

double write_click_logs(const std::string& path, int64_t rows, uint64_t seed) {
  if (rows < 0) fail("rows must be 0 or more, got {}", rows);
  const auto failed = [&] { fail("cannot write {}: {}", path, std::strerror(errno)); };
  std::unique_ptr<gzFile_s, int (*)(gzFile)> file(
      gzopen(path.c_str(), path.ends_with(".gz") ? "wb1e" : "wTe"), gzclose);
  if (!file) failed();

  constexpr int kBins = 1 << 16;
  std::vector<std::array<double, 2>> histogram(kBins);  // of the samples without and with a click
  Random random(seed, UINT64_MAX);
  fmt::memory_buffer line;
  for (int64_t row = 0; row < rows; ++row) {
    line.resize(1);
    const double probability = 1 / (1 + std::exp(-draw_features(random, line)));
    const bool click = random.uniform() < probability;
    ++histogram[std::min(static_cast<int>(probability * kBins), kBins - 1)][click ? 1 : 0];
    line[0] = click ? '1' : '0';
    line.push_back('\n');
    if (gzwrite(file.get(), line.data(), line.size()) == 0) failed();
  }
  if (gzclose(file.release()) != Z_OK) failed();
  AucSum sum;
  for (const auto [without, with] : histogram) sum.add(without, with);
  return sum.ordered_pairs / sum.pairs();
}

}  // namespace cleave::data
