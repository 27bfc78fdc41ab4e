#include "tests/rpc/simulator/attempt.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "engine/build/all_ops.h"
#include "framework/ir/roles.h"
#include "rpc/client/session.h"
#include "rpc/cluster/view_store.h"
#include "rpc/copies/pserver_process.h"
#include "tests/rpc/simulator/fabric.h"

namespace cleave::sim {
namespace {

// Enough for a restarted process to wait out its own limit after the others have.
constexpr Seconds kEndOfTime = 5 * kLimits.timeout;

constexpr std::array kFaultNames{
    "a reset", "a silent connection", "a short cut", "slowness", "a spare", "a resize", "a pause",
    "a kill",  "a power cut",         "a long cut",  "a freeze", "a hang",  "an error", "absence",
    "a drain"};

std::string describe(const Message& message) {
  constexpr std::array kRequests{
      "hello",   "locate", "status", "probe",   "join",   "exchange",       "barrier",
      "command", "leave",  "stop",   "combine", "halt",   "leave_if_saved", "query",
      "serving", "found",  "",       "mend",    "rejoin", "drain",          "resize"};
  const wire::Header& header = message.header;
  if (header.has_failure()) return "failure: " + header.failure();
  if (header.has_warning()) return "warning";
  if (header.has_goodbye()) return "goodbye";
  if (header.has_registration()) return "registration";
  if (header.has_expect()) return "the ids to expect";
  if (header.has_ahead()) return "gradients ahead";
  if (header.has_changes()) return "changes";
  if (header.has_expelled()) return "expelled";
  if (header.reply().status() == wire::INTERRUPTED)
    return fmt::format("reply {} interrupted", header.reply().id());
  if (header.has_attach()) return "attach";
  if (header.has_view()) return describe_view(header.view()) + header.view().failure();
  if (header.has_ack())
    return fmt::format("ack {} of pserver {}", header.ack().record(), header.ack().place());
  if (header.has_log())
    return fmt::format("log {} of pserver {}", header.log().record(), header.log().place());
  if (!header.has_request() && !header.has_reply())
    return header.route().closes() ? "close" : "resume";
  if (header.has_reply()) {
    return fmt::format("reply {} at step {} {}", header.reply().id(),
                       header.reply().progress().step(), header.reply().error());
  }
  const wire::Request& request = header.request();
  return fmt::format(
      "request {}: {} {}{}{}", request.id(),
      kRequests.at(request.kind_case() - wire::Request::kHello), request.exchange().phase(),
      request.barrier().call(),
      request.has_command() || request.has_query()
          ? std::to_string(int{request.command().verb_case()} + int{request.query().verb_case()})
          : "");
}

struct Process {
  Process(Fabric& fabric, Role role, const std::string& machine)
      : ending{.role = role}, node(fabric, machine, kLimits.dead) {}

  Ending ending;
  Node node;
  bool has_ended = false;
  Seconds busy_until = 0;
  Process* mate = nullptr;  // the other half of a colocated process
  std::optional<PserverProcess> pserver;
  Seconds amiss_until = 0;
  std::optional<Seconds> restart;  // after its drain
  // Of a trainer.
  enum Stage : uint8_t { kStarting, kTraining, kTrained } stage = kStarting;
  bool reader_breaks = false;
  bool pauses = false;
  bool drains = false;
};

class Attempt {
 public:
  Attempt(const Workload& workload, const Setup& setup, std::string* trace)
      : workload_(&workload),
        setup_(&setup),
        trace_(trace),
        dice_(setup.seed),
        fabric_(timeline_, dice_.bits(), setup.usual_delay) {
    fabric_.on_message = [this](const Node& node, const Message& message) { see(node, message); };
    fabric_.on_report = [this](const Node& node, const std::string& line) {
      note(node.machine(), "reports: " + line);
      history_.reports.push_back(line);
    };
  }

  History run() {
    for (int rank = 0; rank < workload_->trainers(); ++rank) launch({true, rank});
    for (int pserver = 0; pserver < setup_->pservers && !setup_->colocated; ++pserver) {
      launch({false, pserver});
    }
    timeline_.after(kEndOfTime, [this] {
      for (Process& process : processes_) {
        process.ending.hung = !process.has_ended;
        kill(process);
      }
    });
    timeline_.run();
    for (const Process& process : processes_) history_.endings.push_back(process.ending);
    return std::move(history_);
  }

 private:
  static std::string machine_of(Role role) {
    return fmt::format("{}{}", role.is_trainer ? 't' : 'p', role.number);
  }

  void note(const std::string& who, const std::string& what) {
    if (trace_ != nullptr) *trace_ += fmt::format("{:8.4f} {} {}\n", timeline_.now(), who, what);
  }

  void see(const Node& sender, const Message& message) {
    if (trace_ != nullptr) note(sender.machine(), "sends " + describe(message));
    history_.digest = hash_bytes(sender.machine(), history_.digest + message.header.kind_case() +
                                                       std::bit_cast<uint64_t>(timeline_.now()));
    const wire::Header& header = message.header;
    if (header.has_view() && !view_) view_ = header.view();
    has_pushed_ |= !header.request().exchange().pushes().empty();
    const wire::Exchange& exchange = header.request().exchange();
    if (exchange.has_stand_in() && exchange.phase() == kStepPhase) ++history_.pushes_made_again;
    // These go on while the job stands still.
    if (header.has_ack() || (header.has_log() && header.log().has_record())) return;
    ++history_.messages;
    for (const Fault& fault : setup_->faults) {
      if (fault.after_messages != history_.messages || fault.kind == Fault::kAbsence) continue;
      timeline_.after(dice_.between(0, setup_->usual_delay), [this, &fault] { strike(fault); });
    }
  }

  void launch(Role role) {
    for (const Fault& fault : setup_->faults) {
      if (fault.kind != Fault::kAbsence || fault.victim != role) continue;
      history_.strikes.push_back({fault});
      note(role.name(), "never starts");
      return;
    }
    timeline_.after(dice_.between(0, setup_->start_spread),
                    [this, role] { start(role, machine_of(role)); });
  }

  Process& start(Role role, const std::string& machine) {
    Process& process = processes_.emplace_back(fabric_, role, machine);
    note(machine, "starts");
    role.is_trainer ? start_trainer(process) : start_pserver(process);
    if (role.is_trainer && setup_->colocated) {
      process.mate = &start({false, role.number}, machine_of({false, role.number}));
      process.mate->mate = &process;
    }
    return process;
  }

  void end(Process& process, const std::string& error) {
    if (std::exchange(process.has_ended, true)) return;
    note(process.node.machine(), error.empty() ? "ends" : "fails: " + error);
    process.ending.error = error;
    process.ending.outlived_a_pserver = std::ranges::any_of(processes_, [&](const Process& other) {
      return &other != &process && other.pserver && other.has_ended;
    });
    process.ending.outlived_the_job = std::ranges::any_of(processes_, [](const Process& other) {
      return other.ending.role.is_trainer && other.has_ended && !other.ending.killed &&
             other.ending.error.empty();
    });
    process.node.exit();
    // A trainer that has finished was not drained.
    if (process.restart && error.empty() != process.drains)
      restart(process, *process.restart + kLinger);
  }

  // A pserver that the trainers know comes back at its address, and any other process anywhere.
  void restart(const Process& process, Seconds delay) {
    const Role role = process.ending.role;
    const bool moves =
        role.is_trainer || (has_views() && setup_->has_rendezvous && role.number > 0);
    timeline_.after(delay, [this, role, machine = process.node.machine() + (moves ? "'" : "")] {
      if (timeline_.now() < kEndOfTime) start(role, machine).ending.is_restart = true;
    });
  }

  [[nodiscard]] bool has_views() const { return !setup_->views.empty(); }

  void kill(Process& process) {
    process.ending.killed |= !std::exchange(process.has_ended, true);
    process.node.kill();
    // Its locks go with it.
    if (process.pserver) process.pserver.emplace(process.node, PserverOptions(), all_ops(), 0);
  }

  // One for all, since the system is slow to make and end them.
  static const std::shared_ptr<Spill>& spill() {
    static const auto shared =
        std::make_shared<Spill>(std::filesystem::temp_directory_path(), 1 << 30);
    return shared;
  }

  void start_pserver(Process& process) {
    PserverOptions options{
        .address = process.node.machine(), .limits = kLimits, .embedded = setup_->colocated};
    if (process.ending.role.number >= setup_->pservers) {
      options.index = 1;
      options.rendezvous = machine_of({false, 0});
    } else if (setup_->has_rendezvous) {
      options.index = process.ending.role.number;
      options.pservers = setup_->pservers;
      if (options.index > 0) options.rendezvous = machine_of({false, 0});
    }
    options.threads = setup_->threads;
    if (setup_->spills) options.spill = spill();
    if (setup_->saves_deltas) options.small_save_bytes = 0;
    options.in_background = [this, &process](const std::function<void()>& work) {
      const Seconds longest = has_views() && dice_.chance(0.3) ? 0.3 : 4 * setup_->usual_delay;
      work_after(dice_.between(0, longest), process, work);
    };
    options.pieces_under_way = UINT64_MAX;  // work cannot wait here
    process.pserver.emplace(process.node, options, all_ops(),
                            hash_bytes("", setup_->seed + processes_.size()));
    process.node.on_event = [this, &process] {
      timeline_.after(dice_.between(0, setup_->usual_delay), [this, &process] { serve(process); });
    };
    serve_each_tick(process);
  }

  void work_after(Seconds delay, Process& process, const std::function<void()>& work) {
    timeline_.after(delay, [this, &process, work] {
      if (process.has_ended) return;
      if (has_views() && timeline_.now() < process.busy_until)
        return work_after(kTick, process, work);
      work();
      serve(process);
    });
  }

  void serve_each_tick(Process& process) {
    serve(process);
    if (!process.has_ended) timeline_.after(kTick, [this, &process] { serve_each_tick(process); });
  }

  // As PserverThread does.
  void serve(Process& process) {
    if (process.has_ended || timeline_.now() < process.busy_until) return;
    PserverProcess& pserver = *process.pserver;
    if (setup_->spills && dice_.chance(0.05)) spill()->make_room(spill()->limit());
    // A colocated pserver has no error of its own to show once its trainer has failed.
    const std::string mates_error = process.mate != nullptr ? process.mate->ending.error : "";
    if (!mates_error.empty() && !process.mate->node.is_up())
      pserver.stop("has ended: " + mates_error);
    while (!pserver.ended()) {
      std::optional<LinkEvent> event = process.node.next(0);
      // A backup that lags has more to replay when it takes over.
      const bool catches_up = !event && pserver.is_behind() && dice_.chance(0.9);
      if (event) pserver.handle(std::move(*event));
      if (catches_up) pserver.catch_up();
      pserver.tick();
      if (!event && !catches_up) break;
    }
    if (pserver.ended()) end(process, mates_error.empty() ? pserver.failure() : mates_error);
  }

  void start_trainer(Process& process) {
    Timeline::Strand& strand = timeline_.spawn([this, &process] {
      try {
        take_part(process);
        end(process, "");
      } catch (const std::exception& error) {
        end(process, error.what());
      }
    });
    process.node.on_event = [this, &strand] { timeline_.wake(strand); };
  }

  void take_part(Process& process) {
    SessionOptions options{
        .rendezvous = machine_of({false, 0}),
        .rank = process.ending.role.number,
        .trainers = workload_->trainers(),
        .limits = kLimits,
        .views = setup_->views,
        .copies = setup_->copies,
        .places = setup_->places,
        .incarnation = hash_bytes(process.node.machine(), setup_->seed + processes_.size()),
        .colocated = setup_->colocated,
        .is_replaced = !setup_->colocated,
        .single_threaded = true};
    for (int pserver = 0; pserver < setup_->pservers && !setup_->has_rendezvous; ++pserver) {
      options.pservers.push_back(machine_of({false, pserver}));
    }
    const auto job = std::make_shared<Job>(process.node, options);
    std::optional<Trainer> opened;
    try {
      Trainer& trainer =
          opened.emplace(workload_->plan(job->session().pservers()), setup_->options, job);
      train(process, trainer);
      process.stage = Process::kTrained;
      process.ending.weights = workload_->read(trainer);
      process.ending.samples = trainer.samples();
      process.ending.failovers = trainer.stats().failovers;
      process.ending.steps = trainer.stats().steps;
    } catch (const std::exception& error) {
      opened ? opened->abort(error.what()) : job->abort(error.what());
      throw;
    }
    opened->close();
    job->leave();
  }

  // What a user's script does.
  void train(Process& process, Trainer& trainer) {
    const auto read_slowly = [&] {
      process.stage = std::max(process.stage, Process::kTraining);
      if (dice_.chance(0.3)) timeline_.sleep(dice_.between(0, 4 * setup_->usual_delay));
      if (setup_->longest_read > 0) timeline_.sleep(dice_.between(0, setup_->longest_read));
      while (!process.has_ended && timeline_.now() < process.busy_until) timeline_.sleep(1);
      if (process.reader_breaks) fail("the reader of {} broke", process.ending.role.name());
      if (std::exchange(process.pauses, false)) trainer.stop();
      if (process.drains) trainer.preempt();
    };
    Batches batches(*workload_, read_slowly);
    Batches held_out(*workload_, read_slowly);
    TrainOptions options{.report_seconds = 0};
    if (workload_->has_callback) {
      options.on_event = [&](const Event& event) {
        if (workload_->is_sync() && event.step % 3 == 0) trainer.evaluate(held_out);
      };
    }
    if (workload_->steps_by_hand) {
      batches.start({.rank = trainer.rank()});
      while (std::optional<Feed> feed = batches.next()) trainer.step(std::move(*feed));
    } else {
      options.until_epoch = workload_->epochs;
      do {
        if (workload_->calls_often) options.max_steps = trainer.steps() + 2;
      } while (trainer.train(batches, options).stopped);
    }
    if (workload_->evaluates) trainer.evaluate(held_out);
  }

  [[nodiscard]] bool is_in_training() const {
    const auto count = [&](Process::Stage stage) {
      return std::ranges::count(processes_, stage, &Process::stage);
    };
    return count(Process::kTraining) >= workload_->trainers() && count(Process::kTrained) == 0;
  }

  // As `cleave resize` would, which gives up if that pserver is not the one to ask.
  void resize(const std::string& address) {
    Node& node = askers_.emplace_back(fabric_, "asker", kLimits.dead);
    Message request;
    request.as_request().mutable_resize()->set_pservers(dice_.from(1, setup_->pservers));
    const Link link = node.connect(address);
    node.send(link, std::move(request));
    node.close(link);
    node.exit();
  }

  void note_strike(const Fault& fault) {
    Strike& strike = history_.strikes.emplace_back(Strike{fault, is_in_training(), has_pushed_});
    const std::optional<wire::View> view = view_ ? latest_view(*view_) : std::nullopt;
    if (!view) return;
    strike.met_a_move = std::ranges::any_of(view->places(), &wire::View::Place::has_joining);
    const auto has_begun = [](const Process& one) { return one.stage != Process::kStarting; };
    strike.was_whole =
        std::ranges::count_if(processes_, has_begun) >= workload_->trainers() &&
        (fault.kind == Fault::kError && view->copies() == 1
             ? std::ranges::count(view->processes(), false, &wire::View::Process::draining) > 1
             : view->copies() > 1 &&
                   std::ranges::all_of(view->places(), &wire::View::Place::has_backup)) &&
        std::ranges::none_of(processes_, [&](const Process& process) {
          return timeline_.now() < process.amiss_until &&
                 std::ranges::count(view->processes(), process.node.machine(),
                                    &wire::View::Process::address) > 0;
        });
  }

  void strike(const Fault& fault) {
    const auto victim = std::ranges::find_if(processes_, [&](const Process& process) {
      return process.ending.role == fault.victim && process.node.is_up();
    });
    if (victim == processes_.end()) return;
    const std::string machine = victim->node.machine();
    note(machine, fmt::format("<== {} ({:.2f} s)", kFaultNames.at(fault.kind), fault.duration));
    note_strike(fault);
    if (fault.is_harmful() && victim->pserver)
      victim->amiss_until = timeline_.now() + fault.duration + (2 * kLimits.dead);
    switch (fault.kind) {
      case Fault::kReset:
        fabric_.reset_any();
        break;
      case Fault::kSilentConnection:
        fabric_.silence_any();
        break;
      case Fault::kShortCut:
      case Fault::kLongCut:
        fabric_.cut(machine, fault.far_end ? machine_of(*fault.far_end) : "", fault.duration);
        break;
      case Fault::kFreeze:
        victim->node.freeze(fault.duration);
        [[fallthrough]];
      case Fault::kSlowness:
      case Fault::kHang:
        victim->busy_until = std::max(victim->busy_until, timeline_.now() + fault.duration);
        break;
      case Fault::kSpare:
        if (const Role spare{false, setup_->pservers + spares_}; view_ && is_in_training()) {
          ++spares_;
          start(spare, machine_of(spare)).ending.is_restart = true;
        }
        break;
      case Fault::kResize:
        if (view_ && is_in_training()) resize(machine);
        break;
      case Fault::kPause:
        victim->pauses = true;
        break;
      case Fault::kDrain:
        victim->drains = true;
        victim->restart = fault.restart;
        break;
      case Fault::kError:
        victim->reader_breaks = true;
        if (victim->pserver) victim->pserver->stop("was told to stop");
        victim->restart = fault.restart;
        break;
      case Fault::kPowerCut:
        fabric_.cut(machine, "", fault.restart && victim->pserver ? *fault.restart : kEndOfTime);
        [[fallthrough]];
      default:
        if (fault.restart && !(victim->has_ended && victim->restart))
          restart(*victim, *fault.restart);
        kill(*victim);
        if (victim->mate != nullptr) kill(*victim->mate);
    }
  }

  const Workload* workload_;
  const Setup* setup_;
  std::string* trace_;
  Dice dice_;
  Timeline timeline_;
  Fabric fabric_;
  std::list<Process> processes_;
  std::optional<wire::View> view_;  // the first that was sent
  bool has_pushed_ = false;
  int spares_ = 0;
  std::list<Node> askers_;
  History history_;
};

}  // namespace

std::string Role::name() const {
  return fmt::format("{} {}", is_trainer ? "trainer" : "pserver", number);
}

History run_attempt(const Workload& workload, const Setup& setup, std::string* trace) {
  return Attempt(workload, setup, trace).run();
}

}  // namespace cleave::sim
