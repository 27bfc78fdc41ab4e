#include "rpc/transport/in_process.h"

#include <map>

#include "rpc/wire/bfloat16.h"

namespace cleave {

struct InProcessHub::Links {
  static constexpr Link kOuter = Link{1} << 63U;  // other networks' links are below this

  std::mutex mutex;
  std::map<std::string, RealNetwork*> inboxes;
  std::map<Link, std::pair<RealNetwork*, RealNetwork*>> ends;
  Link last = kOuter;
};

class InProcessHub::Port final : public RealNetwork {
 public:
  Port(std::shared_ptr<Links> links, std::string name, std::unique_ptr<RealNetwork> outer,
       DirectCall direct)
      : links_(std::move(links)),
        name_(std::move(name)),
        outer_(std::move(outer)),
        direct_(std::move(direct)) {
    const std::scoped_lock lock(links_->mutex);
    links_->inboxes[name_] = inbox_;
  }
  Port(const Port&) = delete;
  Port& operator=(const Port&) = delete;
  ~Port() override {
    const std::scoped_lock lock(links_->mutex);
    links_->inboxes.erase(name_);
    for (auto at = links_->ends.begin(); at != links_->ends.end();) cut((at++)->first);
  }

  Link connect(const std::string& address) override {
    const std::scoped_lock lock(links_->mutex);
    if (outer_ && !links_->inboxes.contains(address)) return outer_->connect(address);
    links_->ends[++links_->last] = {inbox_, links_->inboxes.at(address)};
    return links_->last;
  }
  void send(Link link, Message message) override {
    if (is_outer(link)) return outer_->send(link, std::move(message));
    round_as_on_wire(message);
    // With no lock held, since the reply comes back through the hub.
    if (direct_ && is_open(link) && direct_(link, message)) return;
    const std::scoped_lock lock(links_->mutex);
    if (RealNetwork* peer = peer_on(link)) peer->deliver({link, std::move(message)});
  }
  void close(Link link) override {
    if (is_outer(link)) return outer_->close(link);
    const std::scoped_lock lock(links_->mutex);
    cut(link);
  }
  LinkHealth health(Link link) override {
    return is_outer(link) ? outer_->health(link)
                          : LinkHealth{.connected = true, .ever_connected = true};
  }
  std::optional<LinkEvent> next(Seconds patience) override {
    return outer_ ? outer_->next(patience) : RealNetwork::next(patience);
  }
  void wake() override { outer_ ? outer_->wake() : RealNetwork::wake(); }
  void offer_to(Handler handler) override {
    if (outer_) outer_->offer_to(std::move(handler));
  }
  [[nodiscard]] std::string address() const override { return outer_ ? outer_->address() : name_; }
  Traffic traffic() override { return outer_ ? outer_->traffic() : Traffic(); }
  bool drain(Seconds patience) override { return !outer_ || outer_->drain(patience); }

 private:
  [[nodiscard]] bool is_outer(Link link) const { return outer_ && link < Links::kOuter; }

  [[nodiscard]] bool is_open(Link link) const {
    const std::scoped_lock lock(links_->mutex);
    return links_->ends.contains(link);
  }

  [[nodiscard]] RealNetwork* peer_on(Link link) const {
    const auto at = links_->ends.find(link);
    if (at == links_->ends.end()) return nullptr;
    const auto [caller, listener] = at->second;
    if (caller == inbox_) return listener;
    return listener == inbox_ ? caller : nullptr;
  }

  void cut(Link link) {
    RealNetwork* peer = peer_on(link);
    if (peer == nullptr) return;
    links_->ends.erase(link);
    peer->deliver({.link = link, .reason = "closed the connection"});
  }

  std::shared_ptr<Links> links_;
  std::string name_;
  std::unique_ptr<RealNetwork> outer_;
  DirectCall direct_;
  RealNetwork* inbox_ = outer_ ? outer_.get() : this;  // has the one queue of events
};

InProcessHub::InProcessHub() : links_(std::make_shared<Links>()) {}

std::unique_ptr<RealNetwork> InProcessHub::attach(const std::string& name,
                                                  std::unique_ptr<RealNetwork> outer,
                                                  DirectCall direct) {
  return std::make_unique<Port>(links_, name, std::move(outer), std::move(direct));
}

}  // namespace cleave
