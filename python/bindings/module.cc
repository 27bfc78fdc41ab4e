#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <cstdio>

#include "framework/base/error.h"
#include "framework/base/log.h"

namespace nb = nanobind;

namespace cleave::python {

// One for each file of this folder. A class must be bound before a default argument uses it.
void bind_program(nb::module_& module);
void bind_checkpoint(nb::module_& module);
void bind_nn(nb::module_& module);
void bind_optim(nb::module_& module);
void bind_trainer(nb::module_& module);
void bind_kvstore(nb::module_& module);
void bind_exit(nb::module_& module);
void bind_plan(nb::module_& module);
void bind_sources(nb::module_& module);
void bind_data(nb::module_& module);
void bind_histories(nb::module_& module);
void bind_dlpack(nb::module_& module);
void bind_gpu_arrays(nb::module_& module);
void bind_drafts(nb::module_& module);
void bind_files(nb::module_& module);
void bind_encoding(nb::module_& module);
void bind_serving(nb::module_& module);

namespace {

void bind_errors(nb::module_& module) {
  const nb::exception<Error> error(module, "Error");
  error.attr("__doc__") = "Everything that Cleave raises.";
  // Translators are tried last to first: all but NotFinite becomes a plain Error.
  nb::register_exception_translator(
      [](const std::exception_ptr& thrown, void* type) {
        try {
          std::rethrow_exception(thrown);
        } catch (const std::bad_alloc&) {
          PyErr_SetString(static_cast<PyObject*>(type), "out of memory");
        } catch (const std::exception& other) {
          // A message may quote a file's name or content, which need not be UTF-8.
          const std::string cause = other.what();
          const nb::object text =
              nb::steal(PyUnicode_DecodeUTF8(cause.data(), std::ssize(cause), "backslashreplace"));
          if (text.is_valid()) PyErr_SetObject(static_cast<PyObject*>(type), text.ptr());
        }
      },
      error.ptr());
  const nb::exception<NotFinite> not_finite(module, "NotFinite", error);
  not_finite.attr("__doc__") = "A gradient, or a value on the way to it, is NaN or infinite.";
}

// A thread that waited for the GIL with a lock of Cleave's could deadlock, so lines reach Python
// through a pipe: see cleave/_log.py.
void bind_log(nb::module_& module) {
  module.def("warn", [](const nb::str& line) {
    // It may quote a path, which need not be UTF-8.
    const nb::bytes text(line.attr("encode")("utf-8", "backslashreplace"));
    const nb::gil_scoped_release released;
    log_line(LogLevel::kWarning, text.c_str());
  });
  const auto log_to = [](std::optional<int> pipe) {
    const auto sink = [pipe](LogLevel level, const std::string& line) {
      dprintf(*pipe, "%c%s%c", level == LogLevel::kInfo ? 'I' : 'W', line.c_str(), '\0');
    };
    set_log_sink(pipe ? LogSink(sink) : nullptr);
  };
  module.def("log_to", log_to, nb::arg("pipe").none(), nb::call_guard<nb::gil_scoped_release>());
}

// nanobind calls a constructor without looking up __init__, which cleave/_arguments.py wraps.
void construct_through_init(const nb::module_& module) {
  for (const auto [name, member] : nb::borrow<nb::dict>(PyModule_GetDict(module.ptr()))) {
    if (member.is_type() && nb::type_check(member)) {
      reinterpret_cast<PyTypeObject*>(member.ptr())->tp_vectorcall = nullptr;
    }
  }
}

}  // namespace
}  // namespace cleave::python

NB_MODULE(_core, module) {
  namespace python = cleave::python;
  // Daemon threads and tracebacks may hold objects at exit, which is not the user's concern.
  nb::set_leak_warnings(false);
  module.attr("VERSION") = CLEAVE_VERSION;
  python::bind_errors(module);
  python::bind_log(module);
  python::bind_program(module);
  python::bind_checkpoint(module);
  python::bind_nn(module);
  python::bind_optim(module);
  python::bind_plan(module);
  python::bind_sources(module);
  python::bind_data(module);
  python::bind_histories(module);
  python::bind_dlpack(module);
  python::bind_gpu_arrays(module);
  python::bind_drafts(module);
  python::bind_files(module);
  python::bind_encoding(module);
  python::bind_serving(module);
  python::bind_trainer(module);
  python::bind_kvstore(module);
  python::bind_exit(module);
  python::construct_through_init(module);
}
