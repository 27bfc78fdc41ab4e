#include "transpiler/options.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "framework/base/error.h"
#include "framework/base/hash.h"
#include "framework/ir/text.h"

namespace cleave {
namespace {

constexpr std::array<std::string_view, 2> kModes{"sync", "async"};
constexpr std::array<std::string_view, 3> kPlacements{"balanced", "round_robin", "hash"};

template <typename Enum>
Enum parse(const char* option, const auto& choices, std::string_view text) {
  const auto at = std::ranges::find(choices, text);
  if (at == choices.end()) {
    fail("{} must be one of {}, not '{}'", option, fmt::join(choices, ", "), text);
  }
  return static_cast<Enum>(at - choices.begin());
}

}  // namespace

void check_options(const PlanOptions& options) {
  if (options.trainers < 1 || options.trainers > kMaxTrainers) {
    fail("trainers must be from 1 to {}, not {}", kMaxTrainers, options.trainers);
  }
  if (options.pservers < 1 || options.pservers > kMaxPservers) {
    fail("pservers must be from 1 to {}, not {}", kMaxPservers, options.pservers);
  }
  if (options.min_block_size < 1) {
    fail("min_block_size must be 1 or more, not {}", options.min_block_size);
  }
  if (!options.max_lead) return;
  if (options.mode == Mode::kSync) fail("max_lead needs async mode: no sync trainer runs ahead");
  if (*options.max_lead < 1) {
    fail("max_lead must be 1 or more, not {}; for no lead at all, use sync mode",
         *options.max_lead);
  }
}

Attrs to_attrs(const PlanOptions& options) {
  Attrs attrs{{"trainers", int64_t{options.trainers}},
              {"pservers", int64_t{options.pservers}},
              {"mode", std::string(to_string(options.mode))},
              {"placement", std::string(to_string(options.placement))},
              {"min_block_size", options.min_block_size}};
  if (options.max_lead) attrs.set("max_lead", *options.max_lead);
  if (options.bfloat16_wire) attrs.set("bfloat16_wire", true);
  return attrs;
}

void add_fingerprint(Attrs& plan_attrs, std::string identity) {
  for (const auto& [name, value] : plan_attrs) identity += name + to_text(value);
  plan_attrs.set("plan", fmt::format("{:016x}", hash_bytes(identity)));
}

std::string_view to_string(Mode mode) { return kModes.at(static_cast<size_t>(mode)); }

std::string_view to_string(Placement placement) {
  return kPlacements.at(static_cast<size_t>(placement));
}

Mode parse_mode(std::string_view text) { return parse<Mode>("mode", kModes, text); }

Placement parse_placement(std::string_view text) {
  return parse<Placement>("placement", kPlacements, text);
}

}  // namespace cleave
