#pragma once

#include <memory>
#include <string>

#include "rpc/server/figures.h"
#include "rpc/transport/real_network.h"

namespace prometheus {
class Exposer;
}

namespace cleave {

// A pserver's figures at /metrics, for Prometheus. It answers on a thread of its own, so also while
// the pserver is busy.
class MetricsPage {
 public:
  // Takes the first free port from this one on, since several pservers may share a host.
  explicit MetricsPage(const std::string& address);
  MetricsPage(const MetricsPage&) = delete;
  MetricsPage& operator=(const MetricsPage&) = delete;
  ~MetricsPage();

  [[nodiscard]] const std::string& address() const { return address_; }
  void publish(const PserverFigures& figures, Traffic traffic);

 private:
  class Latest;

  std::string address_;
  std::shared_ptr<Latest> latest_;
  std::unique_ptr<prometheus::Exposer> exposer_;
};

}  // namespace cleave
