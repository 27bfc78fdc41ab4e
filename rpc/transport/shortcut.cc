#include "rpc/transport/shortcut.h"

#include <array>
#include <limits>

#include "rpc/protocol/bfloat16.h"

namespace cleave {
namespace {

constexpr Link kShortcut = std::numeric_limits<Link>::max();

struct Ends {
  std::mutex mutex;
  std::array<RealNetwork*, 2> networks{};
  bool open = true;
};

class End final : public RealNetwork {
 public:
  End(std::unique_ptr<RealNetwork> network, std::shared_ptr<Ends> ends, int side,
      std::string near_address)
      : network_(std::move(network)),
        ends_(std::move(ends)),
        side_(side),
        near_address_(std::move(near_address)) {
    ends_->networks.at(side_) = network_.get();
  }
  End(const End&) = delete;
  End& operator=(const End&) = delete;
  ~End() override { End::close(kShortcut); }

  Link connect(const std::string& address) override {
    return address == near_address_ ? kShortcut : network_->connect(address);
  }
  void send(Link link, Message message) override {
    if (link != kShortcut) {
      network_->send(link, std::move(message));
      return;
    }
    round_as_on_wire(message);
    const std::scoped_lock lock(ends_->mutex);
    if (ends_->open) peer().deliver({link, std::move(message)});
  }
  void close(Link link) override {
    if (link != kShortcut) {
      network_->close(link);
      return;
    }
    const std::scoped_lock lock(ends_->mutex);
    if (!std::exchange(ends_->open, false)) return;
    peer().deliver({.link = link, .reason = "closed the connection"});
  }
  LinkHealth health(Link link) override {
    return link == kShortcut ? LinkHealth{.connected = true, .ever_connected = true}
                             : network_->health(link);
  }
  std::optional<LinkEvent> next(Seconds patience) override { return network_->next(patience); }
  [[nodiscard]] std::string address() const override { return network_->address(); }
  Traffic traffic() override { return network_->traffic(); }
  bool drain(Seconds patience) override { return network_->drain(patience); }

 private:
  [[nodiscard]] RealNetwork& peer() const { return *ends_->networks.at(1 - side_); }

  std::unique_ptr<RealNetwork> network_;
  std::shared_ptr<Ends> ends_;
  int side_;
  std::string near_address_;
};

}  // namespace

std::pair<std::unique_ptr<RealNetwork>, std::unique_ptr<RealNetwork>> add_shortcut(
    std::unique_ptr<RealNetwork> caller, std::unique_ptr<RealNetwork> listener,
    const std::string& address) {
  const auto ends = std::make_shared<Ends>();
  return {std::make_unique<End>(std::move(caller), ends, 0, address),
          std::make_unique<End>(std::move(listener), ends, 1, "")};
}

}  // namespace cleave
