#include "engine/data/source_samples.h"

#include <deque>
#include <future>

#include "engine/data/packing.h"
#include "formats/record_reader.h"
#include "formats/threads.h"

namespace cleave::data {
namespace {

class TextSamples final : public SourceSamples {
 public:
  TextSamples(const Reading& reading, const Source& source, const Opening& opening)
      : records_(source, reading.schema.read, reading.expected, opening),
        has_first_(records_.next(record_)) {
    if (has_first_) binding_ = std::make_shared<Binding>(source, records_.layout(), reading.inputs);
  }

  bool next(SampleView& sample) override {
    if (!std::exchange(has_first_, false) && !records_.next(record_)) return false;
    const bool is_sample = record_.fault.empty();
    const std::string_view& bytes = is_sample ? record_.text : record_.fault;
    sample.bytes = {bytes.data(), bytes.size()};
    sample.tag = {binding_.get(), record_.line, is_sample ? SampleTag::kText : SampleTag::kFault};
    return true;
  }

 private:
  RecordReader records_;
  Record record_;
  bool has_first_;
};

class TableSamples final : public SourceSamples {
 public:
  TableSamples(const Reading& reading, const Source& source, Opening opening)
      : encoder_(reading.encoder), opening_(std::move(opening)) {
    if (source.table_rows != 0)
      binding_ = std::make_shared<Binding>(source, nullptr, reading.inputs);
  }

  bool next(SampleView& sample) override {
    if (place_ == parcel_.size()) {
      while (packing_.size() <= threads_ && start_packing()) {
      }
      if (packing_.empty()) return false;
      parcel_ = packing_.front().get();
      packing_.pop_front();
      place_ = 0;
    }
    sample = parcel_.at(place_++);
    return true;
  }

 private:
  // False at the end of the table.
  bool start_packing() {
    const Names& columns = binding_->table_columns;
    if (!batches_) batches_ = binding_->source->open_table(columns, opening_);
    while (!has_ended_ && (!batch_ || first_ == batch_->rows())) {
      std::optional<ArrowBatch> batch = batches_->next();
      has_ended_ = !batch;
      if (batch)
        batch_ = std::make_shared<TableBatch>(std::move(*batch), rows_ + 1, *binding_, encoder_);
      first_ = 0;
    }
    if (has_ended_) return false;
    const int64_t most =
        std::clamp<int64_t>(Parcel::kFullBytes / encoder_.fixed_bytes(), 1, Parcel::kFullSamples);
    const int64_t count = std::min(batch_->rows() - first_, most);
    packing_.push_back(std::async(std::launch::async, &TableBatch::pack, batch_, first_, count));
    first_ += count;
    rows_ += count;
    return true;
  }

  const RowEncoder& encoder_;
  Opening opening_;
  size_t threads_ = parsing_threads();
  std::unique_ptr<ArrowStream> batches_;
  std::shared_ptr<const TableBatch> batch_;
  bool has_ended_ = false;
  int64_t first_ = 0;  // of the batch's rows that are not yet being packed
  int64_t rows_ = 0;
  Parcel parcel_;
  size_t place_ = 0;
  std::deque<std::future<Parcel>> packing_;
};

}  // namespace

Reading::Reading(Sources sources, Schema schema, std::vector<Input> inputs,
                 std::optional<Stream> stream)
    : sources(std::move(sources)),
      stream(std::move(stream)),
      schema(std::move(schema)),
      inputs(std::move(inputs)),
      expected(expected_of(this->schema, this->inputs)),
      encoder(this->inputs) {
  check(this->schema.read);
}

std::unique_ptr<SourceSamples> SourceSamples::open(const Reading& reading, const Source& source,
                                                   const Opening& opening) {
  std::unique_ptr<SourceSamples> samples;
  if (source.is_table()) {
    samples = std::make_unique<TableSamples>(reading, source, opening);
  } else {
    samples = std::make_unique<TextSamples>(reading, source, opening);
  }
  return samples->binding() ? std::move(samples) : nullptr;
}

}  // namespace cleave::data
