#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "engine/data/batch_source.h"
#include "engine/data/order.h"
#include "engine/data/schema.h"
#include "engine/data/stream.h"

namespace cleave::data {

struct Reading;

// Batches from files and tables, in constant memory. They are read and parsed ahead, on several
// threads, whose number changes nothing.
//
//   const Sources sources = files({"logs/*.csv.gz"});
//   const Schema schema = infer_schema(sources, {.label = "click"});
//   Dataset dataset(sources, schema, schema.inputs(), {.batch_size = 512});
class Dataset final : public BatchSource {
 public:
  // Throws if the first source with any sample lacks a column.
  Dataset(Sources sources, Schema schema, std::vector<Input> inputs, const Order& order);
  // Of a stream, whose samples come in their own order: `order` can only give the batch size.
  Dataset(Stream stream, Schema schema, std::vector<Input> inputs, const Order& order);
  Dataset(const Dataset&) = delete;
  Dataset& operator=(const Dataset&) = delete;
  ~Dataset() override;

  void start(const Pass& pass) override;
  // A bad line throws in its batch's turn or, if skipped, leaves that batch a sample short.
  std::optional<Feed> next() override;
  // Empty with a pipe, which cannot be known before it is read.
  [[nodiscard]] std::string identity() const override;
  [[nodiscard]] Batching batching() const override { return order_.batching(); }
  [[nodiscard]] std::unique_ptr<BatchSource> fork() const override;
  [[nodiscard]] bool can_fork() const override { return true; }
  [[nodiscard]] std::string former_identity() const override;
  [[nodiscard]] bool rewinds() const override;
  [[nodiscard]] Origins origins() const override { return origins_; }
  [[nodiscard]] std::string stream_name() const override;
  [[nodiscard]] Marks moved_marks() const override { return moved_marks_; }
  void end_pass() override;

  // The identity, for which a pipe counts by its start.
  [[nodiscard]] std::string fingerprint() const;
  [[nodiscard]] const std::vector<Input>& inputs() const;
  // The bad lines in the batches given since the pass began, or in all that a stream has given.
  [[nodiscard]] int64_t skipped() const { return skipped_; }
  // The inputs in which the latest batch has a 0 for a missing number.
  [[nodiscard]] const Names& gaps() const { return gaps_; }
  // Those that lines have named so far, and that the schema knows nothing of.
  [[nodiscard]] Names unknown_columns() const;
  // Samples in a pass over all trainers, judged from the start of the data and its size. It is 0
  // where that tells nothing.
  [[nodiscard]] int64_t estimated_rows() const;

 private:
  class ReadAhead;

  Dataset(std::shared_ptr<const Reading> reading, const Order& order);

  void note_new_columns(const Names& names);
  [[nodiscard]] std::string describe_columns(int version) const;

  std::shared_ptr<const Reading> reading_;
  Order order_;
  int64_t skipped_ = 0;
  Names gaps_;
  std::set<std::string> new_columns_;
  Origins origins_;
  Marks moved_marks_;
  std::unique_ptr<ReadAhead> ahead_;
};

}  // namespace cleave::data
