#pragma once

#include <array>
#include <string>
#include <vector>

#include "transpiler/pass.h"

// The passes that make a pserver's program, in their order. The first takes the source.
namespace cleave::pserver_passes {

// Leaves this pserver's slices, every table, their slots, and the state that all pservers copy.
Program hold_variables(Program program, const Target& pserver);
// Adds a phase to pserver 0 for each round of the trainers' all_reduce.
Program add_up_rounds(Program program, const Target& pserver);
// Adds the phase in which pserver 0 adds up the trainers' batch sums, if the loss needs it.
Program add_up_batch_sums(Program program, const Target& pserver);
// Declares what the trainers send, and merges it in sync mode.
Program merge_gradients(Program program, const Target& pserver);
// Adds what runs once a step, and an optimize block for each slice and table.
Program apply_updates(Program program, const Target& pserver);
// Adds a block that reads rows for each table, and for each slice that takes rows.
Program serve_rows(Program program, const Target& pserver);
// Tells the pserver which block does what.
Program listen_and_serve(Program program, const Target& pserver);

inline constexpr std::array<NamedPass, 7> kAll{{
    {"hold_variables", hold_variables},
    {"add_up_rounds", add_up_rounds},
    {"add_up_batch_sums", add_up_batch_sums},
    {"merge_gradients", merge_gradients},
    {"apply_updates", apply_updates},
    {"serve_rows", serve_rows},
    {"listen_and_serve", listen_and_serve},
}};

// The gradients of a table that this pserver merges, one from each trainer. None in async mode.
Names table_grad_list(const Target& pserver, const std::string& table);

// A slice of a trained parameter, or this pserver's rows of a trained table.
struct Optimized {
  std::string whole;
  const Slice* slice = nullptr;  // null for a table
  std::string gradient;          // as the optimizer reads it
  std::string block;
  std::string form;  // or kByRows, for the second block of a slice that takes rows
};
inline constexpr const char* kByRows = ".rows";

std::vector<Optimized> optimized_by(const Target& pserver);

inline std::string prefetch_block(const std::string& table) { return "prefetch." + table; }

}  // namespace cleave::pserver_passes
