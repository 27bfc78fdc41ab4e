// cleave-pserver: what `cleave pserver` does, for hosts with no Python.
#include "engine/pserver.h"

#include <CLI/CLI.hpp>
#include <atomic>
#include <csignal>

#include "framework/base/error.h"
#include "framework/base/thread_pool.h"
#include "framework/runtime/interrupt.h"
#include "rpc/transport/address.h"

namespace {

std::atomic<bool> interrupted = false;

// Gives what is wrong with it, as CLI11 expects.
std::string check_address(const std::string& text) try {
  std::ignore = cleave::Address::parse(text);
  return {};
} catch (const cleave::Error& error) {
  return error.what();
}

void stop_on_signals() {
  for (const int number : {SIGINT, SIGTERM}) std::signal(number, [](int) { interrupted = true; });
  cleave::set_interrupt_check([] {
    if (interrupted) cleave::fail("interrupted");
  });
}

}  // namespace

int main(int argc, char** argv) {
  cleave::ServeOptions options;
  CLI::App app("Serves one job's parameters, until its trainers have left.", "cleave-pserver");
  app.set_version_flag("--version", "cleave " CLEAVE_VERSION);
  app.add_option("--listen", options.listen,
                 "host:port; by default what suits the rendezvous, or else 127.0.0.1:0")
      ->check(check_address);
  app.add_option("--storage", options.storage, "read and write checkpoints only in this folder");
  app.add_option("--memory-limit", options.memory_limit, "for the tables, such as 16G")
      ->transform(CLI::AsSizeValue(false))
      ->check(CLI::PositiveNumber);
  app.add_option("--spill", options.spill, "keep the rows beyond --memory-limit in this folder");
  app.add_option("--threads", options.threads, "default: its share of the cores")
      ->check(CLI::Range(1, cleave::ThreadPool::kMostThreads));
  app.add_option("--rendezvous", options.rendezvous, "the address of pserver 0")
      ->check(check_address);
  const CLI::Option* index =
      app.add_option("--index", options.index, "this pserver's, for a rendezvous (default: 0)");
  app.add_flag("--spare", options.spare, "join a running job, unless --index is below --pservers");
  app.add_option("--pservers", options.pservers, "in all, for a rendezvous (default: 1)");
  app.callback([&] {
    if (options.spare && index->empty()) options.index = options.pservers;
    if (options.index < 0 || (options.index >= options.pservers && !options.spare)) {
      throw CLI::ValidationError("--index", "must be from 0 and below --pservers");
    }
    if (options.index > 0 && options.rendezvous.empty()) throw CLI::RequiredError("--rendezvous");
  });
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  options.on_listening = [](const std::string& address) {
    fmt::print("{}\n", address);
    std::fflush(stdout);
  };
  stop_on_signals();
  try {
    cleave::serve(options);
  } catch (const std::exception& error) {
    const std::string role =
        options.rendezvous.empty() ? "" : fmt::format("pserver {} stops: ", options.index);
    fmt::print(stderr, "cleave-pserver: {}{}\n", role, error.what());
    return 1;
  }
}
