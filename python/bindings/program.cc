#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "engine/build/all_ops.h"
#include "engine/build/builder.h"
#include "framework/base/error.h"
#include "framework/ir/binary.h"
#include "framework/ir/program_file.h"
#include "framework/ir/text.h"
#include "framework/ir/text_syntax.h"
#include "python/bindings/convert.h"

namespace cleave::python {
namespace {

using nb::literals::operator""_a;
using Dims = std::vector<std::optional<int64_t>>;
using AttrDict = nb::typed<nb::dict, std::string, nb::any>;

std::vector<Builder>& entered_builders() {
  thread_local std::vector<Builder> builders;
  return builders;
}

// None is the batch in the first place, and any other unknown length after it.
Shape to_shape(const Dims& dims, std::string_view name) {
  Shape shape;
  for (const std::optional<int64_t>& dim : dims) {
    if (dim && *dim < 0) {
      fail("'{}': a length cannot be {}; None stands for the batch", name, *dim);
    }
    shape.push_back(dim.value_or(shape.rank() == 0 ? kBatch : kDynamic));
  }
  return shape;
}

nb::typed<nb::tuple, std::optional<int64_t>, nb::ellipsis> shape_in_python(
    const Variable& variable) {
  nb::list dims;
  for (const int64_t dim : variable.shape()) dims.append(dim < 0 ? nb::none() : nb::cast(dim));
  return nb::tuple(dims);
}

AttrDict to_dict(const Attrs& attrs) {
  nb::dict result;
  for (const auto& [name, value] : attrs) result[nb::cast(name)] = nb::cast(value);
  return result;
}

void bind_initializer(nb::module_& module) {
  nb::class_<Initializer>(module, "Initializer", "How a parameter starts; see `cleave.init`.")
      .def_static("constant", init::constant, "value"_a, "Every element is `value`.")
      .def_static("normal", init::normal, "mean"_a = 0.0, "deviation"_a = 1.0,
                  "Draws from a normal distribution.")
      .def_static("uniform", init::uniform, "low"_a = 0.0, "high"_a = 1.0,
                  "Draws evenly between `low` and `high`.")
      .def_static("xavier_normal", init::xavier_normal, "gain"_a = 1.0,
                  "Normal, with variance gain^2 * 2 / (fan_in + fan_out).")
      .def_static("xavier_uniform", init::xavier_uniform, "gain"_a = 1.0,
                  "Uniform, with variance gain^2 * 2 / (fan_in + fan_out).")
      .def_static("he_normal", init::he_normal, "Normal, with variance 2 / fan_in.")
      .def_static("he_uniform", init::he_uniform, "Uniform, with variance 2 / fan_in.");
}

void bind_variable(nb::module_& module) {
  nb::class_<Variable> variable(module, "Variable", "A variable of a program. It holds no value.");
  variable.def_prop_ro("name", &Variable::name)
      .def_prop_ro("shape", shape_in_python,
                   "None stands for a length that is known only when running.")
      .def_prop_ro("dtype", [](const Variable& self) { return to_string(self.type().dtype); })
      .def_prop_ro(
          "kind", [](const Variable& self) { return to_string(self.type().kind); },
          "'dense', 'ragged', 'sparse' or 'table'.")
      .def_prop_ro(
          "role",
          [](const Variable& self) { return syntax::kRoles.at(static_cast<int>(self.var().role)); },
          "'input', 'parameter', 'state' or 'temporary'.")
      .def_prop_ro("trainable", [](const Variable& self) { return self.var().trainable(); })
      .def_prop_ro("attrs", [](const Variable& self) { return to_dict(self.var().attrs); })
      .def("__repr__",
           [](const Variable& self) {
             return fmt::format("<Variable {}: {}>", self.name(), to_string(self.type()));
           })
      .def(
          "__eq__",
          [](const Variable& self, double /*number*/) -> bool {
            fail("== and != do not compare the elements of '{}': nn.equal and nn.not_equal do",
                 self.name());
          },
          nb::sig("def __eq__(self, other: object, /) -> bool"), nb::is_operator())
      .def("__bool__", [](const Variable& self) -> bool {
        fail("'{}' has no value while the program is built, so it is neither true nor false",
             self.name());
      });
  // Makes `array * variable` call the variable's operator instead of looping over the array.
  variable.attr("__array_ufunc__") = nb::none();
}

void bind_blocks(nb::module_& module) {
  nb::class_<Op>(module, "Op", "A copy of one op of a program.")
      .def_ro("type", &Op::type)
      .def_ro("inputs", &Op::inputs)
      .def_ro("outputs", &Op::outputs)
      .def_prop_ro("attrs", [](const Op& self) { return to_dict(self.attrs); })
      .def("__repr__", [](const Op& self) { return fmt::format("<Op {}>", self.type); });
  nb::class_<Block>(module, "Block", "A copy of one block of a program.")
      .def_ro("name", &Block::name)
      .def_prop_ro("ops", [](const Block& self) { return self.ops; })
      .def("__repr__", [](const Block& self) {
        return fmt::format("<Block {}: {} ops>", self.name, self.ops.size());
      });
}

void construct_program(Builder* self, int64_t seed, std::string_view batch_scope) {
  if (batch_scope != "job" && batch_scope != "trainer") {
    fail("batch_scope must be 'job' or 'trainer', got '{}'", batch_scope);
  }
  new (self) Builder(ProgramOptions{
      .seed = seed, .batch_scope = batch_scope == "job" ? BatchScope::kJob : BatchScope::kTrainer});
}

void bind_building(nb::class_<Builder>& program) {
  program.def("__init__", construct_program, "seed"_a = 0, nb::kw_only(), "batch_scope"_a = "job")
      .def(
          "__enter__",
          [](Builder& self) -> Builder& {
            entered_builders().push_back(self);
            return self;
          },
          nb::rv_policy::reference)
      .def("__exit__",
           [](const Builder& /*self*/, const nb::args& /*exception*/) {
             if (!entered_builders().empty()) entered_builders().pop_back();
           })
      .def("clone_variable", &Builder::clone_variable, "variable"_a, "name"_a = "",
           "Declares an input, a parameter or a table of another program in this one.");
}

void bind_inspection(nb::class_<Builder>& program) {
  program.def("__getitem__", &Builder::variable, "name"_a)
      .def("__contains__",
           [](const Builder& self, std::string_view name) { return self.program().has_var(name); })
      .def_prop_ro("seed", [](const Builder& self) -> int64_t { return self.program().seed(); })
      .def_prop_ro("attrs", [](const Builder& self) { return to_dict(self.program().attrs); })
      .def_prop_ro("blocks", [](const Builder& self) { return self.program().blocks; })
      .def_prop_ro(
          "vars",
          [](const Builder& self) {
            std::vector<Variable> vars;
            for (const Var& var : self.program().vars()) vars.push_back(self.variable(var.name));
            return vars;
          },
          "Every variable, in order of declaration.")
      .def(
          "__eq__", [](const Builder& a, const Builder& b) { return a.program() == b.program(); },
          nb::sig("def __eq__(self, other: object, /) -> bool"), nb::is_operator());
  program.attr("__hash__") = nb::none();
}

void bind_forms(nb::class_<Builder>& program) {
  const auto copy = [](const Builder& self) { return Builder(self.program()); };
  program.def("copy", copy, "An equal program that can be extended on its own.")
      .def("__str__", [](const Builder& self) { return to_text(self.program()); })
      .def("__repr__",
           [](const Builder& self) {
             return fmt::format("<Program: {} variables>", self.program().vars().size());
           })
      .def_static(
          "parse", [](std::string_view text) { return Builder(parse_program(text, &all_ops())); },
          "text"_a, "Reads what `str(program)` gives, and verifies it.")
      .def_static(
          "load",
          [](const std::filesystem::path& path) {
            return Builder(without_gil([&] { return load_program(path, &all_ops()); }));
          },
          "path"_a, "Reads a file of either form, and verifies it.")
      .def(
          "save",
          [](const Builder& self, const std::filesystem::path& path) {
            save_program(self.program(), path);
          },
          "path"_a,
          "Writes the binary form, or the text if the name ends in '.txt'. "
          "The file is replaced whole or not at all.")
      .def("__getstate__",
           [](const Builder& self) {
             const std::string bytes = to_binary(self.program());
             return nb::bytes(bytes.data(), bytes.size());
           })
      .def("__setstate__", [](Builder* self, const nb::bytes& bytes) {
        new (self) Builder(parse_program({bytes.c_str(), bytes.size()}, &all_ops()));
      });
}

// cleave/program.py documents these.
void bind_declarations(nb::module_& module) {
  module.def(
      "input",
      [](std::string_view name, const Dims& shape, std::string_view dtype) {
        if (dtype != "float32" && dtype != "int64") {
          fail("input '{}': the dtype must be float32 or int64, got {}", name, dtype);
        }
        return current_builder().input(name, to_shape(shape, name),
                                       dtype == "int64" ? DType::kInt64 : DType::kFloat32);
      },
      "name"_a, "shape"_a, "dtype"_a);
  module.def(
      "parameter",
      [](std::string_view name, const Dims& shape, nb::handle init, bool trainable,
         double rate_multiplier) {
        return current_builder().parameter(
            name, to_shape(shape, name), {to_initializer(init, name), trainable, rate_multiplier});
      },
      "name"_a, "shape"_a, "init"_a.none(), "trainable"_a, "rate_multiplier"_a);
  module.def(
      "table",
      [](std::string_view name, int64_t dim, std::optional<int64_t> num_rows, nb::handle init,
         std::optional<int64_t> padding_id, bool trainable, double rate_multiplier,
         int64_t admit_after, std::optional<int64_t> expire_after, const std::string& dtype,
         std::optional<int64_t> max_rows) {
        return current_builder().table(
            name, dim,
            {num_rows, to_initializer(init, name), padding_id, trainable, rate_multiplier,
             admit_after, expire_after, dtype, max_rows});
      },
      "name"_a, "dim"_a, "num_rows"_a.none(), "init"_a.none(), "padding_id"_a.none(), "trainable"_a,
      "rate_multiplier"_a, "admit_after"_a, "expire_after"_a.none(), "dtype"_a,
      "max_rows"_a.none());
}

}  // namespace

Builder current_builder() {
  if (entered_builders().empty()) fail("this belongs inside `with cleave.Program():`");
  return entered_builders().back();
}

void bind_program(nb::module_& module) {
  bind_initializer(module);
  bind_variable(module);
  bind_blocks(module);
  nb::class_<Builder> program(module, "Program", nb::is_weak_referenceable(),
                              "A model and how it is trained. Inside `with program:`, this "
                              "thread's new inputs, parameters and tables go into it.");
  bind_building(program);
  bind_inspection(program);
  bind_forms(program);
  bind_declarations(module);
}

}  // namespace cleave::python
