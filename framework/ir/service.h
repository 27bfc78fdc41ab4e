#pragma once

#include <map>
#include <string>

#include "framework/ir/program.h"

namespace cleave {

// What a pserver program's listen_and_serve says. It points into the program.
struct Service {
  // Throws unless the program starts with that op, and each entry names a block.
  explicit Service(const Program& pserver);

  Names phases;
  std::map<std::string, const Block*> optimize_by_gradient;
  std::map<std::string, const Block*> prefetch_by_table;
};

// An entry of `grad_to_block` or `prefetch`, with the block's index: "emb@GRAD:3".
std::string block_entry(const Program& program, const std::string& name, std::string_view block);

}  // namespace cleave
