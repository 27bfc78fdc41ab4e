#include "rpc/transport/socket_network.h"

#include <openssl/ssl.h>

#include <algorithm>
#include <chrono>
#include <map>
#include <random>
#include <set>
#include <thread>

#include "framework/base/error.h"
#include "framework/base/owning_process.h"
#include "rpc/transport/grpc_carrier.h"
#include "rpc/transport/local_carrier.h"
#include "rpc/transport/token_proof.h"

namespace cleave {
namespace {

// Time in which this process itself stood still must not count against its peers.
constexpr Seconds kLongestStride = 0.25;

std::vector<std::string> keys_of(const NetworkOptions& options) {
  std::vector<std::string> keys{key_of_token(options.token)};
  if (!options.second_token.empty()) keys.push_back(key_of_token(options.second_token));
  return keys;
}

// The one lock covers the links and is never held for I/O, or to encode or decode. A thread of its
// own keeps the heartbeats.
class SocketNetwork final : public RealNetwork, private Wire, private CarrierEvents {
 public:
  explicit SocketNetwork(NetworkOptions options)
      : running_(&running()),
        options_(std::move(options)),
        keys_(keys_of(options_)),
        shares_memory_(options_.shared_memory && !options_.encrypt.value_or(false) &&
                       options_.certificate.empty() && options_.authority.empty()),
        link_manager_(*this, options_.dead, draw_seed(),
                      [this](LinkEvent event) { arrived_.push_back(std::move(event)); }),
        local_(std::make_unique<LocalCarrier>(keys_, static_cast<CarrierEvents&>(*this))) {
    if (options_.grpc) {
      grpc_ = std::make_unique<GrpcCarrier>(options_, keys_, static_cast<CarrierEvents&>(*this),
                                            [this](std::span<const Address> addresses) {
                                              return shares_memory_ && local_->can_dial(addresses);
                                            });
    }
    if (!options_.listen.empty()) listen();
    ticker_ = std::thread([this] { keep_time(); });
    const std::scoped_lock lock(running_->mutex);
    running_->networks.insert(this);
  }
  SocketNetwork(const SocketNetwork&) = delete;
  SocketNetwork& operator=(const SocketNetwork&) = delete;

  ~SocketNetwork() override {
    SocketNetwork::drain(kLinger);
    const std::scoped_lock lock(running_->mutex);
    if (running_->networks.erase(this) > 0) shut_down();
  }

  Link connect(const std::string& address) override {
    Lock lock(mutex_);
    const Link link = link_manager_.connect(address);
    flush(lock);
    return link;
  }
  void send(Link link, Message message) override {
    Lock lock(mutex_);
    link_manager_.send(link, std::move(message));
    flush(lock);
  }
  void send_ahead(Link link, Message values) override {
    Lock lock(mutex_);
    link_manager_.send_ahead(link, std::move(values));
    flush(lock);
  }
  void close(Link link) override {
    Lock lock(mutex_);
    link_manager_.close(link);
    flush(lock);
  }
  LinkHealth health(Link link) override {
    const Lock lock(mutex_);
    return link_manager_.health(link);
  }
  bool drain(Seconds patience) override {
    Lock lock(mutex_);
    for (const Seconds end = now() + patience; !stopping_ && link_manager_.lingers();) {
      if (now() >= end) return false;
      lock.unlock();
      local_->poll(0.001, false);
      lock.lock();
    }
    return true;
  }
  Traffic traffic() override {
    const Lock lock(mutex_);
    return traffic_;
  }
  [[nodiscard]] std::string address() const override { return address_; }

 private:
  using Lock = std::unique_lock<std::mutex>;

  struct Running {
    std::mutex mutex;
    std::set<SocketNetwork*> networks;
    OwningProcess owner;
  };

  // What the link manager has asked of one connection.
  struct Line {
    Connection connection;
    std::string address;               // if this end dials
    std::shared_ptr<Channel> channel;  // null until the address is resolved
    std::vector<Packet> unsent;
    bool hangs_up = false;
    bool is_taken = false;  // by the thread that is doing those things
  };

  // Unless this is the first to use OpenSSL, that frees its state when the process exits, and
  // crashes any thread that then uses it or ends. A handler that is registered later runs earlier.
  // It spares a network with an open link, whose job a static object's destructor may yet leave.
  static Running& running() {
    static Running* const all = [] {
      OPENSSL_init_ssl(OPENSSL_INIT_NO_ATEXIT, nullptr);
      std::ignore = std::atexit([] {
        if (running().owner.is_another()) return;
        const std::scoped_lock lock(running().mutex);
        if (!running().networks.empty()) GrpcCarrier::outlive_the_process();
        std::erase_if(running().networks, std::mem_fn(&SocketNetwork::shut_down_if_unused));
      });
      return new Running;
    }();
    return *all;
  }

  bool shut_down_if_unused() {
    if (const Lock lock(mutex_); link_manager_.has_open_links()) return false;
    shut_down();
    return true;
  }

  // From here on, nothing is sent or received.
  void shut_down() {
    Lock lock(mutex_);
    stopping_ = true;
    auto lines = std::exchange(lines_, {});
    due_.clear();
    lock.unlock();
    has_stopped_.notify_all();
    ticker_.join();
    lines.clear();
    grpc_.reset();
    local_->stop();
  }

  static uint64_t draw_seed() {
    std::random_device device;
    return std::uniform_int_distribution<uint64_t>()(device);
  }

  void listen() {
    std::vector<Socket> sockets;
    auto [socket, bound] = Address::parse(options_.listen).listen();
    if (shares_memory_) local_->listen(bound);
    sockets.push_back(std::move(socket));
    address_ = bound.text();
    try {
      if (!options_.second_listen.empty()) {
        sockets.push_back(Address::parse(options_.second_listen).listen().first);
      }
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it is not free.
    }
    const bool on_loopback = bound.is_loopback() && sockets.size() == 1;
    if (grpc_) grpc_->listen(std::move(sockets), on_loopback);
  }

  Connection add_line(Line line) {
    line.connection = ++last_connection_;
    if (!stopping_) lines_[last_connection_] = std::make_shared<Line>(std::move(line));
    return last_connection_;
  }

  Connection dial(const std::string& address) override { return add_line({.address = address}); }

  void transmit(Connection connection, const Packet& packet) override {
    const auto line = lines_.find(connection);
    if (line == lines_.end()) return;
    line->second->unsent.push_back(packet);
    due_.push_back(line->second);
  }

  void hang_up(Connection connection) override {
    const auto line = lines_.find(connection);
    if (line == lines_.end()) return;
    line->second->hangs_up = true;
    due_.push_back(lines_.extract(line).mapped());
  }

  // Does what the link manager has asked for, except on lines that other threads are serving.
  void flush(Lock& lock) {
    while (!due_.empty()) {
      const std::shared_ptr<Line> line = std::move(due_.back());
      due_.pop_back();
      if (std::exchange(line->is_taken, true)) continue;
      try {
        if (line->channel || open(line, lock)) serve(*line, lock);
      } catch (const std::exception& error) {
        if (!lock) lock.lock();
        hang_up(line->connection);
        link_manager_.on_broken(line->connection, Breakage::kPassing, error.what());
      }
      line->is_taken = false;
    }
  }

  bool open(const std::shared_ptr<Line>& line, Lock& lock) {
    if (line->hangs_up) return false;
    std::vector<Address> addresses = resolver_.poll(line->address);
    if (addresses.empty()) {
      unresolved_.insert(line->connection);
      return false;
    }
    lock.unlock();
    std::shared_ptr<Channel> channel;
    if (shares_memory_) channel = local_->dial(line->connection, addresses);
    if (!channel && !grpc_) fail("nobody on this host listens there");
    if (!channel) channel = grpc_->dial(line->connection, line->address, std::move(addresses));
    lock.lock();
    line->channel = std::move(channel);
    return true;
  }

  void serve(Line& line, Lock& lock) {
    while (!line.unsent.empty()) {
      std::vector<Packet> packets = std::exchange(line.unsent, {});
      lock.unlock();
      int64_t bytes = 0;
      for (const Packet& packet : packets) bytes += line.channel->send(packet);
      packets.clear();
      lock.lock();
      traffic_.sent += bytes;
    }
    if (!line.hangs_up) return;
    lock.unlock();
    line.channel->cancel();
    lock.lock();
  }

  // One thread at a time, so that a link's events keep their order.
  void pass_on(Lock& lock, bool can_work) {
    flush(lock);
    if (std::exchange(is_passing_on_, true)) return;
    while (!arrived_.empty()) {
      LinkEvent event = std::move(arrived_.front());
      arrived_.pop_front();
      lock.unlock();
      can_work ? offer(std::move(event)) : deliver(std::move(event));
      lock.lock();
    }
    is_passing_on_ = false;
  }

  Connection on_accepted(std::shared_ptr<Channel> channel) override {
    const Lock lock(mutex_);
    const Connection connection = add_line({.channel = std::move(channel)});
    link_manager_.on_accepted(connection);
    return connection;
  }

  void on_received(Connection connection, std::span<const Packet> packets, size_t bytes) override {
    const Lock lock(mutex_);
    traffic_.received += static_cast<int64_t>(bytes);
    link_manager_.on_heard(connection);
    for (const Packet& packet : packets) link_manager_.on_packet(connection, packet);
  }

  void pass_on(bool can_work) override {
    Lock lock(mutex_);
    pass_on(lock, can_work);
  }

  void on_broken(Connection connection, Breakage breakage, const std::string& reason) override {
    Lock lock(mutex_);
    lines_.erase(connection);
    link_manager_.on_broken(connection, breakage, reason);
    pass_on(lock, false);
  }

  void await(std::unique_lock<std::mutex>& lock, Seconds patience) override {
    lock.unlock();
    local_->poll(patience, true);
    lock.lock();
  }

  void rouse() override { local_->wake(); }

  void keep_time() {
    Seconds clock = 0;
    Seconds looked_at = now();
    Lock lock(mutex_);
    while (!has_stopped_.wait_for(lock, std::chrono::duration<Seconds>(kTick / 2),
                                  [&] { return stopping_; })) {
      lock.unlock();
      local_->poll(0, false);
      if (grpc_) grpc_->catch_up();
      lock.lock();
      for (const Connection connection : std::exchange(unresolved_, {})) {
        if (const auto line = lines_.find(connection); line != lines_.end())
          due_.push_back(line->second);
      }
      const Seconds stride = now() - looked_at;
      looked_at += stride;
      link_manager_.tick(clock += std::min(stride, kLongestStride));
      pass_on(lock, false);
    }
  }

  Running* running_;  // first, since the others use OpenSSL
  NetworkOptions options_;
  std::vector<std::string> keys_;
  bool shares_memory_;
  std::string address_;

  std::mutex mutex_;
  std::condition_variable has_stopped_;
  LinkManager link_manager_;
  std::deque<LinkEvent> arrived_;
  bool is_passing_on_ = false;
  std::map<Connection, std::shared_ptr<Line>> lines_;
  std::vector<std::shared_ptr<Line>> due_;
  Resolver resolver_;
  std::set<Connection> unresolved_;
  Connection last_connection_ = 0;
  Traffic traffic_;
  bool stopping_ = false;

  std::unique_ptr<LocalCarrier> local_;
  std::unique_ptr<GrpcCarrier> grpc_;
  std::thread ticker_;
};

}  // namespace

std::unique_ptr<RealNetwork> make_socket_network(const NetworkOptions& options) {
  static const OwningProcess first_user;
  if (first_user.is_another()) {
    fail("gRPC cannot be used after a fork: start this process by spawn or exec instead");
  }
  return std::make_unique<SocketNetwork>(options);
}

}  // namespace cleave
