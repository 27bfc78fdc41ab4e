#include "formats/kafka.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>
#include <librdkafka/rdkafka.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <thread>
#include <tuple>
#include <utility>

#include "formats/text.h"
#include "framework/base/error.h"
#include "framework/base/file.h"
#include "framework/base/log.h"
#include "framework/base/owned.h"
#include "framework/runtime/interrupt.h"

namespace cleave::data {
namespace {

constexpr int kBrokerRequestMs = 1000;
constexpr std::chrono::seconds kFirstAnswerWithin(10);
constexpr std::chrono::seconds kAskBrokersEvery(5);
constexpr std::chrono::seconds kWarnOfBrokersEvery(30);
constexpr size_t kMostSettingsBytes = size_t{1} << 20U;

using KafkaSettings = Owned<rd_kafka_conf_t, rd_kafka_conf_destroy>;
using KafkaComplaint = std::array<char, 512>;

void set_option(const KafkaSettings& settings, const std::string& name, const std::string& value) {
  KafkaComplaint complaint{};
  if (rd_kafka_conf_set(settings.get(), name.c_str(), value.c_str(), complaint.data(),
                        complaint.size()) != RD_KAFKA_CONF_OK) {
    throw Error(complaint.data());
  }
}

void set_users_options(const KafkaSettings& settings) {
  const char* path = std::getenv("CLEAVE_KAFKA_CONFIG");
  if (path == nullptr || *path == '\0') return;
  const std::string text = read_file(path, kMostSettingsBytes);
  const auto stripped = [](absl::string_view part) {
    return std::string(absl::StripAsciiWhitespace(part));
  };
  for (int number = 0; const absl::string_view part : absl::StrSplit(text, '\n')) {
    ++number;
    const std::string line = stripped(part);
    if (line.empty() || line.starts_with('#')) continue;
    const size_t sign = line.find('=');
    if (sign == kNone) fail("{}, line {} (CLEAVE_KAFKA_CONFIG): expected name=value", path, number);
    try {
      set_option(settings, stripped(line.substr(0, sign)), stripped(line.substr(sign + 1)));
    } catch (const Error&) {
      // librdkafka's words quote the line, any part of which may be a secret.
      fail("{}, line {} (CLEAVE_KAFKA_CONFIG): librdkafka does not take this name or value", path,
           number);
    }
  }
}

KafkaSettings settings_for(const TopicAddress& address) {
  KafkaSettings settings(rd_kafka_conf_new());
  set_option(settings, "client.id", "cleave");
  set_option(settings, "check.crcs", "true");
  set_option(settings, "fetch.wait.max.ms", "100");
  set_option(settings, "reconnect.backoff.max.ms", "1000");
  set_users_options(settings);
  // Exactly-once training depends on these, so the user's file has no say in them.
  set_option(settings, "bootstrap.servers", address.brokers);
  set_option(settings, "auto.commit.enable", "false");
  set_option(settings, "auto.offset.reset", "error");
  set_option(settings, "enable.partition.eof", "false");
  return settings;
}

}  // namespace

TopicAddress::TopicAddress(const std::string& url) : url(url) {
  const std::string rest = url.substr(url.find("//") + 2);
  const size_t slash = rest.find('/');
  brokers = rest.substr(0, slash);
  if (slash != kNone) topic = rest.substr(slash + 1);
  const auto is_allowed = [](char c) {
    return absl::ascii_isalnum(c) || c == '.' || c == '_' || c == '-';
  };
  if (rest.find('@') != kNone) {
    fail("a kafka:// address takes no user or password: put those in CLEAVE_KAFKA_CONFIG's file");
  }
  if (brokers.empty() || topic.empty() || !std::ranges::all_of(topic, is_allowed)) {
    fail("expected kafka://HOST:PORT/TOPIC, got {}", url);
  }
}

// The members are released from last to first, as librdkafka requires.
struct TopicConsumer::Client {
  explicit Client(const TopicAddress& address) {
    KafkaSettings settings = settings_for(address);
    rd_kafka_conf_set_opaque(settings.get(), this);
    rd_kafka_conf_set_log_cb(settings.get(),
                             [](const rd_kafka_t*, int, const char*, const char*) {});
    rd_kafka_conf_set_error_cb(settings.get(),
                               [](rd_kafka_t*, int code, const char* text, void* own) {
                                 // That only sums up the errors before it, which say why.
                                 if (code != RD_KAFKA_RESP_ERR__ALL_BROKERS_DOWN)
                                   static_cast<Client*>(own)->last_error = text;
                               });
    KafkaComplaint complaint{};
    handle.reset(
        rd_kafka_new(RD_KAFKA_CONSUMER, settings.get(), complaint.data(), complaint.size()));
    if (!handle) fail("cannot read {}: {}", address.url, complaint.data());
    std::ignore = settings.release();  // the handle owns them
    topic.reset(rd_kafka_topic_new(handle.get(), address.topic.c_str(), nullptr));
    if (!topic) fail("cannot read {}: {}", address.url, rd_kafka_err2str(rd_kafka_last_error()));
    queue.reset(rd_kafka_queue_new(handle.get()));
  }

  std::string last_error;
  Owned<rd_kafka_t, rd_kafka_destroy> handle;
  Owned<rd_kafka_topic_t, rd_kafka_topic_destroy> topic;
  Owned<rd_kafka_queue_t, rd_kafka_queue_destroy> queue;
  Owned<rd_kafka_message_t, rd_kafka_message_destroy> message;
};

TopicConsumer::TopicConsumer(TopicAddress address, const std::stop_token& stop)
    : address_(std::move(address)), client_(std::make_unique<Client>(address_)) {
  while (!count_partitions()) {
    if (stop.stop_requested() || Clock::now() > answered_at_ + kFirstAnswerWithin) {
      fail("cannot read {}: no broker has answered in {} s ({})", address_.url,
           kFirstAnswerWithin.count(), client_->last_error);
    }
    check_interrupt();
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
  if (char* id = rd_kafka_clusterid(client_->handle.get(), kBrokerRequestMs)) {
    cluster_id_ = id;
    rd_kafka_mem_free(client_->handle.get(), id);
  }
}

TopicConsumer::~TopicConsumer() {
  client_->message.reset();
  for (const auto& [partition, offset] : next_offsets_) {
    rd_kafka_consume_stop(client_->topic.get(), partition);
  }
}

bool TopicConsumer::count_partitions() {
  const rd_kafka_metadata_t* answer = nullptr;
  rd_kafka_resp_err_t error =
      rd_kafka_metadata(client_->handle.get(), 0, client_->topic.get(), &answer, kBrokerRequestMs);
  const Owned<const rd_kafka_metadata_t, rd_kafka_metadata_destroy> held(answer);
  asked_at_ = Clock::now();
  rd_kafka_poll(client_->handle.get(), 0);
  if (error == RD_KAFKA_RESP_ERR_NO_ERROR && answer->topic_cnt == 1) error = answer->topics->err;
  // Later on, a broker that has just started may say that it knows no such topic.
  if (error == RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED ||
      (error == RD_KAFKA_RESP_ERR_UNKNOWN_TOPIC_OR_PART && partitions_ == 0)) {
    fail("cannot read {}: {}", address_.url, rd_kafka_err2str(error));
  }
  if (error != RD_KAFKA_RESP_ERR_NO_ERROR || answer->topic_cnt != 1) {
    if (client_->last_error.empty()) client_->last_error = rd_kafka_err2str(error);
    return false;
  }
  partitions_ = std::max(partitions_, answer->topics->partition_cnt);
  answered_at_ = asked_at_;
  client_->last_error.clear();
  return true;
}

// An idle topic and a broker that is away look alike, unless one asks.
void TopicConsumer::watch_brokers() {
  if (Clock::now() < asked_at_ + kAskBrokersEvery) return;
  if (count_partitions()) {
    if (std::exchange(warned_at_, std::nullopt)) {
      log_line(LogLevel::kInfo, address_.url + " can be reached again");
    }
  } else if (!warned_at_ || asked_at_ > *warned_at_ + kWarnOfBrokersEvery) {
    warned_at_ = asked_at_;
    log_line(
        LogLevel::kWarning,
        fmt::format("{} has been out of reach for {:.0f} s ({}). Training waits for it",
                    address_.url, std::chrono::duration<double>(asked_at_ - answered_at_).count(),
                    client_->last_error));
  }
}

void TopicConsumer::read_from(int partition, std::optional<int64_t> offset) {
  if (next_offsets_.erase(partition) > 0) rd_kafka_consume_stop(client_->topic.get(), partition);
  const int64_t first = offset.value_or(RD_KAFKA_OFFSET_BEGINNING);
  if (rd_kafka_consume_start_queue(client_->topic.get(), partition, first, client_->queue.get()) !=
      0) {
    fail("cannot read {}, partition {}: {}", address_.url, partition,
         rd_kafka_err2str(rd_kafka_last_error()));
  }
  next_offsets_[partition] = first;
}

// After a broker has said that the partition lacks the offset.
void TopicConsumer::recover(int partition) {
  const int64_t wanted = next_offsets_.at(partition);
  int64_t oldest = 0;
  int64_t end = 0;
  const bool is_known =
      wanted >= 0 && rd_kafka_query_watermark_offsets(client_->handle.get(), address_.topic.c_str(),
                                                      partition, &oldest, &end, kBrokerRequestMs) ==
                         RD_KAFKA_RESP_ERR_NO_ERROR;
  if (is_known && wanted > end) {
    fail(
        "{}, partition {} ends at offset {}, but training has come to {}: the topic has lost "
        "messages, or was made anew. To train on it as new data, start another run from this one",
        address_.url, partition, end, wanted);
  }
  if (is_known && wanted < oldest) {
    log_line(LogLevel::kWarning,
             fmt::format("{}, partition {}: the broker has deleted offsets {} to {}, which were "
                         "not trained on. Training goes on with the oldest message that is left",
                         address_.url, partition, wanted, oldest - 1));
  }
  read_from(partition, is_known ? std::max(wanted, oldest) : wanted);
}

bool TopicConsumer::next(Message& message, std::chrono::milliseconds patience) {
  watch_brokers();
  client_->message.reset(
      rd_kafka_consume_queue(client_->queue.get(), static_cast<int>(patience.count())));
  const rd_kafka_message_t* got = client_->message.get();
  if (got == nullptr) return false;
  if (got->err == RD_KAFKA_RESP_ERR__AUTO_OFFSET_RESET) {
    recover(got->partition);
    return false;
  }
  // librdkafka retries by itself whatever can pass, and does not hand that on.
  if (got->err != RD_KAFKA_RESP_ERR_NO_ERROR) {
    fail("cannot read {}, partition {}: {}", address_.url, got->partition,
         rd_kafka_message_errstr(got));
  }
  next_offsets_[got->partition] = got->offset + 1;
  message = {got->partition, got->offset, {static_cast<const char*>(got->payload), got->len}};
  return true;
}

}  // namespace cleave::data
