#include "rpc/transport/address.h"

#include <arpa/inet.h>
#include <netdb.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <chrono>
#include <climits>
#include <memory>
#include <system_error>
#include <thread>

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

Address numeric(const sockaddr* address, socklen_t length) {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{'0'};
  getnameinfo(address, length, host.data(), host.size(), port.data(), port.size(),
              NI_NUMERICHOST | NI_NUMERICSERV);
  return {host.data(), std::stoi(port.data())};
}

// The address that the socket itself has.
Address own_address(const Socket& socket) {
  sockaddr_storage storage{};
  auto* own = reinterpret_cast<sockaddr*>(&storage);
  socklen_t length = sizeof storage;
  getsockname(socket.descriptor(), own, &length);
  return numeric(own, length);
}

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
  if (!is_ipv6()) return fmt::format("{}:{}", host, port);
  return fmt::format("[{}]:{}", host, port);
}

bool Address::is_numeric() const {
  in6_addr parsed{};
  return inet_pton(AF_INET, host.c_str(), &parsed) == 1 ||
         inet_pton(AF_INET6, host.c_str(), &parsed) == 1;
}

std::vector<Address> Address::all_resolved() const {
  const AddressList list = look_up(*this);
  std::vector<Address> found;
  for (const addrinfo* each = list.get(); each != nullptr; each = each->ai_next) {
    found.push_back(numeric(each->ai_addr, each->ai_addrlen));
  }
  std::ranges::stable_partition(found, [](const Address& each) { return !each.is_ipv6(); });
  return found;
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
  if (connect(probe.descriptor(), list->ai_addr, list->ai_addrlen) != 0) {
    fail("there is no route to {}: {}", text(), last_error());
  }
  return own_address(probe).host;
}

std::pair<Socket, Address> Address::listen() const {
  Address listening = resolved();
  Address bound = listening;
  if (bound.is_wildcard() && Socket(AF_INET6, SOCK_STREAM).descriptor() >= 0) bound.host = "::";
  const AddressList list = look_up(bound);
  Socket socket(list->ai_family, SOCK_STREAM | SOCK_NONBLOCK);
  socket.set(SOL_SOCKET, SO_REUSEADDR, 1);
  if (bound.is_ipv6()) socket.set(IPPROTO_IPV6, IPV6_V6ONLY, 0);
  if (bind(socket.descriptor(), list->ai_addr, list->ai_addrlen) != 0 ||
      ::listen(socket.descriptor(), SOMAXCONN) != 0) {
    fail("cannot listen on {}: {}", text(), last_error());
  }
  listening.port = own_address(socket).port;
  return {std::move(socket), listening};
}

std::vector<Address> Resolver::poll(const std::string& address) {
  const Address parsed = Address::parse(address);
  if (parsed.is_numeric()) return {parsed};
  auto& lookup = lookups_[address];
  if (!lookup.valid()) {
    // Nothing can interrupt getaddrinfo, so nothing may have to wait for this thread.
    std::packaged_task<std::vector<Address>()> task([parsed] { return parsed.all_resolved(); });
    lookup = task.get_future();
    std::thread(std::move(task)).detach();
  }
  if (lookup.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return {};
  return lookups_.extract(address).mapped().get();
}

}  // namespace cleave
