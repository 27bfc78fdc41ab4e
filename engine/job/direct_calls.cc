#include "engine/job/direct_calls.h"

#include <mutex>

#include "rpc/wire/bfloat16.h"

namespace cleave {
namespace {

// An exchange's work goes by its size, which that of a save or a load does not.
bool is_small_exchange(const Message& message) {
  constexpr size_t kMostBytes = size_t{512} << 10U;
  size_t bytes = 0;
  for (const Value& value : message.values) {
    for (const Tensor* part : {&value.data, &value.index}) {
      if (part->defined()) bytes += part->size() * size_of(part->dtype());
    }
  }
  return message.header.request().has_exchange() && bytes <= kMostBytes;
}

class DirectCalls final : public RealNetwork {
 public:
  DirectCalls(std::unique_ptr<RealNetwork> network, PserverThread& pserver)
      : network_(std::move(network)), pserver_(&pserver) {}

  Link connect(const std::string& address) override { return network_->connect(address); }
  void send(Link link, Message message) override {
    const std::scoped_lock lock(mutex_);
    if (!closed_ && is_small_exchange(message)) {
      round_as_on_wire(message);
      if (pserver_->handle_here(link, message, queued_)) return;
    }
    ++queued_;
    network_->send(link, std::move(message));
  }
  void close(Link link) override {
    const std::scoped_lock lock(mutex_);
    closed_ = true;
    network_->close(link);
  }
  LinkHealth health(Link link) override { return network_->health(link); }
  std::optional<LinkEvent> next(Seconds patience) override { return network_->next(patience); }
  [[nodiscard]] std::string address() const override { return network_->address(); }

 private:
  std::unique_ptr<RealNetwork> network_;
  PserverThread* pserver_;
  std::mutex mutex_;
  int64_t queued_ = 0;  // messages that were left to the pserver's thread
  bool closed_ = false;
};

}  // namespace

std::unique_ptr<RealNetwork> add_direct_calls(std::unique_ptr<RealNetwork> network,
                                              PserverThread& pserver) {
  return std::make_unique<DirectCalls>(std::move(network), pserver);
}

}  // namespace cleave
