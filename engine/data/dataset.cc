#include "engine/data/dataset.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <condition_variable>
#include <deque>
#include <exception>
#include <mutex>
#include <stop_token>
#include <thread>
#include <tuple>

#include "engine/data/batch_builder.h"
#include "engine/data/record_reader.h"

namespace cleave::data {
namespace {

constexpr size_t kMostShuffleBytes = size_t{256} << 20U;
constexpr size_t kCacheLineBytes = 64;
constexpr size_t kBatchesAhead = 4;
constexpr int64_t kRowsForAnEstimate = 50'000;

struct Batch {
  Feed feed;
  int64_t skipped = 0;
};

Expected expected_of(const Schema& schema, const std::vector<Input>& inputs) {
  Expected expected{.columns = schema.names()};
  // A file may lack its label only where nothing reads it.
  for (const Column& label : schema.with_role(ColumnRole::kLabel)) expected.label = label.name;
  for (const Input& input : inputs) {
    if (input.columns[0].role == ColumnRole::kLabel) expected.label.clear();
  }
  return expected;
}

}  // namespace

// One pass: the records of each source, through the shuffle buffer, into this trainer's batches.
class Dataset::Reader {
 public:
  Reader(const Dataset& dataset, const Pass& pass)
      : dataset_(dataset),
        order_(dataset.order_),
        pass_(pass),
        expected_(expected_of(dataset.schema_, dataset.inputs_)),
        builder_(dataset.schema_, dataset.inputs_),
        random_(order_.seed, pass.epoch) {
    const auto places = order_.places(std::ssize(dataset.sources_), random_);
    for (int64_t i = 0; i < std::ssize(places); ++i) {
      if (!order_.shard_files || i % pass.world_size == pass.rank) unopened_.push_back(places[i]);
    }
    if (order_.shard_files) pass_ = {.first_batch = pass.first_batch};
  }

  // Opens sources up to the next one that has any text.
  bool open_next() {
    records_.reset();
    while (!unopened_.empty()) {
      source_ = unopened_.front();
      unopened_.pop_front();
      const Source& source = dataset_.sources_[source_];
      records_.emplace(source, dataset_.schema_.read, expected_);
      place_in_source_ = 0;
      // A file with only a header, or nothing, has no sample to lack a column.
      if (!records_->next(ahead_)) continue;
      has_ahead_ = true;
      binding_ = std::make_shared<Binding>(builder_.bind(source, records_->layout()));
      return true;
    }
    records_.reset();
    return false;
  }

  std::optional<Batch> next(const std::stop_token& stop = {}) {
    if (order_.even_end && batches_ == 0) fill_queue(stop);
    while (true) {
      const int64_t number = batches_++;
      const int rank = static_cast<int>(number % pass_.world_size);
      const bool wanted = rank == pass_.rank && number / pass_.world_size >= pass_.first_batch;
      if (rank == 0) left_at_step_ = order_.even_end ? queued_ : INT64_MAX;
      const int64_t size = order_.batch_samples(left_at_step_, rank, pass_.world_size);
      if (size == 0 && queued_ > 0) continue;
      int64_t samples = 0;
      int64_t skipped = 0;
      for (; samples < size && !stop.stop_requested() && take(); ++samples) {
        if (wanted && !parse()) ++skipped;
      }
      if (samples == 0) return std::nullopt;
      if (wanted) return Batch{builder_.finish(), skipped};
    }
  }

 private:
  struct Held {
    Record record;
    std::shared_ptr<Binding> binding;
  };

  bool read(Held& held) {
    while (has_ahead_ || open_next()) {
      if (held.binding != binding_) held.binding = binding_;
      std::swap(held.record, ahead_);
      const bool included = order_.includes(source_, place_in_source_++);
      has_ahead_ = records_->next(ahead_);
      if (included) return true;
    }
    return false;
  }

  // Puts the next sample of the order in current_.
  bool draw() {
    if (order_.shuffle_buffer == 0) return read(current_);
    while (!filled_) {
      filled_ = std::ssize(buffer_) == order_.shuffle_buffer || buffer_bytes_ > kMostShuffleBytes ||
                !read(current_);
      if (filled_) break;
      buffer_bytes_ += current_.record.text.size();
      buffer_.push_back(current_);
    }
    if (buffer_.empty()) return false;
    if (!read(current_)) {
      current_ = std::move(buffer_.back());
      buffer_.pop_back();
    }
    const size_t place = next_place();
    if (place < buffer_.size()) std::swap(current_, buffer_[place]);
    return true;
  }

  // To see the end coming, two steps' samples wait in a ring.
  void fill_queue(const std::stop_token& stop) {
    const int64_t wanted = 2 * order_.batch_size * pass_.world_size;
    for (; queued_ < wanted && !stop.stop_requested() && draw(); ++queued_)
      queue_.push_back(current_);
  }

  // Like draw, through that ring if there is one.
  bool take() {
    if (!order_.even_end) return draw();
    if (!draw()) --queued_;
    std::swap(current_, queue_[head_]);
    if (++head_ == queue_.size()) head_ = 0;
    return true;
  }

  // A place in the buffer, or the one just past it. The buffer is far larger than the cache, so
  // draws are made two turns early: first the entry is fetched, and then its text.
  size_t next_place() {
    const size_t places = buffer_.size() + 1;
    const size_t place = draws_[0] % places;
    draws_ = {draws_[1], draws_[2], random_.bits()};
    __builtin_prefetch(buffer_.data() + (draws_[2] % places));
    if (const size_t next = draws_[0] % places; next < buffer_.size()) {
      const std::string& text = buffer_[next].record.text;
      for (size_t i = 0; i < text.size(); i += kCacheLineBytes) __builtin_prefetch(&text[i]);
    }
    return place;
  }

  bool parse() {
    try {
      builder_.add(current_.record, *current_.binding);
      return true;
    } catch (const BadLine& error) {
      if (dataset_.schema_.read.skip_bad_lines) return false;
      const std::string_view what = error.what();
      fail("{}{} {} (--skip-bad-lines would skip such lines)",
           place_in(*current_.binding->source, current_.record.line),
           what.starts_with("column") || what.starts_with("field") || what.starts_with("slot")
               ? ","
               : ":",
           what);
    }
  }

  const Dataset& dataset_;
  const Order& order_;
  Pass pass_;
  Expected expected_;
  BatchBuilder builder_;
  Random random_;

  std::deque<int64_t> unopened_;
  int64_t source_ = 0;
  int64_t place_in_source_ = 0;
  std::optional<RecordReader> records_;
  std::shared_ptr<Binding> binding_;
  Record ahead_;
  bool has_ahead_ = false;

  std::vector<Held> buffer_;
  std::array<uint64_t, 3> draws_{random_.bits(), random_.bits(), random_.bits()};
  size_t buffer_bytes_ = 0;
  bool filled_ = false;
  Held current_;
  int64_t batches_ = 0;

  std::vector<Held> queue_;
  size_t head_ = 0;
  int64_t queued_ = 0;
  int64_t left_at_step_ = 0;
};

class Dataset::ReadAhead {
 public:
  explicit ReadAhead(Reader& reader)
      : thread_([this, &reader](const std::stop_token& stop) { run(reader, stop); }) {}

  // A child of fork() has a copy of this object, but not its thread.
  [[nodiscard]] bool inherited() const { return process_ != getpid(); }

  std::optional<Batch> next() {
    if (inherited()) fail("a pass over a dataset cannot go on in a forked process; start it there");
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return !ready_.empty() || ended_; });
    if (ready_.empty()) {
      if (error_) std::rethrow_exception(error_);
      return std::nullopt;
    }
    Batch batch = std::move(ready_.front());
    ready_.pop_front();
    changed_.notify_all();
    return batch;
  }

 private:
  void run(Reader& reader, const std::stop_token& stop) {
    std::exception_ptr error;
    try {
      while (std::optional<Batch> batch = reader.next(stop)) {
        std::unique_lock lock(mutex_);
        if (!changed_.wait(lock, stop, [&] { return ready_.size() < kBatchesAhead; })) break;
        ready_.push_back(std::move(*batch));
        changed_.notify_all();
      }
    } catch (const std::exception&) {
      error = std::current_exception();
    }
    const std::scoped_lock lock(mutex_);
    error_ = error;
    ended_ = true;
    changed_.notify_all();
  }

  pid_t process_ = getpid();
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<Batch> ready_;
  bool ended_ = false;
  std::exception_ptr error_;
  std::jthread thread_;  // last, so that it starts after the rest and is joined before it
};

Dataset::Dataset(Sources sources, Schema schema, std::vector<Input> inputs, const Order& order)
    : sources_(std::move(sources)),
      schema_(std::move(schema)),
      inputs_(std::move(inputs)),
      order_(order) {
  order_.check();
  check(schema_.read);
  Reader(*this, {}).open_next();
}

Dataset::~Dataset() { end_pass(); }

void Dataset::end_pass() {
  if (ahead_ && ahead_->inherited()) {
    // Its locks may be held by a thread that will never run here.
    std::ignore = ahead_.release();
    std::ignore = reader_.release();
  }
  ahead_.reset();
  reader_.reset();
}

void Dataset::start(const Pass& pass) {
  check(pass);
  end_pass();
  skipped_ = 0;
  reader_ = std::make_unique<Reader>(*this, pass);
  if (std::ranges::none_of(sources_, &Source::is_table)) {
    ahead_ = std::make_unique<ReadAhead>(*reader_);
  }
}

std::optional<Feed> Dataset::next() {
  if (!reader_) start({});
  std::optional<Batch> batch = ahead_ ? ahead_->next() : reader_->next();
  if (!batch) return std::nullopt;
  skipped_ += batch->skipped;
  return std::move(batch->feed);
}

std::string Dataset::identity() const {
  // The schema's JSON is the one complete description of columns.
  Schema used = schema_;
  used.columns.clear();
  std::string text = order_.describe();
  for (const Input& input : inputs_) {
    text += fmt::format(" {} {}", input.name, input.columns.size());
    used.columns.insert(used.columns.end(), input.columns.begin(), input.columns.end());
  }
  text += fmt::format(" {} {} {}", used.to_json(), used.read.skip_rows, used.read.skip_bad_lines);
  for (const Source& source : sources_) text += fmt::format(" {}", source.fingerprint());
  return fmt::format("{:016x}", hash_bytes(text));
}

int64_t Dataset::estimated_rows() const {
  double table_rows = 0;
  double stored_bytes = 0;
  double bytes_seen = 0;
  int64_t rows_seen = 0;
  Record record;
  for (const Source& source : sources_) {
    if (source.is_table()) {
      table_rows += source.table_rows;
      continue;
    }
    stored_bytes += source.stored_bytes;
    if (rows_seen == kRowsForAnEstimate) continue;
    RecordReader reader(source, schema_.read, expected_of(schema_, inputs_));
    while (rows_seen < kRowsForAnEstimate && reader.next(record)) ++rows_seen;
    bytes_seen += rows_seen < kRowsForAnEstimate ? source.stored_bytes : reader.stored_bytes_used();
  }
  const double text_rows = bytes_seen > 0 ? rows_seen * stored_bytes / bytes_seen : 0;
  return std::llround((table_rows + text_rows) * order_.share());
}

}  // namespace cleave::data
