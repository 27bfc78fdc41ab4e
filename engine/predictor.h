#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>

#include "engine/serve/served_model.h"
#include "framework/ir/program.h"
#include "framework/runtime/value.h"

namespace cleave {

// Serves a checkpoint from this process's memory. It holds one copy of the parameters and tables
// that the fetched values need, and no optimizer state. Any number of threads can predict at once.
class Predictor {
 public:
  // A folder as for Checkpoint, and values of the forward pass. A large batch is shared by up to
  // `threads` threads, of which the caller's is one.
  Predictor(const std::filesystem::path& checkpoint, Names fetch, int threads = 1,
            const PredictorMemory& memory = {});
  Predictor(Predictor&&) noexcept;
  Predictor& operator=(Predictor&&) noexcept;
  ~Predictor();

  // What is left of the program that was trained. It has all the inputs.
  [[nodiscard]] const Program& program() const;
  [[nodiscard]] int64_t step() const;

  // What Trainer::predict gives. Needs only the inputs that it uses.
  [[nodiscard]] Feed predict(const Feed& feed) const;
  // Moves to the newest save, and returns its step. Other threads can predict meanwhile. If it
  // throws, the old save goes on serving.
  int64_t refresh();

 private:
  std::unique_ptr<ServedModel> model_;
};

}  // namespace cleave
