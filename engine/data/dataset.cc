#include "engine/data/dataset.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <stop_token>
#include <thread>
#include <tuple>

#include "engine/data/batch_builder.h"
#include "engine/data/record_reader.h"
#include "engine/data/remainder.h"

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

struct Held {
  Record record;
  std::shared_ptr<Binding> binding;
};

// Puts the next sample of some order in its argument. False at the end, and from then on.
using Draw = std::function<bool(Held&)>;

// The samples that these deals have left of an order.
Draw without(std::span<const Deal> deals, const std::function<Draw()>& open) {
  if (deals.empty()) return open();
  Remainder remainder(deals, [&](int64_t most) {
    const Draw draw = open();
    int64_t count = 0;
    for (Held held; count < most && draw(held);) ++count;
    return count;
  });
  return [remainder, draw = open()](Held& held) mutable {
    while (draw(held)) {
      if (remainder.is_next_left()) return true;
    }
    return false;
  };
}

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

// The records of some sources, through the shuffle buffer.
class Dataset::Samples {
 public:
  Samples(const Dataset& dataset, BatchBuilder& builder, int64_t epoch, int stream, int streams)
      : dataset_(dataset),
        order_(dataset.order_),
        expected_(expected_of(dataset.schema_, dataset.inputs_)),
        builder_(builder),
        random_(order_.seed, epoch) {
    const auto places = order_.places(std::ssize(dataset.sources_), random_);
    for (int64_t i = stream; i < std::ssize(places); i += streams) unopened_.push_back(places[i]);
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

  // Puts the next sample of the order in `current`.
  bool draw(Held& current) {
    if (order_.shuffle_buffer == 0) return read(current);
    while (!filled_) {
      filled_ = std::ssize(buffer_) == order_.shuffle_buffer || buffer_bytes_ > kMostShuffleBytes ||
                !read(current);
      if (filled_) break;
      buffer_bytes_ += current.record.text.size();
      buffer_.push_back(current);
    }
    if (buffer_.empty()) return false;
    if (!read(current)) {
      current = std::move(buffer_.back());
      buffer_.pop_back();
    }
    const size_t place = next_place();
    if (place < buffer_.size()) std::swap(current, buffer_[place]);
    return true;
  }

 private:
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

  const Dataset& dataset_;
  const Order& order_;
  Expected expected_;
  BatchBuilder& builder_;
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
};

// One pass: its samples, into this trainer's batches.
class Dataset::Reader {
 public:
  Reader(const Dataset& dataset, Pass pass)
      : dataset_(dataset),
        order_(dataset.order_),
        pass_(std::move(pass)),
        builder_(dataset.schema_, dataset.inputs_) {}

  std::optional<Batch> next(const std::stop_token& stop = {}) {
    if (!draw_) {
      stop_ = stop;
      draw_ = open_pass();
      if (order_.even_end) fill_queue();
    }
    while (true) {
      const int64_t number = batches_++;
      const int rank = static_cast<int>(number % pass_.world_size);
      const bool wanted = rank == pass_.rank && number / pass_.world_size >= pass_.first_batch;
      if (rank == 0) left_at_step_ = order_.even_end ? queued_ : INT64_MAX;
      const int64_t size = order_.batch_samples(left_at_step_, rank, pass_.world_size);
      if (size == 0 && queued_ > 0) continue;
      int64_t samples = 0;
      int64_t skipped = 0;
      for (; samples < size && take(); ++samples) {
        if (wanted && !parse()) ++skipped;
      }
      if (samples == 0) return std::nullopt;
      if (wanted) return Batch{builder_.finish(), skipped};
    }
  }

 private:
  // One of the `streams` that the files make, or with no shard_files the only one.
  Draw open_stream(int stream, int streams) {
    const auto samples =
        std::make_shared<Samples>(dataset_, builder_, pass_.epoch, stream, streams);
    return [this, samples](Held& held) { return !stop_.stop_requested() && samples->draw(held); };
  }

  // With shard_files, each trainer has a stream of its own as long as their number stays the same.
  // After that, what is left of all the streams is dealt out in batches.
  Draw open_pass() {
    const std::vector<Deal>& deals = pass_.earlier;
    if (!order_.shard_files) return without(deals, [this] { return open_stream(0, 1); });
    const int streams =
        deals.empty() ? pass_.world_size : static_cast<int>(deals[0].batches.size());
    const auto own = std::span(deals.begin(), std::ranges::find_if(deals, [&](const Deal& deal) {
                                 return std::ssize(deal.batches) != streams;
                               }));
    const auto open_rest = [this, own, streams](int stream) {
      std::vector<Deal> alone;
      for (const Deal& deal : own) alone.push_back({deal.batching, {deal.batches[stream]}});
      return without(alone, [&] { return open_stream(stream, streams); });
    };
    if (own.size() == deals.size() && streams == pass_.world_size) {
      pass_.world_size = 1;
      return open_rest(std::exchange(pass_.rank, 0));
    }
    return without(std::span(deals).subspan(own.size()), [&]() -> Draw {
      return [open_rest, streams, stream = 0, draw = open_rest(0)](Held& held) mutable {
        while (!draw(held)) {
          if (stream + 1 == streams) return false;
          draw = open_rest(++stream);
        }
        return true;
      };
    });
  }

  // To see the end coming, two steps' samples wait in a ring.
  void fill_queue() {
    const int64_t wanted = 2 * order_.batch_size * pass_.world_size;
    for (; queued_ < wanted && draw_(current_); ++queued_) queue_.push_back(current_);
  }

  // Draws, through that ring if there is one.
  bool take() {
    if (!order_.even_end) return draw_(current_);
    if (!draw_(current_)) --queued_;
    std::swap(current_, queue_[head_]);
    if (++head_ == queue_.size()) head_ = 0;
    return true;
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
  BatchBuilder builder_;
  std::stop_token stop_;
  Draw draw_;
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
  BatchBuilder builder(schema_, inputs_);
  Samples(*this, builder, 0, 0, 1).open_next();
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

std::string Dataset::describe_columns() const {
  // The schema's JSON is the one complete description of columns.
  Schema used = schema_;
  used.columns.clear();
  std::string text;
  for (const Input& input : inputs_) {
    text += fmt::format(" {} {}", input.name, input.columns.size());
    used.columns.insert(used.columns.end(), input.columns.begin(), input.columns.end());
  }
  return text + fmt::format(" {} {}", used.to_json(), used.read.skip_rows);
}

// A bad line keeps its place in the order when it is skipped, so a job can go on past one.
std::string Dataset::identity() const {
  std::string text = order_.describe() + describe_columns();
  for (const Source& source : sources_) text += fmt::format(" {}", source.fingerprint());
  return fmt::format("{:016x}", hash_bytes(text));
}

std::string Dataset::former_identity() const {
  std::string text = fmt::format("{}{} {}", order_.describe_with_batching(), describe_columns(),
                                 schema_.read.skip_bad_lines);
  for (const Source& source : sources_) {
    text += fmt::format(" {}", source.hash_of_ends ? source.hash_of_ends() : source.fingerprint());
  }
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
