// The input is a program's text. One that the verifier passes must also be safe to run.
#include <algorithm>

#include "engine/build/all_ops.h"
#include "framework/ir/text.h"
#include "framework/ir/verifier.h"
#include "framework/runtime/compiled_program.h"
#include "fuzz/fuzzer.h"

namespace cleave {
namespace {

constexpr int64_t kMostElements = 1 << 14;

// Every unknown length becomes `length`.
Shape known_shape(Shape shape, int64_t length) {
  for (int axis = 0; axis < shape.rank(); ++axis) {
    if (shape[axis] < 0) shape[axis] = length;
  }
  return shape;
}

bool is_small(const Var& var) {
  const Shape shape = known_shape(var.type.shape, 1);
  double elements = 1;
  for (const int64_t length : shape) elements *= static_cast<double>(std::max<int64_t>(length, 1));
  return elements <= kMostElements;
}

// 0, step, 2 * step, ...
Tensor counting(DType dtype, const Shape& shape, int64_t step = 1) {
  Tensor tensor(dtype, shape);
  std::ranges::fill(tensor.writable_bytes(), std::byte{0});
  for (int64_t i = 0; i < tensor.size(); ++i) {
    if (dtype == DType::kInt64) tensor.write<int64_t>()[i] = i * step;
    if (dtype == DType::kFloat32) tensor.write<float>()[i] = static_cast<float>(i * step);
  }
  return tensor;
}

Value some_value(const Type& type, int64_t samples) {
  const Shape shape = known_shape(type.shape, samples);
  if (type.kind == VarKind::kDense) return counting(type.dtype, shape);
  if (type.kind == VarKind::kSparseRows) {
    const int64_t rows = std::min(samples, shape[0]);
    return Value::sparse(counting(DType::kInt64, {rows}),
                         counting(type.dtype, shape.with_rows(rows)));
  }
  const Shape entries = Shape(std::span(shape.begin() + 1, shape.end())).with_rows(2 * samples);
  return Value::ragged(counting(type.dtype, entries), counting(DType::kInt64, {samples + 1}, 2));
}

void run(const CompiledProgram& compiled, int64_t samples) {
  const Program& program = compiled.program();
  Feed feed;
  for (const Var& var : program.vars()) {
    if (var.role == Role::kInput) feed[var.name] = some_value(var.type, samples);
  }
  Scope scope(program);
  compiled.bind(feed, scope);
  for (int block = 0; block < std::ssize(program.blocks); ++block) {
    if (!compiled.run(block, scope)) return;
  }
}

}  // namespace
}  // namespace cleave

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  cleave::accepts([&] {
    const cleave::Program program = cleave::parse_text(cleave::as_text(data, size));
    cleave::verify(program, cleave::all_ops());
    if (!std::ranges::all_of(program.vars(), cleave::is_small)) return;
    const cleave::CompiledProgram compiled(program, cleave::all_ops());
    for (const int64_t samples : {0, 1, 3}) {
      cleave::accepts([&] { cleave::run(compiled, samples); });
    }
  });
  return 0;
}
