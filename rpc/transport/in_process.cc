#include "rpc/transport/in_process.h"

#include <map>

#include "rpc/protocol/bfloat16.h"

namespace cleave {

struct InProcessHub::Links {
  std::mutex mutex;
  std::map<std::string, RealNetwork*> ports;
  std::map<Link, std::pair<RealNetwork*, RealNetwork*>> ends;
  Link last = 0;
};

class InProcessHub::Port final : public RealNetwork {
 public:
  Port(std::shared_ptr<Links> links, std::string name)
      : links_(std::move(links)), name_(std::move(name)) {
    const std::scoped_lock lock(links_->mutex);
    links_->ports[name_] = this;
  }
  Port(const Port&) = delete;
  Port& operator=(const Port&) = delete;
  ~Port() override {
    const std::scoped_lock lock(links_->mutex);
    links_->ports.erase(name_);
    for (auto at = links_->ends.begin(); at != links_->ends.end();) cut((at++)->first);
  }

  Link connect(const std::string& address) override {
    const std::scoped_lock lock(links_->mutex);
    links_->ends[++links_->last] = {this, links_->ports.at(address)};
    return links_->last;
  }
  void send(Link link, Message message) override {
    round_as_on_wire(message);
    const std::scoped_lock lock(links_->mutex);
    if (RealNetwork* peer = peer_on(link)) peer->deliver({link, std::move(message)});
  }
  void close(Link link) override {
    const std::scoped_lock lock(links_->mutex);
    cut(link);
  }
  LinkHealth health(Link /*link*/) override { return {.connected = true, .ever_connected = true}; }
  [[nodiscard]] std::string address() const override { return name_; }

 private:
  [[nodiscard]] RealNetwork* peer_on(Link link) const {
    const auto at = links_->ends.find(link);
    if (at == links_->ends.end()) return nullptr;
    const auto [caller, listener] = at->second;
    if (caller == this) return listener;
    return listener == this ? caller : nullptr;
  }

  void cut(Link link) {
    RealNetwork* peer = peer_on(link);
    if (peer == nullptr) return;
    links_->ends.erase(link);
    peer->deliver({.link = link, .reason = "closed the connection"});
  }

  std::shared_ptr<Links> links_;
  std::string name_;
};

InProcessHub::InProcessHub() : links_(std::make_shared<Links>()) {}

std::unique_ptr<RealNetwork> InProcessHub::attach(const std::string& name) {
  return std::make_unique<Port>(links_, name);
}

}  // namespace cleave
