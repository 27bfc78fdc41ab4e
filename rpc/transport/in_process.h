#pragma once

#include <functional>
#include <memory>
#include <string>

#include "rpc/transport/real_network.h"

namespace cleave {

// Joins the networks of threads in one process. Messages are handed over, not serialized.
class InProcessHub {
 public:
  // Is offered each message for a peer in this process, and says whether it has taken it.
  using DirectCall = std::function<bool(Link link, Message& message)>;

  InProcessHub();

  // Others can connect to the name from now on. The result may outlive the hub. With a network,
  // which then has all links to other processes, it stands for that.
  std::unique_ptr<RealNetwork> attach(const std::string& name,
                                      std::unique_ptr<RealNetwork> outer = nullptr,
                                      DirectCall direct = {});

 private:
  struct Links;
  class Port;

  std::shared_ptr<Links> links_;
};

}  // namespace cleave
