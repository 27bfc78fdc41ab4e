#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/data/batch_source.h"
#include "engine/data/order.h"

namespace cleave::data {

// Batches cut from one feed that holds every sample. A shuffle covers all of them.
class ArrayDataset final : public BatchSource {
 public:
  ArrayDataset(Feed samples, const Order& order);
  ArrayDataset(const ArrayDataset&) = delete;
  ArrayDataset& operator=(const ArrayDataset&) = delete;

  void start(const Pass& pass) override;
  std::optional<Feed> next() override;
  [[nodiscard]] std::string identity() const override;
  [[nodiscard]] Batching batching() const override { return order_.batching(); }
  [[nodiscard]] std::unique_ptr<BatchSource> fork() const override;
  [[nodiscard]] bool can_fork() const override { return true; }
  [[nodiscard]] std::string former_identity() const override;
  [[nodiscard]] Origins origins() const override;

  // Samples in a pass over all trainers.
  [[nodiscard]] int64_t rows() const { return rows_; }

 private:
  // Moves past one step of all trainers, and gives this one's places in it.
  std::span<const int64_t> take_step();
  [[nodiscard]] std::string identity_with(const std::string& order) const;

  Feed samples_;
  Order order_;
  int64_t count_ = 0;
  int64_t rows_ = 0;
  std::vector<int64_t> places_;
  std::span<const int64_t> left_;  // the end of places_
  std::span<const int64_t> latest_;
  Pass pass_;
};

}  // namespace cleave::data
