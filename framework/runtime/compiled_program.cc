#include "framework/runtime/compiled_program.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "framework/base/error.h"
#include "framework/base/magnitude.h"
#include "framework/ir/structural_ops.h"
#include "framework/ir/verifier.h"
#include "framework/runtime/device.h"
#include "framework/runtime/profile.h"
#include "framework/runtime/trace.h"

namespace cleave {
namespace {

Names input_names(const Program& program) {
  Names names;
  for (const Var& var : program.vars()) {
    if (var.role == Role::kInput) names.push_back(var.name);
  }
  return names;
}

Profile::Clock::time_point now_for(const RunOptions& options) {
  return options.profile == nullptr ? Profile::Clock::time_point() : Profile::Clock::now();
}

bool is_finite(const Value& value) {
  return !value.data.defined() || value.data.dtype() != DType::kFloat32 ||
         all_finite(value.data.read<float>());
}

// With the first sample in which the value is not finite, if it has a row for each.
[[noreturn]] void throw_for(const Value& value, const Var& var, const std::string& message) {
  NotFinite error(message);
  const std::span<const float> numbers = value.data.read<float>();
  const int64_t place =
      std::ranges::find_if_not(numbers, [](float x) { return std::isfinite(x); }) - numbers.begin();
  if (var.type.shape.rank() > 0 && var.type.shape[0] == kBatch) {
    error.sample = place / value.data.row_size();
    if (value.kind == VarKind::kRagged) {
      const std::span<const int64_t> offsets = value.index.read<int64_t>();
      error.sample = std::ranges::upper_bound(offsets, error.sample) - offsets.begin() - 1;
    }
  }
  throw NotFinite(error);
}

void check_outputs_finite(KernelContext& context, const Op& op) {
  for (int output = 0; output < context.outputs(); ++output) {
    if (is_finite(context.output(output))) continue;
    const std::string call =
        fmt::format("{} = {}({})", op.outputs[output], op.type, fmt::join(op.inputs, ", "));
    for (int input = 0; input < context.inputs(); ++input) {
      if (is_finite(context.input(input))) continue;
      throw_for(context.input(input), context.input_var(input),
                fmt::format("{}'{}' holds NaN or infinity, which first enters {}",
                            context.input_var(input).role == Role::kInput ? "input " : "",
                            op.inputs[input], call));
    }
    throw_for(context.output(output), context.output_var(output),
              fmt::format("NaN or infinity is first made by {}", call));
  }
}

}  // namespace

CompiledProgram::CompiledProgram(Program program, const OpRegistry& registry, const Names& kept)
    : program_(std::move(program)), read_(program_.vars().size()), kept_(program_.vars().size()) {
  verify(program_, registry);
  int scratch = 0;
  for (const Block& block : program_.blocks) {
    std::vector<Instruction>& instructions = blocks_.emplace_back();
    for (const Op& op : block.ops) {
      Instruction& instruction = instructions.emplace_back();
      instruction.def = &registry.at(op.type);
      instruction.scratch = scratch++;
      instruction.operands.op = &op;
      for (const std::string& name : op.inputs) {
        read_[instruction.operands.inputs.emplace_back(program_.position_of(name))] = true;
      }
      for (const std::string& name : op.outputs) {
        instruction.operands.outputs.push_back(program_.position_of(name));
      }
    }
    find_tiles(registry, instructions);
  }
  for (const std::string& name : input_names(program_)) {
    inputs_.push_back(program_.position_of(name));
  }
  plan_releases();
  keep(kept);
}

void CompiledProgram::find_tiles(const OpRegistry& registry, std::span<Instruction> block) {
  for (size_t at = 0; at < block.size(); ++at) {
    const Op& marker = *block[at].operands.op;
    if (marker.type != ops::kTiles) continue;
    const int64_t count = marker.attrs.get<int64_t>("ops");
    if (std::cmp_greater_equal(count, block.size() - at)) fail("tiles: the block has fewer ops");
    std::set<int> inputs;
    std::set<int> written;
    for (const Instruction& instruction : block.subspan(at + 1, count)) {
      const auto& [op, reads, writes] = instruction.operands;
      bool reads_sum = false;
      for (const int var : reads) {
        if (!written.contains(var)) inputs.insert(var);
        reads_sum |= written.contains(var) && !program_.vars()[var].type.shape.has_batch();
      }
      if (reads_sum || !can_run_in_tiles(program_, *op, registry)) {
        fail("tiles: {}({}) needs the whole batch", op->type, fmt::join(op->inputs, ", "));
      }
      written.insert(writes.begin(), writes.end());
    }
    block[at].tiled = static_cast<int>(count);
    block[at].tiles.emplace(program_, marker.attrs, std::vector(inputs.begin(), inputs.end()));
  }
}

// A value stays within its tile unless it is kept or a later op reads it.
void CompiledProgram::plan_tile_outputs() {
  for (std::vector<Instruction>& block : blocks_) {
    for (size_t at = 0; at < block.size(); ++at) {
      if (!block[at].tiles) continue;
      std::set<int> outputs;
      for (Instruction& instruction : std::span(block).subspan(at + 1, block[at].tiled)) {
        outputs.insert(instruction.operands.outputs.begin(), instruction.operands.outputs.end());
        instruction.last_uses_in_tile.clear();
        for (const int var : instruction.last_uses) {
          if (!kept_[var] && outputs.erase(var) > 0) instruction.last_uses_in_tile.push_back(var);
        }
      }
      block[at].tiles->set_outputs({outputs.begin(), outputs.end()});
    }
  }
}

// Only a temporary that lives within one block is released: callers choose the order of blocks.
void CompiledProgram::plan_releases() {
  struct Life {
    const void* block = nullptr;
    Instruction* last_use = nullptr;
  };
  std::vector<Life> lives(program_.vars().size());
  std::vector<bool> crosses_blocks(lives.size());
  for (std::vector<Instruction>& block : blocks_) {
    for (Instruction& instruction : block) {
      for (const int input : instruction.operands.inputs) {
        if (lives[input].block != &block) crosses_blocks[input] = true;
        lives[input].last_use = &instruction;
      }
      for (const int output : instruction.operands.outputs) lives[output].block = &block;
    }
  }
  for (int var = 0; var < std::ssize(lives); ++var) {
    if (program_.vars()[var].role == Role::kTemporary && !crosses_blocks[var] &&
        lives[var].last_use != nullptr) {
      lives[var].last_use->last_uses.push_back(var);
    }
  }
}

int CompiledProgram::block_index(std::string_view name) const {
  const Block* block = program_.find_block(name);
  if (block == nullptr) fail("the program has no block '{}'", name);
  return static_cast<int>(block - program_.blocks.data());
}

void CompiledProgram::keep(const Names& names) {
  for (const std::string& name : names) kept_[program_.position_of(name)] = true;
  plan_tile_outputs();
}

int64_t CompiledProgram::bind(const Feed& feed, Scope& scope) const {
  const int64_t samples = check_feed(program_, feed);
  for (const int input : inputs_) {
    const Var& var = program_.vars()[input];
    const auto fed = feed.find(var.name);
    if (fed == feed.end() && read_[input]) {
      fail("input '{}': expected {}, but the feed lacks it", var.name, to_string(var.type));
    }
    scope.at(input) = fed == feed.end() ? Value() : fed->second;
  }
  return samples;
}

void CompiledProgram::check_present(const Instruction& instruction, const Frame& frame) const {
  if (instruction.def->has(kTakesAbsent)) return;
  for (const int input : instruction.operands.inputs) {
    if (!frame.values[input].present()) fail("'{}' has no value", program_.vars()[input].name);
  }
}

bool CompiledProgram::run(int block, Scope& scope, const RunOptions& options) const {
  size_t next_op = 0;
  return resume(block, next_op, scope, options);
}

bool CompiledProgram::resume(int block, size_t& next_op, Scope& scope,
                             const RunOptions& options) const {
  const std::span<const Instruction> instructions = blocks_.at(block);
  const Span block_span(program_.blocks[block].name);
  const Frame frame{scope.values_, scope.scratch_};
  while (next_op < instructions.size()) {
    const Instruction& instruction = instructions[next_op++];
    if (instruction.tiles) {
      if (run_in_tiles(instructions.subspan(next_op - 1, instruction.tiled + 1), frame, options)) {
        next_op += instruction.tiled;
      }
      continue;
    }
    const Span op_span(instruction.def->name);
    const bool goes_on = execute(instruction, frame, options);
    release(instruction, frame);
    if (!goes_on) return false;
  }
  return true;
}

bool CompiledProgram::execute(const Instruction& instruction, const Frame& frame,
                              const RunOptions& options) const {
  KernelContext context(program_, instruction.operands, frame.values,
                        frame.scratch[instruction.scratch], options);
  const auto named = [&op = *instruction.operands.op](const Error& error) {
    return fmt::format("{}({}): {}", op.type, fmt::join(op.inputs, ", "), error.what());
  };
  const auto start = now_for(options);
  try {
    check_present(instruction, frame);
    options.device == nullptr ? instruction.def->kernel(context)
                              : options.device->run(*instruction.def, context);
  } catch (const DeviceError& error) {
    throw DeviceError(named(error));
  } catch (const Error& error) {
    // Such an op reports on the job or on its inputs, in words of its own.
    if (instruction.def->has(kHasEffect)) throw;
    throw Error(named(error));
  }
  for (int i = 0; i < context.outputs(); ++i) {
    context.output(i).kind = context.output_var(i).type.kind;
  }
  if (options.profile != nullptr)
    options.profile->add(*instruction.operands.op, *instruction.def, context, start);
  if (options.trace_non_finite) check_outputs_finite(context, *instruction.operands.op);
  return !context.stopped();
}

void CompiledProgram::release(const Instruction& instruction, const Frame& frame) const {
  for (const int var : instruction.last_uses) {
    if (!kept_[var]) frame.values[var] = Value();
  }
}

bool CompiledProgram::run_in_tiles(std::span<const Instruction> instructions, const Frame& frame,
                                   const RunOptions& options) const {
  if (options.trace_non_finite || options.device != nullptr) return false;
  const Instruction& marker = instructions.front();
  const std::span<const Instruction> ops = instructions.subspan(1);
  Profile together;
  const auto start = now_for(options);
  const auto run_ops = [&](const Frame& tile, int64_t first_sample) {
    RunOptions own = options;
    if (own.profile != nullptr) own.profile = &together;
    own.tile_start = first_sample;
    for (const Instruction& instruction : ops) {
      execute(instruction, tile, own);
      for (const int var : instruction.last_uses_in_tile) tile.values[var] = Value();
    }
  };
  try {
    const Span span(ops::kTiles);
    if (!marker.tiles->run(frame, frame.scratch[marker.scratch], run_ops)) return false;
  } catch (const Error&) {
    // So that the message counts samples from the start of the batch.
    for (const Instruction& instruction : ops) execute(instruction, frame, options);
    throw;
  }
  if (options.profile != nullptr) options.profile->add(together, start);
  for (const Instruction& instruction : ops) release(instruction, frame);
  return true;
}

bool has_batch(const Program& program, const Feed& feed) {
  return std::ranges::any_of(
      feed, [&](const auto& entry) { return program.var(entry.first).type.shape.has_batch(); });
}

int64_t check_feed(const Program& program, const Feed& feed) {
  const Feed::value_type* first_batched = nullptr;
  for (const Feed::value_type& entry : feed) {
    const auto& [name, value] = entry;
    if (!program.has_var(name) || program.var(name).role != Role::kInput) {
      fail("the feed has '{}', but the program's inputs are: {}", name,
           fmt::join(input_names(program), ", "));
    }
    const Type& type = program.var(name).type;
    try {
      check_value(value, type);
    } catch (const Error& error) {
      fail("input '{}': {}", name, error.what());
    }
    if (!type.shape.has_batch()) continue;
    if (first_batched == nullptr) first_batched = &entry;
    if (value.samples() != first_batched->second.samples()) {
      fail("input '{}' has {} samples, but input '{}' has {}", name, value.samples(),
           first_batched->first, first_batched->second.samples());
    }
  }
  return first_batched == nullptr ? 0 : first_batched->second.samples();
}

}  // namespace cleave
