#include "rpc/transport/acceptor.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/eventfd.h>

#include <cerrno>
#include <chrono>
#include <list>

#include "framework/base/error.h"

namespace cleave {
namespace {

using Clock = std::chrono::steady_clock;

constexpr char kTlsHandshakeRecord = 0x16;
constexpr std::chrono::seconds kLongestSilence(30);

// A connection that has sent nothing yet.
struct Arrival {
  Socket socket;
  Clock::time_point deadline;
};

void accept_all(const Socket& listener, std::list<Arrival>& arrivals) {
  while (true) {
    Socket socket(accept4(listener.descriptor(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (socket.descriptor() < 0) break;
    socket.set(IPPROTO_TCP, TCP_NODELAY, 1);
    arrivals.push_back({std::move(socket), Clock::now() + kLongestSilence});
  }
  // With no descriptor left, the listener stays readable.
  if (errno != EAGAIN) std::this_thread::sleep_for(std::chrono::milliseconds(50));
}

}  // namespace

Acceptor::Acceptor(std::vector<Socket> listeners, Handler handler)
    : listeners_(std::move(listeners)),
      handler_(std::move(handler)),
      stop_(eventfd(0, EFD_CLOEXEC)) {
  if (stop_.descriptor() < 0) fail("cannot listen: this process has too many open files");
  thread_ = std::thread([this] { run(); });
}

Acceptor::~Acceptor() {
  eventfd_write(stop_.descriptor(), 1);
  thread_.join();
}

void Acceptor::run() {
  constexpr int kMillisecondsBetweenLooks = 1000;
  std::list<Arrival> arrivals;
  while (true) {
    std::vector<pollfd> watched{{stop_.descriptor(), POLLIN}};
    for (const Socket& listener : listeners_) watched.push_back({listener.descriptor(), POLLIN});
    for (const Arrival& each : arrivals) watched.push_back({each.socket.descriptor(), POLLIN});
    poll(watched.data(), watched.size(), arrivals.empty() ? -1 : kMillisecondsBetweenLooks);
    if (watched[0].revents != 0) return;
    for (const Socket& listener : listeners_) accept_all(listener, arrivals);
    for (auto at = arrivals.begin(); at != arrivals.end();) {
      char first = 0;
      const ssize_t peeked = recv(at->socket.descriptor(), &first, 1, MSG_PEEK);
      const bool may_speak = peeked < 0 && errno == EAGAIN && Clock::now() < at->deadline;
      if (peeked > 0) handler_(std::move(at->socket), first == kTlsHandshakeRecord);
      at = may_speak ? std::next(at) : arrivals.erase(at);
    }
  }
}

}  // namespace cleave
