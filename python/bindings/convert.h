#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <unistd.h>

#include <filesystem>
#include <optional>
#include <string_view>

#include "engine/build/builder.h"
#include "framework/ir/program.h"
#include "framework/runtime/value.h"

// Between Python's values and Cleave's. All of these need the GIL.
namespace cleave::python {

namespace nb = nanobind;

// While Python exits, it ends a daemon thread that asks for the GIL by unwinding its stack, which
// would abort the process here. Such a thread waits for the end instead.
class ReleasedGil {
 public:
  ReleasedGil() = default;
  ReleasedGil(const ReleasedGil&) = delete;
  ReleasedGil& operator=(const ReleasedGil&) = delete;
  ~ReleasedGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      while (true) pause();
    }
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

using WithoutGil = nb::call_guard<ReleasedGil>;

template <typename Call>
auto without_gil(const Call& call) {
  const ReleasedGil released;
  return call();
}

template <typename T, size_t kRank>
using HostArray = nb::ndarray<const T, nb::ndim<kRank>, nb::c_contig, nb::device::cpu>;

// A pathlib.Path, which keeps both slashes of s3://.
nb::typed<nb::object, std::filesystem::path> to_python_path(const std::filesystem::path& path);

nb::dlpack::dtype dlpack_dtype(DType dtype);

// A copy of an array of any layout, a list or a number. Any real number becomes float32; bools and
// integers become int64, a uint64 by its bits. `what` begins an error's message: "input 'ids'".
Tensor to_tensor(nb::handle object, DType dtype, std::string_view what);
// The same for a dense, ragged or sparse value, which is checked against the type.
Value to_value(nb::handle object, const Type& type, std::string_view what);
// What a feed's `check_for` method is called with, if it has one. It lasts for that call.
struct ProgramView {
  const Program* program;
};
// A mapping from the program's inputs, as names or Variables, to values. Some may be left out.
Feed to_feed(const Program& program, nb::handle mapping);
// The GPU of the first of its values that is on one.
std::optional<int> gpu_of_feed(nb::handle mapping);

// The `init=` of the variable `name`: None, a number, an array or an Initializer.
std::optional<Initializer> to_initializer(nb::handle init, std::string_view name);

// The name of a str or a Variable; and those of an iterable of them, of just one, or of None.
std::string to_name(nb::handle object);
Names to_names(nb::handle objects);

// A NumPy array, cleave.Ragged or cleave.SparseRows that shares memory with nothing else.
// With a GPU, the arrays are cleave.GpuArray.
nb::object to_python(Tensor tensor);
nb::object to_python(const Value& value, std::optional<int> gpu = {});
nb::dict to_python(const Feed& values, std::optional<int> gpu = {});

// What read(name) gives or, unless the ids are None, read(name, ids). Both run without the GIL.
// Rows come in the shape of the ids.
template <typename Read>
nb::object read_variable(nb::handle variable, nb::handle given, const Read& read) {
  const std::string name = to_name(variable);
  if (given.is_none()) return to_python(without_gil([&] { return read(name); }));
  const Tensor ids = to_tensor(given, DType::kInt64, "ids");
  const Tensor rows = without_gil([&] { return read(name, ids.read<int64_t>()); });
  Shape shape = ids.shape();
  for (int axis = 1; axis < rows.shape().rank(); ++axis) shape.push_back(rows.shape()[axis]);
  return to_python(rows.reshaped(shape));
}

// The program of the innermost `with cleave.Program()` of this thread. Throws if there is none.
Builder current_builder();

}  // namespace cleave::python
