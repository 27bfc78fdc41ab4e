#include "engine/job/metrics_page.h"

#include <prometheus/collectable.h>
#include <prometheus/exposer.h>
#include <prometheus/metric_family.h>

#include <algorithm>
#include <chrono>
#include <mutex>

#include "framework/base/error.h"
#include "rpc/transport/address.h"

namespace cleave {
namespace {

using prometheus::MetricFamily;
using prometheus::MetricType;
using Labels = std::vector<prometheus::ClientMetric::Label>;
using Page = std::vector<MetricFamily>;

// By Prometheus' convention, the name of a counter ends in _total.
void add(Page& page, const std::string& name, const char* help, double value, Labels labels = {}) {
  auto family = std::ranges::find(page, name, &MetricFamily::name);
  if (family == page.end()) {
    const MetricType type = name.ends_with("_total") ? MetricType::Counter : MetricType::Gauge;
    family = page.insert(page.end(), {name, help, type});
  }
  family->metric.push_back({.label = std::move(labels), .counter = {value}, .gauge = {value}});
}

Page page_of(const PserverFigures& figures, Traffic traffic) {
  Page page;
  add(page, "cleave_pserver_info", "Which pserver this is.", 1,
      {{"index", figures.index ? std::to_string(*figures.index) : ""},
       {"address", figures.address}});
  add(page, "cleave_sent_bytes_total", "Bytes sent over gRPC.", traffic.sent);
  add(page, "cleave_received_bytes_total", "Bytes received over gRPC.", traffic.received);
  for (const auto& [state, count] : figures.trainers) {
    add(page, "cleave_trainers", "Trainer processes.", count, {{"state", state}});
  }
  if (const std::optional<ViewFigures>& view = figures.view) {
    add(page, "cleave_view", "The number of the job's view.", view->number);
    add(page, "cleave_pserver_processes", "Those in that view.", view->processes);
    add(page, "cleave_failovers_total", "Processes whose backups took over.", view->failovers);
    add(page, "cleave_unprotected_pservers", "Those that have no backup.", view->unprotected);
    for (const auto& [role, count] : view->copies)
      add(page, "cleave_copies", "Copies in this process.", count, {{"role", role}});
  }
  for (const PlanFigures& plan : figures.plans) {
    Labels labels{{"plan", std::to_string(plan.number)}};
    if (plan.pserver) labels.push_back({"pserver", std::to_string(*plan.pserver)});
    add(page, "cleave_steps_total", "Steps applied.", plan.steps, labels);
    add(page, "cleave_samples_total", "Samples in those steps.", plan.samples, labels);
    add(page, "cleave_saved_step", "The step of the last checkpoint.", plan.saved_step, labels);
    add(page, "cleave_waiting_trainers", "Trainers that wait in a step or a joint call.",
        plan.waiting, labels);
    for (const TableFigures& table : plan.tables) {
      Labels both = labels;
      both.push_back({"table", table.name});
      add(page, "cleave_table_rows", "Rows in this pserver's memory.", table.rows, both);
      add(page, "cleave_table_bytes", "The memory of rows, slots and index.", table.bytes, both);
    }
  }
  return page;
}

class LatestPage : public prometheus::Collectable {
 public:
  void set(Page page, Seconds idle) {
    const std::scoped_lock lock(mutex_);
    page_ = std::move(page);
    idle_ = idle;
    set_at_ = Clock::now();
  }

  Page Collect() const override {
    const std::scoped_lock lock(mutex_);
    Page page = page_;
    add(page, "cleave_idle_seconds", "The time since the job last made progress here.",
        idle_ + std::chrono::duration<Seconds>(Clock::now() - set_at_).count());
    return page;
  }

 private:
  using Clock = std::chrono::steady_clock;

  mutable std::mutex mutex_;
  Page page_;
  Seconds idle_ = 0;
  Clock::time_point set_at_ = Clock::now();
};

// Takes the first free port from this one on, since several pservers may share a host.
std::pair<std::shared_ptr<prometheus::Exposer>, Address> expose(const std::string& address) {
  constexpr int kMostPorts = 256;
  Address bound = Address::parse(address).for_listening().resolved();
  std::ignore = Address{bound.host, 0}.listen();  // throws if no port would do
  for (const int last = std::min(bound.port + kMostPorts - 1, int{UINT16_MAX});; ++bound.port) {
    try {
      const auto exposer = std::make_shared<prometheus::Exposer>(bound.text());
      return {exposer, {bound.host, exposer->GetListeningPorts().at(0)}};
    } catch (const std::runtime_error&) {
      if (bound.port == last) fail("no port from {} to {} is free", address, last);
    }
  }
}

}  // namespace

PublishMetrics open_metrics(const std::string& address, const PserverOptions& options) {
  if (address.empty()) return nullptr;
  const std::string name = options.name(options.knows_place());
  try {
    const auto [exposer, bound] = expose(address);
    const auto latest = std::make_shared<LatestPage>();
    exposer->RegisterCollectable(latest);
    log_line(LogLevel::kInfo,
             fmt::format("{} has its metrics at http://{}/metrics", name, bound.text()));
    return [serving = exposer, latest](const PserverFigures& figures, Traffic traffic) {
      latest->set(page_of(figures, traffic), figures.idle);
    };
  } catch (const Error& error) {
    fail("{} cannot serve metrics (CLEAVE_METRICS): {}", name, error.what());
  }
}

}  // namespace cleave
