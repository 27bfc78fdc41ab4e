#include "engine/trainer.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "engine/executor.h"
#include "engine/job/task.h"
#include "engine/pserver.h"
#include "framework/runtime/interrupt.h"
#include "python/bindings/convert.h"

namespace cleave::python {
namespace {

using nb::literals::operator""_a;

// Signal handlers run only on the main thread, and no other need wait for the GIL to learn that.
unsigned long& main_thread() {     // NOLINT(google-runtime-int): Python's type.
  static unsigned long ident = 0;  // NOLINT(google-runtime-int)
  return ident;
}

// train puts off a reader's error until that batch's turn, and waits for the steps before it. An
// interrupt must not be put off, so while this lives, every later check throws it again.
class LastingInterrupt {
 public:
  LastingInterrupt() : outer_(std::exchange(innermost(), this)) {}
  LastingInterrupt(const LastingInterrupt&) = delete;
  LastingInterrupt& operator=(const LastingInterrupt&) = delete;
  ~LastingInterrupt() { innermost() = outer_; }

  // Both throw copies, since an error that has gone back to Python is spent.
  [[noreturn]] static void raise(const nb::python_error& error) {
    if (innermost() != nullptr) innermost()->thrown_.emplace(error);
    throw nb::python_error(error);
  }
  static void repeat() {
    const LastingInterrupt* own = innermost();
    if (own != nullptr && own->thrown_) throw nb::python_error(*own->thrown_);
  }

 private:
  static LastingInterrupt*& innermost() {
    // NOLINTNEXTLINE(cppcoreguidelines-avoid-non-const-global-variables): a check has no argument.
    thread_local LastingInterrupt* innermost = nullptr;
    return innermost;
  }

  LastingInterrupt* outer_;
  std::optional<nb::python_error> thrown_;
};

void run_signal_handlers() {
  if (PyThread_get_thread_ident() != main_thread() || !nb::is_alive()) return;
  LastingInterrupt::repeat();
  const nb::gil_scoped_acquire acquired;
  if (PyErr_CheckSignals() != 0) LastingInterrupt::raise({});
}

// Ctrl-C, or an exit with a failure, as a signal handler makes it.
bool is_interrupt(const nb::python_error& error) {
  if (error.matches(PyExc_KeyboardInterrupt)) return true;
  // Before Python 3.12, the value can still be the bare argument.
  const nb::handle value = error.value();
  return error.matches(PyExc_SystemExit) && value.is_valid() &&
         nb::bool_(nb::getattr(value, "code", value));
}

// Any iterable of feeds.
class IterableSource final : public BatchSource {
 public:
  IterableSource(const Program& program, nb::object iterable)
      : program_(&program), iterable_(std::move(iterable)) {}

  void start(const Pass& /*pass*/) override {
    const nb::gil_scoped_acquire acquired;
    iterator_ = nb::borrow(nb::iter(iterable_));
    rewinds_ = !iterator_.is(iterable_);
    length_ = PyObject_Size(iterable_.ptr());
    if (length_ < 0) PyErr_Clear();
  }
  [[nodiscard]] int64_t length() const override { return std::max<int64_t>(length_, 0); }
  [[nodiscard]] bool rewinds() const override { return rewinds_; }
  std::optional<Feed> next() override {
    const nb::gil_scoped_acquire acquired;
    const nb::object feed = nb::steal(PyIter_Next(iterator_.ptr()));
    if (feed.is_valid()) return to_feed(*program_, feed);
    if (PyErr_Occurred() == nullptr) return std::nullopt;
    nb::python_error error;
    if (is_interrupt(error)) LastingInterrupt::raise(error);
    throw nb::python_error(std::move(error));
  }

 private:
  const Program* program_;
  nb::object iterable_;
  nb::object iterator_;
  int64_t length_ = 0;
  bool rewinds_ = true;
};

// Feeds and fetches are copied outside the engine, which ends the job if its own ops fail.
template <typename Member, typename Call>
auto aborting_if_gpu_fails(Member& member, const Call& call) {
  try {
    return call();
  } catch (const DeviceError& error) {
    without_gil([&] { member.abort(error.what()); });
    throw;
  }
}

template <typename Use>
auto with_source(Trainer& trainer, const nb::object& batches, const Use& use) {
  IterableSource iterable(trainer.plan().source(), batches);
  BatchSource& source =
      nb::isinstance<BatchSource>(batches) ? nb::cast<BatchSource&>(batches) : iterable;
  LastingInterrupt interrupt;  // NOLINT(misc-const-correctness): raise changes it.
  auto result =
      aborting_if_gpu_fails(trainer, [&] { return without_gil([&] { return use(source); }); });
  LastingInterrupt::repeat();
  return result;
}

void write(Trainer& self, nb::handle variable, nb::handle given, nb::handle given_ids) {
  const std::string name = to_name(variable);
  Tensor value = to_tensor(given, self.plan().source().var(name).type.dtype,
                           fmt::format("the value for '{}'", name));
  if (given_ids.is_none()) {
    without_gil([&] { self.write(name, value); });
    return;
  }
  const Tensor ids = to_tensor(given_ids, DType::kInt64, "ids");
  const Shape& shape = value.shape();
  if (shape.rank() >= ids.shape().rank() &&
      std::equal(ids.shape().begin(), ids.shape().end(), shape.begin())) {
    Shape rows{ids.size()};
    for (int axis = ids.shape().rank(); axis < shape.rank(); ++axis) rows.push_back(shape[axis]);
    value = value.reshaped(rows);
  }
  without_gil([&] { self.write(name, value, ids.read<int64_t>()); });
}

template <Feed (Trainer::*kRun)(Feed, const Names&)>
nb::dict run_batch(Trainer& self, nb::handle batch, nb::handle fetch) {
  return aborting_if_gpu_fails(self, [&] {
    Feed feed = to_feed(self.plan().source(), batch);
    const Names names = to_names(fetch);
    return to_python(without_gil([&] { return (self.*kRun)(std::move(feed), names); }),
                     names.empty() ? std::nullopt : gpu_of_feed(batch));
  });
}

void translate_bad_batch(const std::exception_ptr& thrown, void* type) {
  try {
    std::rethrow_exception(thrown);
  } catch (const BadBatch& bad) {
    const nb::object error = nb::handle(static_cast<PyObject*>(type))(bad.what());
    error.attr("step") = bad.step();
    error.attr("batch") = to_python(bad.batch());
    PyErr_SetObject(static_cast<PyObject*>(type), error.ptr());
  }
}

void bind_cluster(nb::module_& module) {
  nb::class_<Cluster>(module, "Cluster")
      .def(nb::init())
      .def_static("from_environment", &Cluster::from_environment)
      .def_static("settings_from_environment", &Cluster::settings_from_environment)
      .def("check", &Cluster::check)
      .def_rw("pservers", &Cluster::pservers)
      .def_rw("rendezvous", &Cluster::rendezvous)
      .def_rw("trainers", &Cluster::trainers)
      .def_rw("rank", &Cluster::rank)
      .def_rw("colocate", &Cluster::colocate)
      .def_rw("token", &Cluster::token)
      .def_rw("stall_seconds", &Cluster::stall_seconds)
      .def_rw("dead_seconds", &Cluster::dead_seconds)
      .def_rw("timeout_seconds", &Cluster::timeout_seconds)
      .def_rw("tls_cert", &Cluster::tls_cert)
      .def_rw("tls_key", &Cluster::tls_key)
      .def_rw("tls_ca", &Cluster::tls_ca)
      .def_rw("metrics", &Cluster::metrics)
      .def_rw("encrypt", &Cluster::encrypt)
      .def_rw("shared_memory", &Cluster::shared_memory)
      .def_rw("copies", &Cluster::copies)
      .def_rw("max_pservers", &Cluster::max_pservers)
      .def_rw("views", &Cluster::views);
  nb::class_<Task>(module, "Task")
      .def_ro("engine", &Task::engine)
      .def_ro("size_variable", &Task::size_variable)
      .def_ro("size", &Task::size)
      .def_ro("local_rank", &Task::local_rank);
  module.def("find_task", &find_task);
  nb::class_<Job>(module, "Job")
      .def(nb::init<const Cluster&, int>(), "cluster"_a, "local_pservers"_a, WithoutGil())
      .def("is_open", &Job::is_open)
      .def("copies", &Job::copies)
      .def("leave", &Job::leave, WithoutGil())
      .def("abort", &Job::abort, "cause"_a, WithoutGil());
  module.def(
      "serve",
      [](const Cluster& cluster, const std::string& listen, int index, int pservers,
         const std::string& rendezvous, const std::optional<std::filesystem::path>& storage,
         std::optional<int64_t> memory_limit,
         const std::function<void(const std::string&)>& on_listening, std::optional<int> threads,
         const std::optional<std::filesystem::path>& spill, bool spare) {
        bool is_drained = false;
        serve({listen, index, pservers, rendezvous, std::nullopt, storage, memory_limit,
               on_listening, threads, spill, spare, [&] { is_drained = true; }},
              cluster);
        return is_drained;
      },
      "cluster"_a, "listen"_a, "index"_a, "pservers"_a, "rendezvous"_a, "storage"_a.none(),
      "memory_limit"_a.none(), "on_listening"_a, "threads"_a.none(), "spill"_a.none(), "spare"_a,
      WithoutGil());
  module.def("status", &status, "address"_a, "cluster"_a, WithoutGil());
  module.def("resize", &resize, "address"_a, "pservers"_a.none(), "trainers"_a.none(), "cluster"_a,
             WithoutGil());
}

// Once the GIL is released, another thread may go on building the program.
Program snapshot(const Builder& builder) { return builder.program(); }

void bind_executor(nb::module_& module) {
  nb::class_<Executor>(module, "Executor")
      .def(
          "__init__",
          [](Executor* self, Cluster cluster, std::string device, std::string precision) {
            new (self) Executor(std::move(cluster), {std::move(device), std::move(precision)});
          },
          "cluster"_a, "device"_a, "precision"_a)
      .def(
          "run",
          [](Executor& self, const Builder& builder, nb::handle batch, nb::handle fetch) {
            const Program program = snapshot(builder);
            const auto run = [&] {
              Feed feed = to_feed(program, batch);
              const Names names = to_names(fetch);
              return to_python(
                  without_gil([&] { return self.run(program, std::move(feed), names); }),
                  gpu_of_feed(batch));
            };
            return program.attrs.has("trainer") ? aborting_if_gpu_fails(self, run) : run();
          },
          "program"_a, "feed"_a.none(), "fetch"_a.none())
      .def(
          "read",
          [](Executor& self, const Builder& builder, nb::handle variable, nb::handle ids) {
            const Program program = snapshot(builder);
            return read_variable(variable, ids,
                                 [&](const auto&... what) { return self.read(program, what...); });
          },
          "program"_a, "name"_a.none(), "ids"_a.none())
      .def("close", &Executor::close, WithoutGil())
      .def("abort", &Executor::abort, "cause"_a, WithoutGil());
}

void construct_trainer(Trainer* self, const Builder& builder, std::shared_ptr<Job> job,
                       std::string_view mode, int replicas, bool overlap,
                       std::optional<int64_t> max_lead, std::string_view placement,
                       int64_t min_block_size,
                       const std::optional<std::filesystem::path>& checkpoint_dir,
                       std::optional<int64_t> checkpoint_every, int keep, bool skip_non_finite,
                       bool bfloat16_wire, const std::string& device, const std::string& precision,
                       std::optional<double> checkpoint_seconds,
                       const std::optional<std::filesystem::path>& init_from, bool grow,
                       std::optional<int> threads) {
  Program program = builder.program();
  const TrainerOptions options{parse_mode(mode),
                               replicas,
                               overlap,
                               max_lead,
                               parse_placement(placement),
                               min_block_size,
                               checkpoint_dir,
                               checkpoint_every,
                               keep,
                               skip_non_finite,
                               bfloat16_wire,
                               {device, precision},
                               checkpoint_seconds,
                               init_from,
                               grow,
                               threads};
  without_gil([&] { new (self) Trainer(std::move(program), options, std::move(job)); });
}

nb::tuple train(Trainer& self, const nb::object& batches, int64_t epochs,
                std::optional<int64_t> max_steps, const nb::object& on_event, double report_seconds,
                std::optional<int64_t> until_epoch, bool restart_pass, int64_t window) {
  TrainOptions options{epochs, max_steps, {}, report_seconds, until_epoch, restart_pass, window};
  if (!on_event.is_none()) {
    options.on_event = [&](const Event& event) {
      const nb::gil_scoped_acquire acquired;
      on_event(event.kind == Event::kProgress ? "progress" : "epoch_end", event.step, event.epoch,
               event.samples, event.seconds, event.metrics);
    };
  }
  const TrainResult result =
      with_source(self, batches, [&](BatchSource& source) { return self.train(source, options); });
  return nb::make_tuple(result.steps, result.samples, result.seconds, result.stopped);
}

nb::tuple profile(Trainer& self, const nb::object& batches, std::optional<int64_t> max_steps) {
  const StepProfile result = with_source(self, batches, [&](BatchSource& source) {
    return self.profile(source, {.max_steps = max_steps});
  });
  nb::list ops;
  for (const StepProfile::Op& op : result.ops) {
    ops.append(nb::make_tuple(op.type, op.output, op.seconds, op.is_product, op.share_of_peak));
  }
  return nb::make_tuple(result.steps, result.threads, result.seconds, result.pserver_seconds,
                        result.peak_flops, result.peak_bytes, ops);
}

auto fields_of(const WarmStart& result) {
  return std::tuple(result.loaded, result.left, result.grown);
}

void bind_values(nb::class_<Trainer>& trainer) {
  trainer
      .def(
          "read",
          [](Trainer& self, nb::handle variable, nb::handle ids) {
            return read_variable(variable, ids,
                                 [&](const auto&... what) { return self.read(what...); });
          },
          "name"_a.none(), "ids"_a.none())
      .def("write", &write, "name"_a.none(), "value"_a.none(), "ids"_a.none())
      .def(
          "row_count",
          [](Trainer& self, nb::handle table) {
            const std::string name = to_name(table);
            return without_gil([&] { return self.row_count(name); });
          },
          "table"_a.none())
      .def("save", &Trainer::save, "folder"_a, WithoutGil())
      .def("load", &Trainer::load, "folder"_a, WithoutGil())
      .def(
          "warm_start",
          [](Trainer& self, const std::filesystem::path& folder, const Names& skip, bool grow) {
            return fields_of(self.warm_start(folder, skip, grow));
          },
          "folder"_a, "skip"_a, "grow"_a, WithoutGil())
      .def(
          "initial_warm_start",
          [](const Trainer& self) {
            const std::optional<WarmStart> result = self.initial_warm_start();
            return result ? std::optional(fields_of(*result)) : std::nullopt;
          },
          WithoutGil());
}

}  // namespace

void bind_trainer(nb::module_& module) {
  main_thread() =
      nb::cast<uint64_t>(nb::module_::import_("threading").attr("main_thread")().attr("ident"));
  set_interrupt_check(run_signal_handlers);
  nb::register_exception_translator(translate_bad_batch,
                                    nb::object(module.attr("NotFinite")).ptr());
  bind_cluster(module);
  bind_executor(module);

  nb::class_<Trainer> trainer(module, "Trainer");
  trainer
      .def("__init__", &construct_trainer, "program"_a, "job"_a, "mode"_a, "replicas"_a,
           "overlap"_a, "max_lead"_a.none(), "placement"_a, "min_block_size"_a,
           "checkpoint_dir"_a.none(), "checkpoint_every"_a.none(), "keep"_a, "skip_non_finite"_a,
           "bfloat16_wire"_a, "device"_a, "precision"_a, "checkpoint_seconds"_a.none(),
           "init_from"_a.none(), "grow"_a, "threads"_a.none())
      .def("rank", &Trainer::rank)
      .def("world_size", &Trainer::world_size)
      .def("threads", &Trainer::threads, WithoutGil())
      .def("steps", &Trainer::steps, WithoutGil())
      .def("samples", &Trainer::samples, WithoutGil())
      .def("epoch", &Trainer::epoch, WithoutGil())
      .def("stats",
           [](const Trainer& self) {
             const Stats stats = without_gil([&] { return self.stats(); });
             return nb::make_tuple(stats.bytes_sent, stats.bytes_received, stats.exchanges,
                                   stats.skipped_batches, stats.mean_staleness, stats.max_staleness,
                                   stats.steps, stats.input_seconds, stats.compute_seconds,
                                   stats.waiting_seconds, stats.failovers, stats.is_replacement);
           })
      .def("step", &run_batch<&Trainer::step>, "feed"_a.none(), "fetch"_a.none())
      .def("predict", &run_batch<&Trainer::predict>, "feed"_a.none(), "fetch"_a.none())
      .def("profile", &profile, "batches"_a, "max_steps"_a.none())
      .def("train", &train, "batches"_a, "epochs"_a, "max_steps"_a.none(), "on_event"_a.none(),
           "report_seconds"_a, "until_epoch"_a.none(), "restart_pass"_a, "window"_a)
      .def(
          "evaluate",
          [](Trainer& self, const nb::object& batches) {
            return with_source(self, batches,
                               [&](BatchSource& source) { return self.evaluate(source); });
          },
          "batches"_a)
      .def("stop", &Trainer::stop)
      .def("is_closed", &Trainer::is_closed, WithoutGil())
      .def("preempt", &Trainer::preempt, "preempted"_a)
      .def("close", &Trainer::close, WithoutGil())
      .def("abort", &Trainer::abort, "cause"_a, WithoutGil());
  bind_values(trainer);
}

}  // namespace cleave::python
