#pragma once

#include <memory>
#include <string>

#include "rpc/transport/real_network.h"

namespace cleave {

// Joins the networks of threads in one process. Messages are handed over, not serialized.
class InProcessHub {
 public:
  InProcessHub();

  // Others can connect to the name from now on. The network may outlive the hub.
  std::unique_ptr<RealNetwork> attach(const std::string& name);

 private:
  struct Links;
  class Port;

  std::shared_ptr<Links> links_;
};

}  // namespace cleave
