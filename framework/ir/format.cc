#include "framework/ir/format.h"

#include <locale>
#include <set>

#include "framework/base/error.h"
#include "framework/ir/structural_ops.h"

namespace cleave {

void check_program_format(int64_t version) {
  if (version > kProgramFormat) {
    fail("the program has format {}, but this version of Cleave reads up to {}: upgrade Cleave",
         version, kProgramFormat);
  }
  if (version < 1) fail("there is no program format {}", version);
}

void check_program_bytes(size_t bytes) {
  if (bytes > kMaxProgramBytes) {
    fail("the program has {} bytes, over the limit of {}", bytes, kMaxProgramBytes);
  }
}

void check_program_parts(size_t parts) {
  if (parts > kMaxProgramParts) fail("a program can have at most {} parts", kMaxProgramParts);
}

void check_attribute_count(size_t attributes) {
  if (attributes > kMaxAttributes) fail("there can be at most {} attributes", kMaxAttributes);
}

size_t utf8_prefix(std::string_view bytes) {
  using Decoder = std::codecvt<char32_t, char8_t, std::mbstate_t>;
  const auto* first = reinterpret_cast<const char8_t*>(bytes.data());
  std::mbstate_t state{};
  return std::use_facet<Decoder>(std::locale::classic())
      .length(state, first, first + bytes.size(), bytes.size());
}

Program upgraded(Program stored) {
  // An AUC's histogram once had a bounded number of bins.
  const Shape binned{int64_t{1} << 22, 2};
  std::set<std::string> histograms;
  for (const Block& block : stored.blocks) {
    for (const Op& op : block.ops) {
      if (op.type == ops::kAucHistogram) histograms.insert(op.outputs.begin(), op.outputs.end());
    }
  }
  if (histograms.empty()) return stored;
  return change_variables(stored, [&](Var var) {
    if (var.type.shape == binned && histograms.contains(var.name)) var.type.shape[0] = kDynamic;
    return var;
  });
}

}  // namespace cleave
