#include "engine/job/host_thread.h"

#include <chrono>

#include "engine/all_ops.h"
#include "engine/job/metrics_page.h"
#include "framework/runtime/interrupt.h"
#include "framework/runtime/trace.h"
#include "rpc/protocol/host.h"

namespace cleave {
namespace {

constexpr Seconds kPublishEvery = 0.25;

std::unique_ptr<MetricsPage> open_metrics(const std::string& address, const HostOptions& options) {
  if (address.empty()) return nullptr;
  const std::string name = options.name(options.knows_place());
  try {
    auto page = std::make_unique<MetricsPage>(address);
    log_line(fmt::format("{} has its metrics at http://{}/metrics", name, page->address()));
    return page;
  } catch (const Error& error) {
    fail("{} cannot serve metrics (CLEAVE_METRICS): {}", name, error.what());
  }
}

}  // namespace

HostThread::HostThread(std::unique_ptr<RealNetwork> network, HostOptions options,
                       const std::string& metrics)
    : address_(options.address),
      metrics_(open_metrics(metrics, options)),
      thread_([this, network = std::move(network), options = std::move(options)]() mutable {
        serve(*network, std::move(options));
      }) {}

HostThread::~HostThread() {
  stop();
  thread_.join();
}

void HostThread::serve(RealNetwork& network, HostOptions options) {
  Host host(network, std::move(options), all_ops());
  std::unique_lock turn(host_mutex_);
  host_ = &host;
  for (Seconds publish_at = 0; !host.ended();) {
    if (metrics_ && network.now() >= publish_at) {
      metrics_->publish(host.figures(), network.traffic());
      publish_at = network.now() + kPublishEvery;
    }
    turn.unlock();
    std::optional<LinkEvent> event = network.next(kTick);
    turn.lock();
    if (event) {
      host.handle(std::move(*event));
      ++events_;
    }
    const std::scoped_lock lock(mutex_);
    if (!stop_reason_.empty()) host.stop(stop_reason_);
    host.tick();
  }
  host_ = nullptr;
  turn.unlock();
  // Only a trainer may have told the host its number.
  name_in_trace(host.name());
  flush_trace();
  if (!host.failure().empty()) network.drain(2 * RealNetwork::kLinger);
  const std::scoped_lock lock(mutex_);
  failure_ = host.failure();
  changed_.notify_all();
}

bool HostThread::handle_here(Link link, Message& message, int64_t after_events) {
  const std::unique_lock turn(host_mutex_, std::try_to_lock);
  if (!turn || host_ == nullptr || events_ != after_events) return false;
  host_->handle({link, std::move(message)});
  host_->tick();
  return true;
}

void HostThread::stop(const std::string& reason) {
  const std::scoped_lock lock(mutex_);
  if (stop_reason_.empty()) stop_reason_ = reason;
}

void HostThread::wait_at_most(Seconds patience) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, std::chrono::duration<Seconds>(patience),
                    [&] { return failure_.has_value(); });
}

std::string HostThread::wait() {
  while (true) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, std::chrono::duration<Seconds>(kTick),
                      [&] { return failure_.has_value(); });
    if (failure_) return *failure_;
    lock.unlock();
    try {
      check_interrupt();
    } catch (...) {
      stop();
      throw;
    }
  }
}

}  // namespace cleave
