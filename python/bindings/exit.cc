// Python does not tell its exit handlers the status that the process ends with, and the C library's
// run only after Python has shut down. So what is still open then is ended from there.
#include <nanobind/nanobind.h>

#include <cstdio>
#include <cstdlib>
#include <functional>
#include <vector>

#include "engine/executor.h"
#include "engine/kvstore.h"
#include "engine/trainer.h"
#include "framework/base/log.h"
#include "python/bindings/convert.h"

namespace cleave::python {
namespace {

struct Exit {
  std::vector<std::function<void(int status)>> endings;
  bool has_failed = false;
  OwningProcess owner;
};

void end_all(int status, void* argument) {
  Exit& exit = *static_cast<Exit*>(argument);
  if (exit.owner.is_another()) return;
  for (const auto& end : exit.endings) {
    try {
      end(status);
    } catch (const std::exception& error) {
      log_line(LogLevel::kWarning, error.what());
      exit.has_failed = true;
    }
  }
  if (!exit.has_failed || status != 0) return;
  std::fflush(nullptr);
  std::_Exit(EXIT_FAILURE);
}

// Registered late, so that it runs before any static object is destroyed.
Exit& at_exit() {
  static Exit* const exit = [] {
    auto* made = new Exit;
    on_exit(end_all, made);
    return made;
  }();
  return *exit;
}

template <typename Member, auto kClose>
void end_at_exit(Member& member) {
  nb::find(member).release();  // so that it outlives Python
  at_exit().endings.emplace_back([&member](int status) {
    status == 0 ? (member.*kClose)()
                : member.abort(fmt::format("it exited with status {}", status));
  });
}

}  // namespace

void bind_exit(nb::module_& module) {
  module.def("end_at_exit", &end_at_exit<Trainer, &Trainer::close>);
  module.def("end_at_exit", &end_at_exit<KVStore, &KVStore::close>);
  module.def("end_at_exit", &end_at_exit<Executor, &Executor::close>);
  module.def("end_at_exit", &end_at_exit<Job, &Job::leave>);
  module.def("fail_at_exit", [] { at_exit().has_failed = true; });
}

}  // namespace cleave::python
