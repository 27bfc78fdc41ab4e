#include "framework/ir/service.h"

#include <charconv>

#include "framework/base/error.h"
#include "framework/ir/roles.h"
#include "framework/ir/structural_ops.h"

namespace cleave {
namespace {

std::map<std::string, const Block*> blocks_by_name(const Program& pserver, const Names& entries) {
  std::map<std::string, const Block*> blocks;
  for (const std::string& entry : entries) {
    const size_t colon = entry.rfind(':');
    size_t index = pserver.blocks.size();
    if (colon != std::string::npos) std::from_chars(&entry[colon + 1], &entry[entry.size()], index);
    if (index == 0 || index >= pserver.blocks.size()) fail("'{}' names no block", entry);
    if (!blocks.emplace(entry.substr(0, colon), &pserver.blocks[index]).second) {
      fail("'{}' has two blocks", entry.substr(0, colon));
    }
  }
  return blocks;
}

}  // namespace

Service::Service(const Program& pserver) {
  const std::vector<Op>& serve = pserver.ops(kServeBlock);
  if (serve.size() != 1 || serve[0].type != ops::kListenAndServe) {
    fail("the block '{}' must be one listen_and_serve", kServeBlock);
  }
  const Attrs& attrs = serve[0].attrs;
  phases = attrs.get<Names>("phases");
  optimize_by_gradient = blocks_by_name(pserver, attrs.get<Names>("grad_to_block"));
  prefetch_by_table = blocks_by_name(pserver, attrs.get<Names>("prefetch"));
}

std::string block_entry(const Program& program, const std::string& name, std::string_view block) {
  return fmt::format("{}:{}", name, program.find_block(block) - program.blocks.data());
}

}  // namespace cleave
