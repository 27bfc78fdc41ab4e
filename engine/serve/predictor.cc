#include "engine/predictor.h"

#include "engine/data/raw_rows.h"
#include "engine/serve/run_folder.h"
#include "framework/base/error.h"

namespace cleave {

Predictor::Predictor(const std::filesystem::path& checkpoint, Names fetch, int threads,
                     const PredictorMemory& memory, std::optional<data::Schema> schema)
    : run_(RunFolder::open(checkpoint)),
      checkpoint_(run_ ? run_->checkpoint() : checkpoint),
      model_(std::make_unique<ServedModel>(checkpoint_, std::move(fetch), threads, memory)) {
  if (!schema && run_ && !run_->is_of_events()) schema = run_->schema();
  if (schema) row_format_ = std::make_unique<data::RowFormat>(std::move(*schema), program());
}

Predictor::Predictor(Predictor&&) noexcept = default;
Predictor& Predictor::operator=(Predictor&&) noexcept = default;
Predictor::~Predictor() = default;

const Program& Predictor::program() const { return model_->program(); }
int64_t Predictor::step() const { return model_->step(); }
Feed Predictor::predict(const Feed& feed) const { return answer(feed).values; }
ServedModel::Answer Predictor::answer(const Feed& feed) const { return model_->predict(feed); }
bool Predictor::is_whole() const { return model_->is_whole(); }

int64_t Predictor::refresh() {
  return model_->refresh([&] {
    if (run_) run_->check_same_schema();
  });
}

const data::RowFormat& Predictor::row_format() const {
  if (!row_format_ && run_) {
    fail("this run finds a user's next items from a log of events, and so takes no single rows");
  }
  if (!row_format_) {
    fail(
        "raw rows need a schema, and {} has none. Open the folder of cleave train --out, or pass "
        "the schema that the model was trained with",
        checkpoint_.native());
  }
  return *row_format_;
}

Feed Predictor::predict_rows(const std::vector<RawRow>& rows, const RawRow& shared) const {
  data::RawRows raw(row_format());
  for (const auto& [column, cell] : shared) raw.set(column, cell);
  raw.end_shared();
  for (const RawRow& row : rows) {
    for (const auto& [column, cell] : row) raw.set(column, cell);
    raw.end_row();
  }
  return predict(raw.batch());
}

}  // namespace cleave
