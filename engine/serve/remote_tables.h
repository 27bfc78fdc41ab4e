#pragma once

#include <cstdint>
#include <filesystem>

#include "engine/job.h"
#include "framework/runtime/scope.h"

namespace cleave {

struct Message;

// A predictor's tables, when pservers hold their rows. They are its own until it is destroyed, and
// then end.
class RemoteTables {
 public:
  RemoteTables(const Cluster& cluster, bool in_bytes);

  // Has them load a save beside the version that was kept last, and lets the scope's tables read
  // that, from any thread. Returns the number of its version.
  uint64_t open(const std::filesystem::path& save, Scope& scope);
  // Once no other version is read. It always asks the pservers, and so notices their loss.
  void keep(uint64_t version);
  [[nodiscard]] bool is_open() const { return job_.is_open(); }

 private:
  // NOLINTNEXTLINE(modernize-use-nodiscard)
  std::vector<Message> ask(std::vector<Message> requests, const std::string& call) const;
  [[nodiscard]] std::vector<Message> to_all(const Message& request) const;

  Job job_;
  bool in_bytes_;
  uint64_t versions_ = 0;
  uint64_t kept_ = 0;
};

}  // namespace cleave
