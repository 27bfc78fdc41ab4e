#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "framework/ir/program.h"

namespace cleave {

enum class Mode : uint8_t { kSync, kAsync };

// How the blocks of dense parameters are dealt to pservers.
enum class Placement : uint8_t { kBalanced, kRoundRobin, kHash };

inline constexpr int kMaxTrainers = 65536;
inline constexpr int kMaxPservers = 4096;

struct PlanOptions {
  int trainers = 1;
  int pservers = 1;
  Mode mode = Mode::kSync;
  Placement placement = Placement::kBalanced;
  // A parameter is cut only into blocks of about this many elements or more.
  int64_t min_block_size = 8192;
  // Async only: no trainer gets more than this many steps ahead of the slowest active one.
  std::optional<int64_t> max_lead;
  // Changes no op, but all trainers must agree on it.
  bool bfloat16_wire = false;

  // Whether a step has several trainers' gradients to merge.
  [[nodiscard]] bool merges() const { return mode == Mode::kSync && trainers > 1; }
  // Whether it is cheap to make and verify every role's program.
  [[nodiscard]] bool is_small() const { return trainers * pservers <= 64; }
};

struct OptimizeOptions {
  Names fetch;  // the temporaries that will be read after a run
  bool on_gpu = false;
  bool bfloat16 = false;  // for products
};

// Sees the program after each pass, which is named like "trainer 0: prefetch_rows".
using PassObserver = std::function<void(const std::string& pass, const Program& program)>;

// Throws if an option is out of range.
void check_options(const PlanOptions& options);
Attrs to_attrs(const PlanOptions& options);
// Sets `plan` to a hash of the attributes and of `identity`, which is all else that makes the plan.
void add_fingerprint(Attrs& plan_attrs, std::string identity);

std::string_view to_string(Mode mode);
std::string_view to_string(Placement placement);
// These throw, listing the choices.
Mode parse_mode(std::string_view text);
Placement parse_placement(std::string_view text);

}  // namespace cleave
