#include "framework/ir/roles.h"
#include "framework/ir/service.h"
#include "framework/ir/structural_ops.h"
#include "transpiler/pserver/passes.h"

namespace cleave::pserver_passes {
namespace {

// What trainers can read by rows.
Names tables_of(const Program& program, const Target& pserver) {
  Names tables;
  for (const Var& var : program.vars()) {
    const bool has_rows = var.is_table() || (pserver->takes_rows && var.type.shape.rank() > 0);
    if (has_rows && var.role == Role::kParameter) tables.push_back(var.name);
  }
  return tables;
}

}  // namespace

Program serve_rows(Program program, const Target& pserver) {
  for (const std::string& table : tables_of(program, pserver)) {
    const std::string ids = table + "@IDS";
    program.add_var({.name = ids, .role = Role::kInput, .type = dense({kDynamic}, DType::kInt64)});
    std::string matrix = table;
    if (const Shape shape = program.var(table).type.shape; shape.rank() != 2) {
      const Attrs attrs{{"shape", Ints{shape.rows(), shape.row_size()}}};
      pserver.append(program, prefetch_block(table),
                     {ops::kReshape, {table}, {matrix += "@MATRIX"}, attrs});
    }
    pserver.append(program, prefetch_block(table),
                   {ops::kLookup, {matrix, ids}, {table + "@ROWS"}});
  }
  return program;
}

Program listen_and_serve(Program program, const Target& pserver) {
  Names phases;
  for (int64_t number = 1; program.find_block(Round(number).phase) != nullptr; ++number)
    phases.push_back(Round(number).phase);
  for (const std::string_view phase : {kReducePhase, kMeasurePhase, kStepPhase}) {
    if (program.find_block(phase) != nullptr) phases.emplace_back(phase);
  }
  Names grad_to_block;
  for (const Optimized& optimized : optimized_by(pserver)) {
    grad_to_block.push_back(block_entry(program, optimized.gradient, optimized.block));
  }
  Names prefetch;
  for (const std::string& table : tables_of(program, pserver)) {
    prefetch.push_back(block_entry(program, table, prefetch_block(table)));
  }
  const Attrs attrs{{"phases", phases}, {"grad_to_block", grad_to_block}, {"prefetch", prefetch}};
  pserver.append(program, kServeBlock, {ops::kListenAndServe, {}, {}, attrs});
  return program;
}

}  // namespace cleave::pserver_passes
