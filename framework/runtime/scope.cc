#include "framework/runtime/scope.h"

#include <algorithm>

#include "framework/tables/initializer.h"

namespace cleave {
namespace {

template <typename T>
void fill_listed(const Var& var, std::span<T> out) {
  const auto& args = var.attrs.get<Reals>("init_args");
  if (var.attrs.get<std::string>("init") == "constant") {
    std::ranges::fill(out, static_cast<T>(args.at(0)));
    return;
  }
  // A slice may list the whole's elements, or only its own.
  const size_t first = args.size() == out.size() ? 0 : var.first_row() * var.type.shape.row_size();
  for (size_t i = 0; i < out.size(); ++i) out[i] = static_cast<T>(args.at(first + i));
}

}  // namespace

Tensor initial_value(const Var& var, uint64_t seed) {
  Tensor tensor(var.type.dtype, var.type.shape);
  const auto& init = var.attrs.get<std::string>("init");
  if (init != "constant" && init != "values") {
    InitialValues(var, seed).fill_elements(var.first_row() * tensor.row_size(),
                                           tensor.write<float>());
  } else if (tensor.dtype() == DType::kInt64) {
    fill_listed(var, tensor.write<int64_t>());
  } else if (tensor.dtype() == DType::kFloat64) {
    fill_listed(var, tensor.write<double>());
  } else {
    fill_listed(var, tensor.write<float>());
  }
  return tensor;
}

Scope::Scope(const Program& program, const TableStorage& storage)
    : program_(&program), values_(program.vars().size()) {
  auto slots = slots_by_parameter(program);
  for (const Var& var : program.vars()) {
    if (!var.persistent()) continue;
    if (!var.is_table()) {
      at(var.name) = initial_value(var, program.seed());
    } else if (var.role == Role::kParameter) {
      std::vector<const Var*> columns{&var};
      std::ranges::copy_if(slots[var.name], std::back_inserter(columns), &Var::is_table);
      Table* table =
          tables_.emplace_back(std::make_unique<Table>(columns, program.seed(), storage)).get();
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
  shared.values_ = values_;
  shared.scratch_.resize(scratch_.size());
  return shared;
}

}  // namespace cleave
