#include "rpc/transport/address.h"

#include <netdb.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <charconv>
#include <climits>
#include <memory>
#include <system_error>

#include "framework/base/error.h"

namespace cleave {
namespace {

using AddressList = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

AddressList look_up(const Address& address) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const std::string port = std::to_string(address.port);
  if (const int status = getaddrinfo(address.host.c_str(), port.c_str(), &hints, &found)) {
    fail("cannot resolve {}: {}", address.text(), gai_strerror(status));
  }
  return {found, freeaddrinfo};
}

std::string numeric_host(const sockaddr* address, socklen_t length) {
  std::array<char, NI_MAXHOST> host{};
  getnameinfo(address, length, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST);
  return host.data();
}

struct Socket {
  Socket(int family, int type) : descriptor(socket(family, type | SOCK_CLOEXEC, 0)) {}
  Socket(const Socket&) = delete;
  Socket& operator=(const Socket&) = delete;
  ~Socket() { close(descriptor); }

  int descriptor;
};

std::string last_error() { return std::generic_category().message(errno); }

}  // namespace

Address Address::parse(const std::string& text) {
  const size_t colon = text.rfind(':');
  Address address{.host = text.substr(0, colon), .port = -1};
  if (colon != std::string::npos) {
    const char* end = text.data() + text.size();
    if (std::from_chars(&text[colon + 1], end, address.port).ptr != end) address.port = -1;
  }
  const bool bracketed = address.host.starts_with('[') && address.host.ends_with(']');
  if (bracketed) address.host = address.host.substr(1, address.host.size() - 2);
  if (address.host.empty() || address.port < 0 || address.port > UINT16_MAX ||
      address.host.find_first_of(bracketed ? " /?#@[]" : " /?#@[]:,") != std::string::npos) {
    fail("an address is host:port, such as 127.0.0.1:7001, not '{}'", text);
  }
  return address;
}

std::string Address::text() const {
  if (host.find(':') == std::string::npos) return fmt::format("{}:{}", host, port);
  return fmt::format("[{}]:{}", host, port);
}

Address Address::resolved() const {
  const AddressList list = look_up(*this);
  const addrinfo* chosen = list.get();
  while (chosen != nullptr && chosen->ai_family != AF_INET) chosen = chosen->ai_next;
  if (chosen == nullptr) chosen = list.get();
  return {numeric_host(chosen->ai_addr, chosen->ai_addrlen), port};
}

bool Address::is_loopback() const { return host.starts_with("127.") || host == "::1"; }

bool Address::is_own_name_on_loopback() const {
  const auto first_label = [](std::string_view name) { return name.substr(0, name.find('.')); };
  std::array<char, HOST_NAME_MAX + 1> own{};
  gethostname(own.data(), HOST_NAME_MAX);
  const std::string_view label = first_label(host);
  return label == first_label(own.data()) && label != "localhost" && resolved().is_loopback();
}

std::string Address::own_host_towards() const {
  const AddressList list = look_up(resolved());
  const Socket probe(list->ai_family, SOCK_DGRAM);
  sockaddr_storage storage{};
  auto* own = reinterpret_cast<sockaddr*>(&storage);
  socklen_t length = sizeof storage;
  if (connect(probe.descriptor, list->ai_addr, list->ai_addrlen) != 0 ||
      getsockname(probe.descriptor, own, &length) != 0) {
    fail("there is no route to {}: {}", text(), last_error());
  }
  return numeric_host(own, length);
}

void Address::check_free() const {
  const AddressList list = look_up(resolved());
  const Socket probe(list->ai_family, SOCK_STREAM);
  const int reuse = 1;
  setsockopt(probe.descriptor, SOL_SOCKET, SO_REUSEADDR, &reuse, sizeof reuse);
  if (bind(probe.descriptor, list->ai_addr, list->ai_addrlen) != 0) {
    fail("cannot listen on {}: {}", text(), last_error());
  }
}

}  // namespace cleave
