#include "framework/runtime/scope.h"

#include <algorithm>

#include "framework/storage/initializer.h"
#include "framework/storage/table.h"

namespace cleave {

Scope::Scope(const Program& program) : program_(&program), values_(program.vars().size()) {
  for (const Var& var : program.vars()) {
    if (!var.persistent()) continue;
    if (!var.is_table()) {
      at(var.name) = initial_value(var, program.seed());
    } else if (var.role == Role::kParameter) {
      std::vector<const Var*> columns{&var};
      for (const Var& slot : program.vars()) {
        if (slot.is_table() && slot.attrs.get_or<std::string>("slot_of", "") == var.name) {
          columns.push_back(&slot);
        }
      }
      Table* table = tables_.emplace_back(std::make_unique<Table>(columns, program.seed())).get();
      for (int column = 0; column < std::ssize(columns); ++column) {
        Value& value = at(columns[column]->name);
        value.kind = VarKind::kTable;
        value.table = table;
        value.column = column;
      }
    }
  }
  size_t ops = 0;
  for (const Block& block : program.blocks) ops += block.ops.size();
  scratch_.resize(ops);
}

Scope Scope::share_state() const {
  Scope shared;
  shared.program_ = program_;
  shared.values_.resize(values_.size());
  shared.scratch_.resize(scratch_.size());
  for (size_t var = 0; var < values_.size(); ++var) {
    if (program_->vars()[var].persistent()) shared.values_[var] = values_[var];
  }
  return shared;
}

Scope::Scope() = default;
Scope::Scope(Scope&&) noexcept = default;
Scope& Scope::operator=(Scope&&) noexcept = default;
Scope::~Scope() = default;

}  // namespace cleave
