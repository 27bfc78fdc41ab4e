#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <span>
#include <string>

#include "rpc/transport/address.h"
#include "rpc/transport/carrier.h"

namespace cleave {

// Connects processes of one user on one host, through LocalChannels. A listener has an abstract
// Unix socket that is named after its TCP address, and so is seen only within its network
// namespace. After any trouble with such a connection, the two processes go on over gRPC. It has no
// thread: whoever waits for a message reads it. Thread-safe.
class LocalCarrier {
 public:
  // The keys, for TokenProof, must outlive it.
  LocalCarrier(std::span<const std::string> keys, CarrierEvents& events);

  // Does nothing if the name is taken.
  void listen(const Address& bound);
  // Null if nobody on this host listens at one of these addresses.
  std::shared_ptr<Channel> dial(Connection connection, std::span<const Address> addresses);
  [[nodiscard]] bool can_dial(std::span<const Address> addresses);
  // Does what is ready within that time, or until `wake`. Only one thread may wait.
  void poll(Seconds patience, bool waits);
  void wake() const;
  // Breaks all its connections, and takes no more.
  void stop();

 private:
  struct Entry;

  // With the listener's name.
  std::pair<Socket, std::string> connect(std::span<const Address> addresses);
  std::shared_ptr<Entry> make_entry(Socket socket);
  void watch(const std::shared_ptr<Entry>& entry);
  void accept();
  void stop_listening();
  void serve(uint64_t key, uint32_t events);

  std::span<const std::string> keys_;
  CarrierEvents* events_;
  Socket epoll_;
  Socket bell_;

  std::mutex mutex_;
  Socket listener_{-1};
  std::map<uint64_t, std::shared_ptr<Entry>> entries_;
  uint64_t last_key_;
  std::set<std::string> troubled_;  // listeners' names
};

}  // namespace cleave
