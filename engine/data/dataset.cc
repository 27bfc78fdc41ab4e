#include "engine/data/dataset.h"

#include <algorithm>
#include <cmath>
#include <condition_variable>
#include <deque>
#include <future>
#include <mutex>
#include <thread>
#include <tuple>

#include "engine/data/packing.h"
#include "engine/data/stream_dealer.h"
#include "formats/column_names.h"
#include "formats/record_reader.h"
#include "formats/threads.h"
#include "framework/base/log.h"
#include "framework/base/owning_process.h"
#include "framework/runtime/interrupt.h"

namespace cleave::data {
namespace {

constexpr int64_t kRowsForAnEstimate = 50'000;

constexpr size_t kMostUnknownColumns = 1000;

std::string fault_at(const SampleTag& tag, std::string_view fault) {
  const bool names_a_cell =
      fault.starts_with("column") || fault.starts_with("field") || fault.starts_with("slot");
  return fmt::format("{}{} {}", place_in(*tag.binding->source, tag.line), names_a_cell ? "," : ":",
                     fault);
}

// Of the first, the tenth, the hundredth and so on.
void warn_of_bad_line(int64_t number, const std::string& fault) {
  const std::string digits = std::to_string(number);
  if (digits.find_last_not_of('0') > 0 || digits[0] != '1') return;
  log_line(LogLevel::kWarning, fmt::format("{}. Bad lines skipped so far: {}", fault, number));
}

std::unique_ptr<ParcelFiller> dealer_for(const Reading& reading, const Order& order,
                                         const Pass& pass, const std::stop_token& stop) {
  if (reading.stream) return std::make_unique<StreamDealer>(reading, order.batch_size, pass, stop);
  return std::make_unique<Dealer>(reading, order, pass, stop);
}

// A stream's first lines are too few to tell a key that some lack from one that none has.
std::vector<Input> with_gaps(std::vector<Input> inputs) {
  for (Input& input : inputs) {
    for (Column& column : input.columns) column.has_gaps = true;
  }
  return inputs;
}

}  // namespace

// One pass. A thread deals out its samples, and starts another for each parcel to parse it.
class Dataset::ReadAhead {
 public:
  ReadAhead(const Reading& reading, const Order& order, const Pass& pass)
      : builder(reading.inputs),
        is_stream_(reading.stream.has_value()),
        dealer_(dealer_for(reading, order, pass, stop_.get_token())),
        thread_([this, &reading] { run(reading.encoder); }) {}
  ReadAhead(const ReadAhead&) = delete;
  ReadAhead& operator=(const ReadAhead&) = delete;
  ~ReadAhead() {
    stop_.request_stop();
    thread_.join();
  }

  // A child of fork() has a copy of this object, but not its threads.
  [[nodiscard]] bool inherited() const { return owner_.is_another(); }

  // Replaces `parcel`. False at the end of the pass, or if a stream has nothing for now.
  bool advance() {
    if (failure_) std::rethrow_exception(failure_);
    const std::chrono::milliseconds patience(is_stream_ ? 20 : 50);
    std::unique_lock lock(mutex_);
    // The system clock, since ThreadSanitizer does not know the wait that the steady one takes.
    while (!changed_.wait_until(lock, std::chrono::system_clock::now() + patience,
                                [&] { return !parcels_.empty() || ended_; })) {
      lock.unlock();
      check_interrupt();
      if (is_stream_) return false;
      lock.lock();
    }
    if (parcels_.empty()) return false;
    std::future<Parcel> next = std::move(parcels_.front());
    parcels_.pop_front();
    lock.unlock();
    changed_.notify_all();
    try {
      parcel = next.get();
    } catch (const std::exception&) {
      failure_ = std::current_exception();
      throw;
    }
    place = batches = 0;
    return true;
  }

  // The caller's own.
  BatchBuilder builder;
  Parcel parcel;
  size_t place = 0;
  size_t batches = 0;                                    // that have ended in the parcel
  std::vector<std::pair<const Source*, int64_t>> lines;  // of the samples in the builder

 private:
  void run(const RowEncoder& encoder) {
    const size_t threads = parsing_threads();
    std::exception_ptr error;
    for (bool has_more = true; has_more && !error;) {
      Parcel dealt;
      try {
        has_more = dealer_->fill(dealt);
      } catch (const std::exception&) {
        error = std::current_exception();
      }
      std::unique_lock lock(mutex_);
      if (!changed_.wait(lock, stop_.get_token(), [&] { return parcels_.size() <= threads; }))
        break;
      const bool has_text = dealt.has_text();
      parcels_.push_back(
          std::async(has_text ? std::launch::async | std::launch::deferred : std::launch::deferred,
                     [&encoder, has_text, dealt = std::move(dealt)]() mutable -> Parcel {
                       if (!has_text) return std::move(dealt);
                       Parcel packed = pack_text(dealt, encoder);
                       packed.steps = std::move(dealt.steps);
                       return packed;
                     }));
      changed_.notify_all();
    }
    const std::scoped_lock lock(mutex_);
    // It is thrown in its turn, after the samples that were read before it.
    const auto rethrow = [error]() -> Parcel { std::rethrow_exception(error); };
    if (error) parcels_.push_back(std::async(std::launch::deferred, rethrow));
    ended_ = true;
    changed_.notify_all();
  }

  OwningProcess owner_;
  bool is_stream_;
  std::stop_source stop_;
  std::unique_ptr<ParcelFiller> dealer_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<std::future<Parcel>> parcels_;
  bool ended_ = false;
  std::exception_ptr failure_;  // the caller's; after it the pass has a hole
  std::thread thread_;          // last, so that it starts after the rest
};

Dataset::Dataset(Sources sources, Schema schema, std::vector<Input> inputs, const Order& order)
    : reading_(std::make_shared<Reading>(std::move(sources), std::move(schema), std::move(inputs))),
      order_(order) {
  order_.check();
  for (const Source& source : reading_->sources) {
    if (SourceSamples::open(*reading_, source, {})) break;
  }
}

Dataset::Dataset(Stream stream, Schema schema, std::vector<Input> inputs, const Order& order)
    : reading_(std::make_shared<Reading>(Sources(), std::move(schema), with_gaps(std::move(inputs)),
                                         std::move(stream))),
      order_(order) {
  order_.check();
  if (order.shuffle_buffer > 0 || order.split != Split::kAll || order.even_end) {
    fail("a stream is trained on in its own order, so it takes no shuffle, split or even_end");
  }
}

Dataset::Dataset(std::shared_ptr<const Reading> reading, const Order& order)
    : reading_(std::move(reading)), order_(order) {}

std::unique_ptr<BatchSource> Dataset::fork() const {
  return std::unique_ptr<BatchSource>(new Dataset(reading_, order_));
}

Dataset::~Dataset() { end_pass(); }

void Dataset::end_pass() {
  // Its locks may be held by a thread that will never run here.
  if (ahead_ && ahead_->inherited()) std::ignore = ahead_.release();
  ahead_.reset();
}

void Dataset::start(const Pass& pass) {
  check(pass);
  if (pass.world_size > 1 && !rewinds()) {
    fail(
        "a pipe cannot be shared among {} trainers. Save it as a file or, if each trainer has a "
        "pipe of its own, pass dataset.batches()",
        pass.world_size);
  }
  end_pass();
  if (!reading_->stream) skipped_ = 0;
  // A pipe is known again by its batches, so their order must not change with the epoch.
  Pass own = pass;
  if (!rewinds()) own.epoch = 0;
  ahead_ = std::make_unique<ReadAhead>(*reading_, order_, own);
}

std::optional<Feed> Dataset::next() {
  if (!ahead_) start({});
  ReadAhead& ahead = *ahead_;
  if (ahead.inherited())
    fail("a pass over a dataset cannot go on in a forked process; start it there");
  int64_t skipped = 0;
  for (bool ends_batch = false; !ends_batch;) {
    if (ahead.place == ahead.parcel.size()) {
      if (!ahead.advance()) break;
      note_new_columns(ahead.parcel.new_columns);
      continue;
    }
    const auto [bytes, tag] = ahead.parcel.at(ahead.place);
    if (tag.form == SampleTag::kPacked) {
      ahead.builder.add(bytes);
      ahead.lines.emplace_back(tag.binding->source, int64_t{tag.line});
    } else if (reading_->schema.read.skip_bad_lines) {
      ++skipped;
      if (reading_->stream) warn_of_bad_line(skipped_ + skipped, fault_at(tag, bytes));
    } else {
      fail("{} (--skip-bad-lines would skip such lines)", fault_at(tag, bytes));
    }
    ends_batch = tag.ends_batch;
    ++ahead.place;
  }
  if (ahead.lines.empty() && skipped == 0) return std::nullopt;
  skipped_ += skipped;
  gaps_ = ahead.builder.gaps();
  StreamStep step;
  if (reading_->stream) step = std::move(ahead.parcel.steps.at(ahead.batches++));
  moved_marks_ = std::move(step.marks);
  origins_ = [lines = std::make_shared<const decltype(ahead.lines)>(ahead.lines),
              held = std::move(step.held)](int64_t sample) {
    return place_in(*lines->at(sample).first, lines->at(sample).second);
  };
  ahead.lines.clear();
  return ahead.builder.finish();
}

// A stream has no end at which to tell of them, and no limit to how many it can bring.
void Dataset::note_new_columns(const Names& names) {
  for (const std::string& name : names) {
    if (reading_->stream && new_columns_.size() == kMostUnknownColumns) return;
    if (!new_columns_.insert(name).second || !reading_->stream) continue;
    if (std::ranges::count(unknown_columns(), name) == 0) continue;
    log_line(LogLevel::kWarning,
             fmt::format("{} has a new column {}, which is ignored", stream_name(), shown(name)));
  }
}

std::string Dataset::stream_name() const {
  return reading_->stream ? reading_->stream->name() : "";
}

const std::vector<Input>& Dataset::inputs() const { return reading_->inputs; }

bool Dataset::rewinds() const { return std::ranges::none_of(reading_->sources, &Source::is_pipe); }

Names Dataset::unknown_columns() const {
  ColumnIndex known;
  for (const Column& column : reading_->schema.columns) known.add(column.name);
  Names unknown(new_columns_.begin(), new_columns_.end());
  std::erase_if(unknown, [&](const std::string& name) { return known.contains(name); });
  return unknown;
}

std::string Dataset::describe_columns(int version) const {
  // The schema's JSON is the one complete description of columns.
  Schema used = reading_->schema;
  used.version = version;
  std::vector<Column> columns;
  std::string text;
  ColumnIndex index;
  for (const Input& input : reading_->inputs) {
    text += fmt::format(" {} {}", input.name, input.columns.size());
    columns.insert(columns.end(), input.columns.begin(), input.columns.end());
    for (const Column& column : input.columns) index.add(column.name);
  }
  for (const Source& source : reading_->sources) {
    for (const auto& [column, value] : source.partitions) {
      if (version > 1 && index.contains(column)) text += fmt::format(" {:?}", value);
    }
  }
  return text + fmt::format(" {} {}", used.to_json(columns), used.read.skip_rows);
}

std::string Dataset::identity() const { return rewinds() ? fingerprint() : ""; }

// A bad line keeps its place in the order when it is skipped, so a job can go on past one.
std::string Dataset::fingerprint() const {
  std::string text = order_.describe() + describe_columns(reading_->schema.version);
  for (const Source& source : reading_->sources) text += fmt::format(" {}", source.fingerprint());
  text += stream_name();
  return fmt::format("{:016x}", hash_bytes(text));
}

std::string Dataset::former_identity() const {
  std::string text = fmt::format("{}{} {}", order_.describe_with_batching(), describe_columns(1),
                                 reading_->schema.read.skip_bad_lines);
  for (const Source& source : reading_->sources) {
    text += fmt::format(
        " {}", (source.former_fingerprint ? source.former_fingerprint : source.fingerprint)());
  }
  return fmt::format("{:016x}", hash_bytes(text));
}

int64_t Dataset::estimated_rows() const {
  double table_rows = 0;
  double stored_bytes = 0;
  double bytes_seen = 0;
  int64_t rows_seen = 0;
  Record record;
  for (const Source& source : reading_->sources) {
    if (source.is_pipe || (source.is_table() && source.table_rows < 0)) return 0;
    if (source.is_table()) {
      table_rows += source.table_rows;
      continue;
    }
    stored_bytes += source.stored_bytes;
    if (rows_seen == kRowsForAnEstimate) continue;
    RecordReader reader(source, reading_->schema.read, reading_->expected);
    while (rows_seen < kRowsForAnEstimate && reader.next(record)) ++rows_seen;
    bytes_seen += rows_seen < kRowsForAnEstimate ? source.stored_bytes : reader.stored_bytes_used();
  }
  const double text_rows = bytes_seen > 0 ? rows_seen * stored_bytes / bytes_seen : 0;
  return std::llround((table_rows + text_rows) * order_.share());
}

}  // namespace cleave::data
