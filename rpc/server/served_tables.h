#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "framework/checkpoints/followed_tables.h"
#include "rpc/wire/message.h"

namespace cleave {

class OpRegistry;

// A pserver's shards of a predictor's tables: see wire::Serving. One thread can read them while
// another opens or keeps a version. Each call that throws has changed no version in use.
class ServedTables {
 public:
  void open(uint64_t version, const std::filesystem::path& save, std::span<const Value> values,
            const FollowOptions& options, const OpRegistry& registry);
  void keep(uint64_t version);
  [[nodiscard]] Tensor read(const wire::Serving& serving, std::span<const Value> values);

 private:
  [[nodiscard]] std::shared_ptr<FollowedTables> at(uint64_t version);

  std::optional<Program> program_;
  std::shared_ptr<FollowedTables> kept_;
  std::mutex mutex_;
  std::map<uint64_t, std::shared_ptr<FollowedTables>> versions_;
};

}  // namespace cleave
