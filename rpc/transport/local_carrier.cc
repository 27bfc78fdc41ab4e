#include "rpc/transport/local_carrier.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/un.h>

#include <array>
#include <cmath>
#include <system_error>

#include "framework/base/error.h"
#include "rpc/transport/local_channel.h"

namespace cleave {
namespace {

constexpr uint64_t kBellKey = 0;
constexpr uint64_t kListenerKey = 1;

std::string name_of(const Address& address) {
  return address.is_wildcard() ? fmt::format("cleave/*:{}", address.port)
                               : "cleave/" + address.text();
}

bool is_on_this_host(const Address& address) try {
  return address.is_loopback() || address.own_host_towards() == address.host;
} catch (const Error&) {
  return false;
}

// `call` is bind or connect.
bool at_name(const Socket& socket, const std::string& name, auto call) {
  sockaddr_un address{.sun_family = AF_UNIX};
  const size_t length = name.copy(&address.sun_path[1], sizeof(address.sun_path) - 1);
  return call(socket.descriptor(), reinterpret_cast<const sockaddr*>(&address),
              offsetof(sockaddr_un, sun_path) + 1 + length) == 0;
}

// Any user can take an abstract name.
bool is_of_this_user(const Socket& socket) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  return ::getsockopt(socket.descriptor(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == ::geteuid();
}

void control(const Socket& epoll, int operation, int descriptor, uint64_t key, uint32_t events) {
  epoll_event event{.events = events, .data = {.u64 = key}};
  ::epoll_ctl(epoll.descriptor(), operation, descriptor, &event);
}

}  // namespace

struct LocalCarrier::Entry {
  uint64_t key;
  int descriptor;
  std::shared_ptr<LocalChannel> channel;
  Connection connection = 0;
  std::string dialled;  // the listener's name, if this end dials
  std::mutex reading;
  bool has_ended = false;
};

LocalCarrier::LocalCarrier(std::span<const std::string> keys, CarrierEvents& events)
    : keys_(keys),
      events_(&events),
      epoll_(::epoll_create1(EPOLL_CLOEXEC)),
      bell_(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)),
      last_key_(kListenerKey) {
  if (epoll_.descriptor() < 0 || bell_.descriptor() < 0) {
    fail("cannot wait for messages: {}", std::generic_category().message(errno));
  }
  control(epoll_, EPOLL_CTL_ADD, bell_.descriptor(), kBellKey, EPOLLIN);
}

// A fork may hold copies of the sockets.
void LocalCarrier::stop() {
  const std::scoped_lock lock(mutex_);
  for (const auto& [key, entry] : entries_) entry->channel->cancel();
  stop_listening();
}

void LocalCarrier::stop_listening() {
  control(epoll_, EPOLL_CTL_DEL, listener_.descriptor(), kListenerKey, 0);
  ::shutdown(listener_.descriptor(), SHUT_RDWR);
  listener_ = Socket(-1);
}

void LocalCarrier::listen(const Address& bound) {
  Socket socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK);
  if (!at_name(socket, name_of(bound), ::bind) || ::listen(socket.descriptor(), SOMAXCONN) != 0)
    return;
  const std::scoped_lock lock(mutex_);
  listener_ = std::move(socket);
  control(epoll_, EPOLL_CTL_ADD, listener_.descriptor(), kListenerKey, EPOLLIN);
}

std::pair<Socket, std::string> LocalCarrier::connect(std::span<const Address> addresses) {
  for (const Address& address : addresses) {
    if (!is_on_this_host(address)) continue;
    for (const std::string& name : {name_of(address), name_of({"::", address.port})}) {
      if (const std::scoped_lock lock(mutex_); troubled_.contains(name)) continue;
      Socket socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK);
      if (at_name(socket, name, ::connect) && is_of_this_user(socket))
        return {std::move(socket), name};
    }
  }
  return {Socket(-1), ""};
}

bool LocalCarrier::can_dial(std::span<const Address> addresses) {
  return connect(addresses).first.descriptor() >= 0;
}

std::shared_ptr<LocalCarrier::Entry> LocalCarrier::make_entry(Socket socket) {
  const std::scoped_lock lock(mutex_);
  auto entry = std::make_shared<Entry>();
  entry->key = ++last_key_;
  entry->descriptor = socket.descriptor();
  entry->channel = std::make_shared<LocalChannel>(
      std::move(socket), keys_,
      [this, key = entry->key, descriptor = entry->descriptor](bool awaits) {
        control(epoll_, EPOLL_CTL_MOD, descriptor, key, awaits ? EPOLLIN | EPOLLOUT : EPOLLIN);
      });
  return entry;
}

void LocalCarrier::watch(const std::shared_ptr<Entry>& entry) {
  const std::scoped_lock lock(mutex_);
  entries_[entry->key] = entry;
  control(epoll_, EPOLL_CTL_ADD, entry->descriptor, entry->key, EPOLLIN);
}

std::shared_ptr<Channel> LocalCarrier::dial(Connection connection,
                                            std::span<const Address> addresses) {
  auto [socket, name] = connect(addresses);
  if (socket.descriptor() < 0) return nullptr;
  const std::shared_ptr<Entry> entry = make_entry(std::move(socket));
  entry->connection = connection;
  entry->dialled = name;
  entry->channel->greet();
  watch(entry);
  return entry->channel;
}

void LocalCarrier::accept() {
  while (true) {
    std::unique_lock lock(mutex_);
    Socket socket(
        ::accept4(listener_.descriptor(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (socket.descriptor() < 0) {
      if (errno != EAGAIN && errno != ECONNABORTED) stop_listening();
      return;
    }
    lock.unlock();
    if (!is_of_this_user(socket)) continue;
    const std::shared_ptr<Entry> entry = make_entry(std::move(socket));
    entry->connection = events_->on_accepted(entry->channel);
    watch(entry);
  }
}

void LocalCarrier::serve(uint64_t key, uint32_t events) {
  std::unique_lock lock(mutex_);
  const auto found = entries_.find(key);
  if (found == entries_.end()) return;
  const std::shared_ptr<Entry> entry = found->second;
  lock.unlock();
  if ((events & EPOLLOUT) != 0) entry->channel->write();

  const std::scoped_lock turn(entry->reading);
  if (entry->has_ended) return;
  LocalChannel::Arrivals arrivals;
  bool is_faulty = false;
  try {
    arrivals = entry->channel->read();
  } catch (const std::exception&) {  // Over gRPC, a wrong token or message gets its own words.
    is_faulty = true;
  }
  if (arrivals.bytes > 0) {
    events_->on_received(entry->connection, std::exchange(arrivals.packets, {}), arrivals.bytes);
    events_->pass_on(false);
  }
  entry->has_ended = is_faulty || arrivals.has_ended;
  if (!entry->has_ended) return;
  entry->channel->cancel();
  lock.lock();
  entries_.erase(key);
  control(epoll_, EPOLL_CTL_DEL, entry->descriptor, key, 0);
  if (!entry->dialled.empty() && (is_faulty || !entry->channel->is_proven())) {
    troubled_.insert(entry->dialled);
  } else if (is_faulty && entry->channel->is_proven()) {
    stop_listening();
  }
  lock.unlock();
  events_->on_broken(entry->connection, Breakage::kPassing, "the connection broke");
}

void LocalCarrier::poll(Seconds patience, bool waits) {
  std::array<epoll_event, 256> ready;  // NOLINT(*-member-init)
  const int count = ::epoll_wait(epoll_.descriptor(), ready.data(), ready.size(),
                                 static_cast<int>(std::ceil(1000 * std::min(patience, 60.0))));
  for (const epoll_event& event : std::span(ready).first(std::max(count, 0))) {
    if (event.data.u64 == kListenerKey) {
      accept();
    } else if (event.data.u64 != kBellKey) {
      serve(event.data.u64, event.events);
    } else if (eventfd_t rings = 0; waits) {
      ::eventfd_read(bell_.descriptor(), &rings);
    }
  }
}

void LocalCarrier::wake() const { ::eventfd_write(bell_.descriptor(), 1); }

}  // namespace cleave
