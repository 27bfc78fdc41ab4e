// A Kafka topic as a stream. Each message is one sample, in any format of text.

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <utility>

#include "engine/data/packing.h"
#include "engine/data/stream_reader.h"
#include "formats/kafka.h"
#include "framework/base/hash.h"

namespace cleave::data {
namespace {

std::string_view text_of_message(std::string_view value) {
  return value.substr(0, value.find_last_not_of("\r\n") + 1);
}

// JSON may be spread over several.
std::string as_one_line(std::string_view message) {
  std::string line(message);
  std::ranges::replace_if(line, [](char c) { return c == '\n' || c == '\r'; }, ' ');
  return line;
}

// Partition p belongs to trainer p % trainers.
class TopicStreamReader final : public StreamReader {
 public:
  TopicStreamReader(const Reading& reading, const Pass& pass, const std::stop_token& stop)
      : reading_(reading),
        pass_(pass),
        consumer_(TopicAddress(reading.stream->paths()[0]), stop),
        cluster_(hash_bytes(consumer_.cluster_id())),
        next_partition_(pass.rank) {
    if (const std::optional<char> separator = reading.schema.dialect.separator) {
      header_ = fmt::to_string(fmt::join(reading.schema.fields, std::string(1, *separator)));
    }
  }

  bool next(SampleView& sample) override {
    for (; next_partition_ < consumer_.partitions(); next_partition_ += pass_.world_size) {
      begin(next_partition_);
    }
    for (TopicConsumer::Message message; consumer_.next(message, {});) {
      Partition& partition = *partitions_.at(message.partition);
      offsets_[message.partition] = message.offset + 1;
      const std::string_view text = text_of_message(message.value);
      // A file that is piped into a topic brings its header along.
      if (trim(text).empty() || text == header_) continue;
      const Binding* binding = binding_for(partition, text);
      sample = binding != nullptr
                   ? SampleView{text, {binding, message.offset}}
                   : SampleView{fault_, {&partition.unbound, message.offset, SampleTag::kFault}};
      return true;
    }
    return false;
  }

  StreamStep end_batch() override {
    StreamStep step;
    for (const auto& [number, offset] : std::exchange(offsets_, {})) {
      step.marks[std::to_string(number)] = {.offset = offset, .hash = cluster_};
      step.held.push_back(partitions_.at(number));
    }
    return step;
  }

 private:
  struct Partition {
    explicit Partition(std::string name) : source{.name = std::move(name), .line_name = "offset"} {}

    Source source;
    Binding unbound{source, nullptr, {}};  // for the faults before there is a binding
    // One for each kind of message, so that a stray one does not decide how the others are read.
    std::optional<Binding> json;
    std::optional<Binding> other;
  };

  void begin(int number) {
    const std::string& url = reading_.stream->paths()[0];
    const auto mark = pass_.marks.find(std::to_string(number));
    const bool is_new = mark == pass_.marks.end();
    if (!is_new && mark->second.hash != cluster_) {
      fail(
          "{} is on another Kafka cluster than the topic that the job was trained on, so the saved "
          "offsets do not apply. To train on it as new data, start another run from this one",
          url);
    }
    partitions_[number] = std::make_shared<Partition>(fmt::format("{}, partition {}", url, number));
    consumer_.read_from(number, is_new ? std::nullopt : std::optional(mark->second.offset));
  }

  // Null if no message has made a sample so far.
  const Binding* binding_for(Partition& partition, std::string_view text) {
    const bool is_json = trim(text).starts_with('{');
    std::optional<Binding>& own = is_json ? partition.json : partition.other;
    if (!own) bind(own, partition.source, text);
    if (own) return &*own;
    const std::optional<Binding>& usual = is_json ? partition.other : partition.json;
    return usual ? &*usual : nullptr;
  }

  // The first message that makes a sample gives the layout. Any before it are bad lines.
  void bind(std::optional<Binding>& binding, const Source& source, std::string_view text) {
    ReadOptions options = reading_.schema.read;
    // Saying that there is no header would also say that this is not JSON.
    options.header = trim(text).starts_with('{') ? std::nullopt : std::optional(false);
    const std::string line = as_one_line(text);
    try {
      check_text(line);
      const Record record{line, 1};
      binding.emplace(source, find_layout({}, {&record, 1}, options, reading_.expected),
                      reading_.inputs);
      // Rubbish can pass for a line of some other format.
      Parcel trial;
      trial.add({text, {&*binding}});
      const Parcel packed = pack_text(trial, reading_.encoder);
      if (packed.at(0).tag.form == SampleTag::kFault) fail("{}", packed.at(0).bytes);
    } catch (const Error& error) {
      binding.reset();
      fault_ = error.what();
    }
  }

  const Reading& reading_;
  Pass pass_;
  TopicConsumer consumer_;
  uint64_t cluster_;
  std::string header_;
  int next_partition_;
  std::map<int, std::shared_ptr<Partition>> partitions_;
  std::map<int, int64_t> offsets_;  // that have moved within this batch
  std::string fault_;
};

}  // namespace

std::unique_ptr<StreamReader> read_topic(const Reading& reading, const Pass& pass,
                                         const std::stop_token& stop) {
  return std::make_unique<TopicStreamReader>(reading, pass, stop);
}

FirstEvents::Look look_at_topic(const Stream& stream) {
  constexpr size_t kMostBytes = size_t{32} << 20U;
  constexpr int64_t kMostEvents = 200'000;
  const TopicAddress address(stream.paths()[0]);
  const auto consumer = std::make_shared<TopicConsumer>(address, std::stop_token());
  return [consumer, url = address.url, begun = 0, lines = std::string(),
          count = int64_t{0}](int64_t /*wanted*/) mutable {
    for (; begun < consumer->partitions(); ++begun) consumer->read_from(begun, std::nullopt);
    // A busy topic never falls silent.
    const auto until = std::chrono::steady_clock::now() + std::chrono::seconds(1);
    for (TopicConsumer::Message message; count < kMostEvents && lines.size() < kMostBytes &&
                                         std::chrono::steady_clock::now() < until &&
                                         consumer->next(message, std::chrono::milliseconds(200));) {
      const std::string line = as_one_line(text_of_message(message.value));
      if (trim(line).empty()) continue;
      (lines += line) += '\n';
      ++count;
    }
    return FirstEvents{{text_source(url + " (its first messages)", lines)}, count};
  };
}

}  // namespace cleave::data
