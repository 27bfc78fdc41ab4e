#include "engine/predictor.h"

namespace cleave {

Predictor::Predictor(const std::filesystem::path& checkpoint, Names fetch, int threads,
                     const PredictorMemory& memory)
    : model_(std::make_unique<ServedModel>(checkpoint, std::move(fetch), threads, memory)) {}

Predictor::Predictor(Predictor&&) noexcept = default;
Predictor& Predictor::operator=(Predictor&&) noexcept = default;
Predictor::~Predictor() = default;

const Program& Predictor::program() const { return model_->program(); }
int64_t Predictor::step() const { return model_->step(); }
Feed Predictor::predict(const Feed& feed) const { return model_->predict(feed).values; }
int64_t Predictor::refresh() { return model_->refresh(); }

}  // namespace cleave
