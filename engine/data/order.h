#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <utility>
#include <vector>

#include "engine/data/batch_source.h"
#include "framework/base/error.h"
#include "framework/base/hash.h"

namespace cleave::data {

// SplitMix64. Saved positions depend on the order of samples, so it is not left to the standard
// library, whose shuffles and distributions differ between versions.
class Random {
 public:
  Random(uint64_t seed, uint64_t stream) : state_(mix_bits(mix_bits(seed) + stream)) {}

  uint64_t bits() { return mix_bits(state_ += kGoldenRatio); }
  uint64_t below(uint64_t bound) { return bits() % bound; }
  double uniform() { return static_cast<double>(bits() >> 11U) * 0x1p-53; }

 private:
  uint64_t state_;
};

enum class Split : uint8_t { kAll, kTrain, kTest };

// Which samples a pass holds, in which order, and who gets them.
//
// The samples are put in order and cut into batches, and batch b goes to trainer b % trainers. So
// the batches of one step, joined, are the same samples for any number of trainers.
struct Order {
  int64_t batch_size = 256;
  // Samples that are held and drawn from at random; 0 for none. The files are shuffled too.
  int64_t shuffle_buffer = 0;
  uint64_t seed = 0;
  Split split = Split::kAll;
  double test_fraction = 0;
  // Deals out whole files instead of batches, so that no trainer reads what it does not use.
  bool shard_files = false;
  // Shares the end of a pass evenly between its last two steps. A step on a handful of samples
  // moves a model as far as any other, and would be the last thing that it learns.
  bool even_end = false;

  void check() const {
    if (batch_size < 1) fail("batch_size must be at least 1, got {}", batch_size);
    if (batch_size > INT32_MAX) fail("batch_size must be below 2^31, got {}", batch_size);
    if (shuffle_buffer < 0) fail("shuffle must not be negative, got {}", shuffle_buffer);
    const bool is_fraction = test_fraction > 0 && test_fraction < 1;
    if (split != Split::kAll && !is_fraction) {
      fail("test_fraction must be between 0 and 1, got {}", test_fraction);
    }
  }

  // The size of a trainer's batch in a step that starts with `left` samples to go.
  [[nodiscard]] int64_t batch_samples(int64_t left, int rank, int trainers) const {
    const int64_t step = batch_size * trainers;
    if (!even_end || left >= 2 * step)
      return std::clamp<int64_t>(left - (rank * batch_size), 0, batch_size);
    const int64_t samples = left > step ? (left + 1) / 2 : left;
    return (samples + trainers - 1 - rank) / trainers;
  }

  // The split goes by a sample's place alone, so it is the same for every seed.
  [[nodiscard]] bool includes(uint64_t source, uint64_t sample) const {
    return split == Split::kAll ||
           (Random(source, sample).uniform() < test_fraction) == (split == Split::kTest);
  }

  [[nodiscard]] double share() const {
    return split == Split::kAll ? 1 : split == Split::kTest ? test_fraction : 1 - test_fraction;
  }

  // 0 to count - 1, shuffled if asked.
  [[nodiscard]] std::vector<int64_t> places(int64_t count, Random& random) const {
    std::vector<int64_t> places(count);
    std::iota(places.begin(), places.end(), 0);
    for (int64_t i = count; i > 1 && shuffle_buffer > 0; --i) {
      std::swap(places[i - 1], places[random.below(i)]);
    }
    return places;
  }

  [[nodiscard]] Batching batching() const { return {batch_size, even_end}; }

  // Of the samples and their order.
  [[nodiscard]] std::string describe() const {
    return fmt::format("{} {} {} {}", shuffle_buffer, shuffle_buffer > 0 ? seed : 0,
                       split == Split::kTest ? -share() : share(), shard_files);
  }
  [[nodiscard]] std::string describe_with_batching() const {
    return fmt::format("{} {} {}", batch_size, describe(), even_end);
  }
};

inline void check(const Pass& pass) {
  if (pass.rank < 0 || pass.rank >= pass.world_size || pass.first_batch < 0) {
    fail("there is no batch {} for trainer {} of {}", pass.first_batch, pass.rank, pass.world_size);
  }
}

}  // namespace cleave::data
