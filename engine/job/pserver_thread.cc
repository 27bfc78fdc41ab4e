#include "engine/job/pserver_thread.h"

#include <chrono>
#include <list>
#include <thread>

#include "engine/build/all_ops.h"
#include "framework/base/file.h"
#include "framework/base/hash.h"
#include "framework/base/thread_pool.h"
#include "framework/runtime/interrupt.h"
#include "framework/runtime/trace.h"
#include "rpc/copies/pserver_process.h"

namespace cleave {
namespace {

constexpr Seconds kPublishEvery = 0.25;

// An exchange's work goes by its size, which that of a save or a load does not. A thread that does
// not run the pserver makes a large one itself only if it has threads to share it.
bool is_quicker_here(const Message& message) {
  if (!message.header.request().has_exchange()) return false;
  if (parallel_threads() > 1) return true;
  constexpr size_t kMostBytes = size_t{512} << 10U;
  size_t bytes = 0;
  for (const Value& value : message.values) {
    for (const Tensor* part : {&value.data, &value.index}) {
      if (part->defined()) bytes += part->size() * size_of(part->dtype());
    }
  }
  return bytes <= kMostBytes;
}

}  // namespace

PserverThread::PserverThread(std::unique_ptr<RealNetwork> network, PserverOptions options,
                             ThreadPool* pool, const std::string& metrics)
    : pool_(pool),
      publish_(open_metrics(metrics, options)),
      failure_(std::async(std::launch::async, &PserverThread::serve, this, std::move(network),
                          std::move(options))) {}

PserverThread::~PserverThread() {
  stop();
  failure_.wait();
}

std::string PserverThread::serve(std::unique_ptr<RealNetwork> network, PserverOptions options) {
  const ThreadPool::Use use(pool_);
  std::mutex background_mutex;
  std::list<std::future<void>> background;
  options.in_background = [&](std::function<void()> work) {
    const std::scoped_lock lock(background_mutex);
    background.remove_if([](const std::future<void>& one) {
      return one.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
    });
    background.push_back(std::async(std::launch::async, [this, &network, work = std::move(work)] {
      const ThreadPool::Use own_use(pool_);
      work();
      network->wake();
    }));
  };
  PserverProcess pserver(*network, std::move(options), all_ops(), hash_bytes(unique_suffix()));
  network->offer_to([this](LinkEvent& event) {
    if (!event.message || !is_quicker_here(*event.message)) return false;
    const ThreadPool::Use own_use(pool_);
    return try_to_handle(event, true);
  });
  std::unique_lock turn(pserver_mutex_);
  pserver_ = &pserver;
  bool has_just_served = false;
  for (Seconds publish_at = 0; !pserver.ended();) {
    if (publish_ && network->now() >= publish_at) {
      publish_(pserver.figures(), network->traffic());
      publish_at = network->now() + kPublishEvery;
    }
    const bool is_behind = pserver.is_behind();
    turn.unlock();
    std::optional<LinkEvent> event = network->next(is_behind ? 0 : kTick);
    // A trainer that it has just answered may be waiting for this core, and a backup's work can
    // wait.
    if (!event && is_behind && has_just_served) {
      std::this_thread::yield();
      event = network->next(0);
    }
    has_just_served = event.has_value();
    turn.lock();
    if (event) {
      pserver.handle(std::move(*event));
      --queued_;
    } else if (is_behind) {
      pserver.catch_up();
    }
    const std::scoped_lock lock(mutex_);
    if (!stop_reason_.empty()) pserver.stop(stop_reason_);
    pserver.tick();
  }
  pserver_ = nullptr;
  turn.unlock();
  network->offer_to(nullptr);
  // Only a trainer may have told the pserver its number.
  name_in_trace(pserver.name());
  flush_trace();
  if (!pserver.failure().empty()) network->drain(2 * kLinger);
  return pserver.failure();
}

bool PserverThread::try_to_handle(LinkEvent& event, bool is_in_order) {
  const std::unique_lock turn(pserver_mutex_, std::try_to_lock);
  if (!turn || pserver_ == nullptr || (!is_in_order && queued_ != 0)) return false;
  pserver_->handle(std::move(event));
  return true;
}

bool PserverThread::handle_here(Link link, Message& message) {
  if (is_quicker_here(message)) {
    LinkEvent event{link, std::move(message)};
    if (try_to_handle(event, false)) return true;
    message = std::move(*event.message);
  }
  ++queued_;
  return false;
}

void PserverThread::stop(const std::string& reason) {
  const std::scoped_lock lock(mutex_);
  if (stop_reason_.empty()) stop_reason_ = reason;
}

bool PserverThread::wait_at_most(Seconds patience) {
  if (failure_.wait_for(std::chrono::duration<Seconds>(patience)) != std::future_status::ready)
    return false;
  // This joins the thread. One that has used TLS must not end while the process exits: see
  // SocketNetwork::running.
  failure_.wait();
  return true;
}

std::string PserverThread::wait(bool may_drain) {
  while (!wait_at_most(kTick)) {
    try {
      check_interrupt();
    } catch (...) {
      stop();
      // A pserver with copies is drained, and that is no failure.
      if (may_drain && failure_.get().empty()) return {};
      throw;
    }
  }
  return failure_.get();
}

}  // namespace cleave
