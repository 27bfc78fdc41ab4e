#include "rpc/transport/resolver.h"

#include <chrono>
#include <thread>

namespace cleave {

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
