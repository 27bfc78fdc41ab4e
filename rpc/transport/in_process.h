#pragma once

#include <memory>
#include <string>

#include "rpc/transport/real_network.h"

namespace cleave {

// Joins the networks of threads in one process. Messages are handed over, not serialized.
class InProcessHub {
 public:
  InProcessHub();

  // Others can connect to the name from now on. The result may outlive the hub. With a network,
  // which then has all links to other processes, it stands for that.
  std::unique_ptr<RealNetwork> attach(const std::string& name,
                                      std::unique_ptr<RealNetwork> outer = nullptr);

 private:
  struct Links;
  class Port;

  std::shared_ptr<Links> links_;
};

}  // namespace cleave
