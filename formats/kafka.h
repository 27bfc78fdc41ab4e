#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>

namespace cleave::data {

// kafka://BROKERS/TOPIC
struct TopicAddress {
  static bool is_one(std::string_view path) { return path.starts_with("kafka://"); }
  // Throws if it is malformed.
  explicit TopicAddress(const std::string& url);

  std::string url;
  std::string brokers;  // host:port, with commas between several
  std::string topic;
};

// Reads a topic's partitions from given offsets. It is in no consumer group and commits nothing,
// since a checkpoint alone knows what has been trained on. One thread at a time can use it.
//
// CLEAVE_KAFKA_CONFIG names a file of librdkafka's settings, such as those for TLS and SASL.
class TopicConsumer {
 public:
  struct Message {
    int partition = 0;
    int64_t offset = 0;
    std::string_view value;  // it lasts until the next call
  };

  // Throws if no broker answers within some seconds, or if there is no such topic. A stop ends that
  // wait with an error too.
  TopicConsumer(TopicAddress address, const std::stop_token& stop);
  TopicConsumer(const TopicConsumer&) = delete;
  TopicConsumer& operator=(const TopicConsumer&) = delete;
  ~TopicConsumer();

  [[nodiscard]] const std::string& cluster_id() const { return cluster_id_; }
  // Their number can grow. `next` asks the brokers for it now and then.
  [[nodiscard]] int partitions() const { return partitions_; }
  // With no offset, from the oldest message that the topic has.
  void read_from(int partition, std::optional<int64_t> offset);
  // False if none has come within that time. It waits for brokers that are away, and says so.
  bool next(Message& message, std::chrono::milliseconds patience);

 private:
  using Clock = std::chrono::steady_clock;
  struct Client;

  // False if no broker has answered.
  bool count_partitions();
  void watch_brokers();
  void recover(int partition);

  TopicAddress address_;
  std::unique_ptr<Client> client_;
  std::string cluster_id_;
  int partitions_ = 0;
  std::map<int, int64_t> next_offsets_;  // of the partitions that are being read
  Clock::time_point answered_at_ = Clock::now();
  Clock::time_point asked_at_ = answered_at_;
  std::optional<Clock::time_point> warned_at_;  // since the last answer
};

}  // namespace cleave::data
