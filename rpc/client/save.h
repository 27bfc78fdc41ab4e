#pragma once

#include <atomic>
#include <filesystem>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "rpc/client/plan_client.h"

namespace cleave::remote {

// One save, as its leader takes it along: all pservers take snapshots and write them, and then the
// coordinator commits. The values must stand still only until it is constructed.
class Save {
 public:
  // The folder must be absolute. `source` declares the variables of `with_plans` too, and must
  // outlive this.
  Save(PlanClient& client, const std::filesystem::path& folder, const Program& source, int keep,
       std::span<const uint64_t> with_plans = {}, std::string_view attachment = {});

  // Whether writing it takes long.
  [[nodiscard]] bool is_large() const { return is_large_; }
  // Lets it go on by itself. Another trainer's save can then take its place.
  void go_behind();
  // Whether `finish` would return at once.
  [[nodiscard]] bool has_ended();
  // Waits for its end, and throws if it has failed.
  void finish();

 private:
  enum class Stage : uint8_t { kWriting, kCommitting, kDiscarding, kEnded };

  void begin();
  // False if some trainer has pushed between the snapshots.
  bool take_snapshots();
  // A new primary has none of the old one's snapshots.
  [[nodiscard]] bool has_met_failover() const;
  void post(Stage stage, PlanClient::Requests requests);
  void discard(const std::string& error, bool try_again = false);
  void take(std::vector<Message> messages);
  // As far as it can without waiting.
  void advance();

  PlanClient* client_;
  const Program* source_;
  int keep_;
  std::string attachment_;
  std::vector<uint64_t> with_plans_;
  uint64_t term_ = 0;
  wire::SaveName name_;
  bool is_large_ = false;
  bool is_behind_ = false;
  std::atomic<Stage> stage_ = Stage::kWriting;
  // The thread has these two to itself while it runs.
  std::vector<Session::Ticket> tickets_;
  std::string error_;
  std::jthread thread_;
};

}  // namespace cleave::remote
