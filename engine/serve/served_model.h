#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>

#include "engine/cluster.h"
#include "framework/ir/program.h"
#include "framework/runtime/value.h"

namespace cleave {

// The limit and the spill are as for a pserver: see ServeOptions.
struct PredictorMemory {
  std::optional<int64_t> limit;  // of the tables, in bytes
  std::optional<std::filesystem::path> spill;
  bool int8 = false;  // holds each number of a table in 8 bits, with a scale for each row
  std::optional<Cluster> cluster;  // whose pservers hold the tables, under their own limits
};

// The forward pass of a checkpoint, which can follow its later saves. All calls are thread-safe.
class ServedModel {
 public:
  struct Answer {
    Feed values;
    int64_t step = 0;  // of the one save that they all come from
  };

  ServedModel(const std::filesystem::path& checkpoint, Names fetch, int threads,
              const PredictorMemory& memory);
  ServedModel(const ServedModel&) = delete;
  ServedModel& operator=(const ServedModel&) = delete;
  ~ServedModel();

  // It is the same for all saves.
  [[nodiscard]] const Program& program() const;
  [[nodiscard]] int64_t step() const;
  [[nodiscard]] Answer predict(const Feed& feed) const;
  // Moves to the newest save, and returns its step. It is cheap if there is no new one. If it
  // throws, the old save goes on serving. Before it moves to another job's save, it calls `check`.
  int64_t refresh(const std::function<void()>& check = [] {});
  // False once it has lost the pservers that hold its tables. A refresh or a call finds that out.
  [[nodiscard]] bool is_whole() const;

 private:
  struct State;

  std::unique_ptr<State> state_;
};

}  // namespace cleave
