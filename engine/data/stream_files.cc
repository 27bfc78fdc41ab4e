// The files that appear and grow in some folders, as a stream.

#include <algorithm>
#include <cstdlib>
#include <deque>
#include <list>
#include <map>
#include <utility>

#include "engine/data/stream_reader.h"
#include "formats/growing_file.h"
#include "formats/text.h"
#include "framework/base/hash.h"
#include "framework/base/log.h"

namespace cleave::data {
namespace {

using FileChange = GrowingFile::Change;

// The start that the absolute paths of all its files share. Marks leave it out.
std::string common_folder(const Stream& stream) {
  std::string common = plain_path(stream.paths()[0]);
  for (const std::string& path : stream.paths()) {
    common.erase(std::ranges::mismatch(common, plain_path(path)).in1, common.end());
  }
  return common.substr(0, common.rfind('/', common.find_first_of("*?[")) + 1);
}

// A file may only be away, as on a mount that drops out, and must not come back as new data.
std::chrono::duration<double> time_to_keep_marks() {
  const char* text = std::getenv("CLEAVE_GONE_SECONDS");
  if (text == nullptr || *text == '\0') return GrowingFile::kRest;
  const double seconds = parse_number(text).value_or(-1);
  if (seconds >= 0) return std::chrono::duration<double>(seconds);
  fail("CLEAVE_GONE_SECONDS must be a number of seconds, not '{}'", text);
}

// Each file belongs to one trainer, which reads it in turn with its others, as far as it went at
// the last scan.
class FileStreamReader final : public StreamReader {
 public:
  FileStreamReader(const Reading& reading, const Pass& pass, std::stop_token stop)
      : reading_(reading),
        rank_(pass.rank),
        trainers_(pass.world_size),
        stop_(std::move(stop)),
        folder_(common_folder(*reading.stream)) {
    for (const auto& [name, mark] : pass.marks) {
      if (is_own(name)) files_.try_emplace(name, name, GrowingFile(folder_ + name), mark);
    }
  }

  bool next(SampleView& sample) override {
    if (due_.empty() && Clock::now() >= next_scan_) scan();
    for (; !due_.empty() && !stop_.stop_requested(); due_.pop_front(), has_begun_ = false) {
      Followed& followed = *due_.front();
      try {
        if (read(followed, sample)) return true;
      } catch (const Error& error) {
        if (!followed.file.may_explain_an_error()) throw;
        close(followed);
        followed.trouble = error.what();
      }
    }
    return false;
  }

  StreamStep end_batch() override {
    for (Followed* followed : std::exchange(moved_, {})) {
      step_.marks[followed->name] = followed->mark;
      followed->has_moved = false;
    }
    for (int count = 0; !gone_.empty() && count < kMostDroppedAtOnce; ++count, gone_.pop_back()) {
      step_.marks[gone_.back()] = {.offset = Mark::kGone};
      files_.erase(gone_.back());
    }
    is_held_ = false;
    return std::exchange(step_, {});
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr int kMostDroppedAtOnce = 1000;
  // Each has a buffer of 256 KB, or more for long lines, and no descriptor.
  static constexpr size_t kMostOpenFiles = 256;
  static constexpr std::chrono::seconds kWarnAfter{2};

  struct Followed {
    Followed(std::string name, GrowingFile file, const Mark& mark = {})
        : name(std::move(name)), file(std::move(file)), mark(mark) {}

    std::string name;
    GrowingFile file;
    Mark mark;
    std::string trouble;  // why it could not be read to its end
    int64_t seen_in = 0;  // that scan
    Clock::time_point gone_since;
    bool is_gone = false;
    bool has_moved = false;
    bool was_warned_of = false;
  };
  // A file's reader. Those of the latest files are kept, since these are the likeliest to grow.
  struct Open {
    const Followed* followed = nullptr;
    std::shared_ptr<int64_t> end;
    std::shared_ptr<const Source> source;
    std::unique_ptr<SourceSamples> samples;
  };

  [[nodiscard]] bool is_own(const std::string& name) const {
    return std::cmp_equal(hash_bytes(name) % trainers_, rank_);
  }

  void scan() {
    const Clock::time_point began = Clock::now();
    ++scans_;
    for (const FolderEntry& listed : reading_.stream->files()) {
      const std::string& path = listed.path.native();
      std::string name = plain_path(path);
      if (name.starts_with(folder_)) name.erase(0, folder_.size());
      if (!is_own(name)) continue;
      Followed& followed = files_.try_emplace(name, name, GrowingFile(path)).first->second;
      if (followed.seen_in != scans_ && look_at(followed, listed.version))
        followed.seen_in = scans_;
    }
    gone_.clear();
    for (auto& [name, followed] : files_) {
      if (followed.seen_in != scans_) note_gone(followed);
    }
    // A large folder is scanned less often, so that most of the time is left for reading.
    next_scan_ = Clock::now() + std::max<Clock::duration>(reading_.stream->time_between_scans(),
                                                          4 * (Clock::now() - began));
  }

  // False if it is gone.
  bool look_at(Followed& followed, const std::string& listed_version) {
    const FileChange change = followed.file.look(listed_version);
    if (change == FileChange::kGone) return false;
    if (change == FileChange::kChanged || followed.is_gone) {
      if (!check_is_the_same(followed)) return false;
      followed.is_gone = false;
      due_.push_back(&followed);
    } else if (!followed.trouble.empty() && followed.file.has_rested()) {
      due_.push_back(&followed);
    } else if (!followed.trouble.empty() && followed.file.has_rested(kWarnAfter) &&
               !std::exchange(followed.was_warned_of, true)) {
      log_line(LogLevel::kWarning,
               fmt::format("{}. Its writer may not have finished, and gets {} s to go on",
                           followed.trouble, GrowingFile::kRest.count()));
    }
    return true;
  }

  // False if it has gone meanwhile.
  bool check_is_the_same(Followed& followed) {
    const GrowingFile& file = followed.file;
    Mark& mark = followed.mark;
    try {
      if (mark.offset > 0 && file.size() >= mark.bytes && file.hash_before(mark.bytes) == mark.hash)
        return true;
    } catch (const Error&) {
      if (GrowingFile(file).look() == FileChange::kGone) return false;
      throw;
    }
    if (mark.offset > 0 && !followed.is_gone) {
      fail(
          "{} was replaced or rewritten after it had been trained on up to line {}. A followed "
          "file may only grow: rename this one if it is new data, or else remove it",
          file.path(), mark.offset);
    }
    close(followed);
    mark = {};
    return true;
  }

  void note_gone(Followed& followed) {
    const Clock::time_point now = Clock::now();
    if (!followed.is_gone) followed.gone_since = now;
    if (now - followed.gone_since >= keeps_marks_for_) gone_.push_back(followed.name);
    if (std::exchange(followed.is_gone, true)) return;
    close(followed);
    const Mark& mark = followed.mark;
    if (followed.file.size() <= mark.bytes && (mark.finished || mark.bytes == 0)) return;
    log_line(LogLevel::kWarning,
             fmt::format("{} is gone, and whatever it had after line {} was not trained on",
                         followed.file.path(), mark.offset));
  }

  void close(const Followed& followed) {
    open_.remove_if([&](const Open& open) { return open.followed == &followed; });
  }

  // False if it has nothing new. Otherwise its reader is the last of those that are open.
  bool begin(Followed& followed) {
    const GrowingFile& file = followed.file;
    Mark& mark = followed.mark;
    const int64_t end = std::max(file.readable_bytes(), mark.bytes);
    followed.trouble = end < file.size() ? file.path() + " ends in the middle of a line" : "";
    if (end == 0 || (end == mark.bytes && mark.finished)) return false;
    if (mark.offset > 0 && file.is_plain_text() && file.is_within_line(mark.bytes)) {
      log_line(LogLevel::kWarning,
               fmt::format("{}, line {} was trained on before its writer had finished it",
                           file.path(), mark.offset));
    }
    mark = {.offset = mark.offset, .hash = file.hash_before(end), .bytes = end};
    is_held_ = false;
    const auto kept = std::ranges::find(open_, &followed, &Open::followed);
    if (kept != open_.end()) {
      *kept->end = end;
      open_.splice(open_.end(), open_, kept);
      return true;
    }
    Open open{&followed, std::make_shared<int64_t>(end)};
    open.source = std::make_shared<const Source>(reading_.stream->decoded(file.source(open.end)));
    open.samples = SourceSamples::open(reading_, *open.source, {true, stop_});
    if (!open.samples) {
      mark.finished = true;
      return false;
    }
    if (open_.size() == kMostOpenFiles) open_.pop_front();
    open_.push_back(std::move(open));
    return true;
  }

  bool read(Followed& followed, SampleView& sample) {
    if (!std::exchange(has_begun_, true) && !begin(followed)) return false;
    const Open& open = open_.back();
    while (open.samples->next(sample)) {
      if (stop_.stop_requested()) return false;
      if (sample.tag.line <= followed.mark.offset) continue;
      followed.mark.offset = sample.tag.line;
      note_move(followed);
      if (!std::exchange(is_held_, true)) {
        step_.held.insert(step_.held.end(), {open.source, open.samples->binding()});
      }
      return true;
    }
    followed.mark.finished = true;
    note_move(followed);
    // At rest, it may have given a line with no end, whose rest would seem a line of its own.
    if (!open.source->grows || followed.file.has_rested()) open_.pop_back();
    return false;
  }

  void note_move(Followed& followed) {
    if (!std::exchange(followed.has_moved, true)) moved_.push_back(&followed);
  }

  const Reading& reading_;
  int rank_;
  int trainers_;
  std::stop_token stop_;
  std::string folder_;

  std::map<std::string, Followed> files_;
  int64_t scans_ = 0;
  Clock::time_point next_scan_;
  std::chrono::duration<double> keeps_marks_for_ = time_to_keep_marks();
  Names gone_;  // for at least that long
  std::deque<Followed*> due_;
  bool has_begun_ = false;  // the first of those
  std::list<Open> open_;

  StreamStep step_;
  std::vector<Followed*> moved_;
  bool is_held_ = false;  // the step holds the file that is being read
};

}  // namespace

std::unique_ptr<StreamReader> read_files(const Reading& reading, const Pass& pass,
                                         std::stop_token stop) {
  return std::make_unique<FileStreamReader>(reading, pass, std::move(stop));
}

}  // namespace cleave::data
