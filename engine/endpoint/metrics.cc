#include "engine/endpoint/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

#include <atomic>

namespace cleave::endpoint {
namespace {

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

}  // namespace

struct Metrics::All {
  template <template <typename> class Builder, typename Metric>
  prometheus::Family<Metric>& family(Builder<Metric> builder, const std::string& name,
                                     const char* help) {
    return builder.Name("cleave_serve_" + name).Help(help).Register(registry);
  }
  prometheus::Counter& counter(const char* name, const char* help) {
    return family(prometheus::BuildCounter(), name, help).Add({});
  }
  prometheus::Gauge& gauge(const char* name, const char* help) {
    return family(prometheus::BuildGauge(), name, help).Add({});
  }

  prometheus::Registry registry;
  prometheus::Family<prometheus::Counter>& requests = family(
      prometheus::BuildCounter(), "requests_total", "Requests, by HTTP's number for their end.");
  prometheus::Counter& rows = counter("rows_total", "Rows that were predicted.");
  prometheus::Histogram& seconds =
      family(prometheus::BuildHistogram(), "prediction_seconds",
             "The time from a request's arrival to its predictions.")
          .Add({}, prometheus::Histogram::BucketBoundaries{1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1,
                                                           0.3, 1, 3});
  prometheus::Gauge& under_way = gauge("requests_under_way", "Those that wait or are computed.");
  prometheus::Gauge& step = gauge("step", "The step of the save that is served.");
  prometheus::Gauge& age = gauge("step_age_seconds", "The time since that save was taken up.");
  prometheus::Counter& refreshes = counter("refreshes_total", "Moves to a newer save.");
  prometheus::Counter& failures = counter("refresh_failures_total", "Tries that failed.");
  std::atomic<Clock::time_point> refreshed = Clock::now();
};

Metrics::Metrics() : all_(std::make_unique<All>()) {}
Metrics::~Metrics() = default;

void Metrics::count_request(Protocol protocol, Status status) {
  all_->requests
      .Add({{"protocol", protocol == Protocol::kHttp ? "http" : "grpc"},
            {"code", std::to_string(static_cast<int>(status))}})
      .Increment();
}

void Metrics::count_prediction(int64_t rows, Clock::time_point start) {
  all_->rows.Increment(rows);
  all_->seconds.Observe(seconds_since(start));
}

void Metrics::count_refresh() {
  all_->refreshes.Increment();
  all_->refreshed = Clock::now();
}

void Metrics::count_failed_refresh() { all_->failures.Increment(); }

std::string Metrics::page(int64_t step, int requests_under_way) {
  all_->step.Set(step);
  all_->age.Set(seconds_since(all_->refreshed));
  all_->under_way.Set(requests_under_way);
  return prometheus::TextSerializer().Serialize(all_->registry.Collect());
}

}  // namespace cleave::endpoint
