#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/data/batch_source.h"
#include "engine/data/order.h"
#include "engine/data/schema.h"
#include "engine/data/source.h"

namespace cleave::data {

// Batches from text, in constant memory. Files are read and parsed ahead, on another thread.
//
//   const Sources sources = files({"logs/*.csv.gz"});
//   const Schema schema = infer_schema(sources, {.label = "click"});
//   Dataset dataset(sources, schema, schema.inputs(), {.batch_size = 512});
class Dataset final : public BatchSource {
 public:
  // Throws if the first source with any text lacks a column.
  Dataset(Sources sources, Schema schema, std::vector<Input> inputs, const Order& order);
  Dataset(const Dataset&) = delete;
  Dataset& operator=(const Dataset&) = delete;
  ~Dataset() override;

  void start(const Pass& pass) override;
  // A bad line throws in its batch's turn or, if skipped, leaves that batch a sample short.
  std::optional<Feed> next() override;
  [[nodiscard]] std::string identity() const override;
  [[nodiscard]] Batching batching() const override { return order_.batching(); }
  [[nodiscard]] std::string former_identity() const override;

  // The bad lines in the batches given since the pass began.
  [[nodiscard]] int64_t skipped() const { return skipped_; }
  // Samples in a pass over all trainers, judged from the start of the data and its size.
  [[nodiscard]] int64_t estimated_rows() const;

 private:
  class Samples;
  class Reader;
  class ReadAhead;

  void end_pass();
  [[nodiscard]] std::string describe_columns() const;

  Sources sources_;
  Schema schema_;
  std::vector<Input> inputs_;
  Order order_;
  int64_t skipped_ = 0;
  std::unique_ptr<Reader> reader_;
  std::unique_ptr<ReadAhead> ahead_;
};

}  // namespace cleave::data
