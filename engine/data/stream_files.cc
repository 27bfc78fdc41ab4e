// The files that appear and grow in some folders, as a stream.

#include <algorithm>
#include <cstdlib>
#include <deque>
#include <list>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "engine/data/stream_reader.h"
#include "formats/growing_file.h"
#include "formats/text.h"
#include "framework/base/file.h"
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

// Without the .1 or -20240531 that rotation gives a log.
std::string_view before_rotation(std::string_view name) {
  constexpr size_t kDateDigits = 8;
  const size_t last = name.find_last_not_of(kDigits);
  if (last == kNone) return name;
  const size_t digits = name.size() - last - 1;
  const bool is_rotated =
      (name[last] == '.' && digits > 0) || (name[last] == '-' && digits == kDateDigits);
  return is_rotated ? name.substr(0, last) : name;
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
      step_.marks[followed->name] =
          followed->mark == Mark() ? Mark{.offset = Mark::kGone} : followed->mark;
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
  static constexpr std::chrono::milliseconds kTimeToRotate{500};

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
    bool is_in_doubt = false;  // it has changed, and may no longer be the file of its mark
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
  using Files = std::vector<Followed*>;
  // The files that have lost what their marks are of, by the marks' bytes, the most first.
  using Losers = std::multimap<int64_t, Followed*, std::greater<>>;

  [[nodiscard]] bool is_own(const std::string& name) const {
    return std::cmp_equal(hash_bytes(before_rotation(name)) % trainers_, rank_);
  }

  void scan() {
    const Clock::time_point began = Clock::now();
    ++scans_;
    Files in_doubt;
    for (const FolderEntry& listed : reading_.stream->files()) {
      const std::string& path = listed.path.native();
      std::string name = plain_path(path);
      if (name.starts_with(folder_)) name.erase(0, folder_.size());
      if (!is_own(name)) continue;
      Followed& followed = files_.try_emplace(name, name, GrowingFile(path)).first->second;
      if (followed.seen_in == scans_ || !look_at(followed, listed.version)) continue;
      followed.seen_in = scans_;
      if (followed.is_in_doubt) in_doubt.push_back(&followed);
    }
    gone_.clear();
    if (settle(in_doubt, began)) {
      waits_since_.reset();
      for (auto& [name, followed] : files_) {
        if (followed.seen_in != scans_) note_gone(followed);
      }
    }
    // A large folder is scanned less often, so that most of the time is left for reading.
    next_scan_ = Clock::now() + std::max<Clock::duration>(reading_.stream->time_between_scans(),
                                                          4 * (Clock::now() - began));
  }

  // False if it is gone.
  bool look_at(Followed& followed, const std::string& listed_version) {
    const uint64_t inode = followed.file.inode();
    const FileChange change = followed.file.look(listed_version);
    if (change == FileChange::kGone) return false;
    if (followed.file.inode() != inode) close(followed);
    if (change == FileChange::kChanged || followed.is_gone || followed.is_in_doubt) {
      followed.is_in_doubt = true;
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

  // Nothing if the file has changed since the look at it.
  static std::optional<uint64_t> hash_before(const GrowingFile& file, int64_t place) {
    try {
      return file.hash_before(place);
    } catch (const Error&) {
      if (GrowingFile(file).look() == FileChange::kNone) throw;
      return std::nullopt;
    }
  }

  // Gives each of these files the mark of its content, and makes it due. False if some must wait
  // for another scan, since this one may have seen half of a rotation.
  bool settle(const Files& in_doubt, Clock::time_point scanned_at) {
    Files due;
    Files strangers;
    bool is_steady = true;
    for (Followed* followed : in_doubt) {
      const Mark& mark = followed->mark;
      if (mark.offset > 0 && followed->file.size() >= mark.bytes) {
        const std::optional<uint64_t> hash = hash_before(followed->file, mark.bytes);
        is_steady &= hash.has_value();
        if (hash == mark.hash) {
          due.push_back(followed);
          continue;
        }
      }
      strangers.push_back(followed);
    }
    const bool is_settled =
        is_steady && (strangers.empty() || pass_marks_on(strangers, scanned_at));
    for (Followed* followed : is_settled ? in_doubt : due) make_due(*followed);
    return is_settled;
  }

  void make_due(Followed& followed) {
    if (std::exchange(followed.is_in_doubt, false)) due_.push_back(&followed);
    followed.is_gone = false;
  }

  // The one whose content this file now has, or the end. Nothing if the file has changed.
  static std::optional<Losers::iterator> find_former(const Followed& stranger, Losers& losers) {
    const GrowingFile& file = stranger.file;
    // Each size costs a read, so that only a log's own former names are always tried.
    constexpr int kMostSizes = 100;
    int sizes = 0;
    int64_t hashed = -1;
    std::optional<uint64_t> hash;
    for (auto loser = losers.lower_bound(file.size()); loser != losers.end(); ++loser) {
      const auto& [bytes, former] = *loser;
      if (bytes < file.size() && is_remote(file.path())) break;  // an object does not grow
      if (bytes != hashed) {
        if (++sizes > kMostSizes && before_rotation(former->name) != before_rotation(stranger.name))
          continue;
        hashed = bytes;
        hash = hash_before(file, bytes);
      }
      if (!hash) return std::nullopt;
      if (hash == former->mark.hash) return loser;
    }
    return losers.end();
  }

  // To files that have no mark, or do not fit theirs. It moves either all marks or none, so that
  // they travel in one step.
  bool pass_marks_on(const Files& strangers, Clock::time_point scanned_at) {
    Losers losers;
    for (auto& [name, followed] : files_) {
      if (followed.seen_in != scans_ && followed.mark.offset > 0)
        losers.emplace(followed.mark.bytes, &followed);
    }
    for (Followed* stranger : strangers) {
      if (stranger->mark.offset > 0) losers.emplace(stranger->mark.bytes, stranger);
    }
    std::map<Followed*, Mark> taken;
    std::set<Followed*> givers;
    for (Followed* stranger : strangers) {
      const std::optional<Losers::iterator> former = find_former(*stranger, losers);
      if (!former) return false;
      if (*former == losers.end()) continue;
      taken[stranger] = (*former)->second->mark;
      givers.insert((*former)->second);
      losers.erase(*former);
    }
    for (const auto& [bytes, loser] : losers) {
      if (loser->seen_in != scans_ || loser->is_gone) continue;
      if (!waits_since_) waits_since_ = Clock::now();
      if (scanned_at < *waits_since_ + kTimeToRotate) return false;
      if (!taken.contains(loser)) {
        fail(
            "{} was replaced or rewritten after it had been trained on up to line {}. A followed "
            "file may only grow: rename this one if it is new data, or else remove it",
            loser->file.path(), loser->mark.offset);
      }
      // The oldest log of a chain is dropped by renaming the next one over it.
      if (!loser->mark.finished) warn_is_gone(*loser);
    }
    for (Followed* giver : givers) {
      set_mark(*giver, {});
      giver->is_gone = true;
      giver->gone_since = Clock::now();
    }
    for (Followed* stranger : strangers) {
      const auto mark = taken.find(stranger);
      set_mark(*stranger, mark == taken.end() ? Mark() : mark->second);
      // The last lines of a rotated log are older than the first of the new one.
      if (mark != taken.end()) make_due(*stranger);
    }
    return true;
  }

  void set_mark(Followed& followed, const Mark& mark) {
    close(followed);
    if (std::exchange(followed.mark, mark) != mark) note_move(followed);
  }

  void note_gone(Followed& followed) {
    const Clock::time_point now = Clock::now();
    if (!followed.is_gone) followed.gone_since = now;
    if (now - followed.gone_since >= keeps_marks_for_) gone_.push_back(followed.name);
    if (std::exchange(followed.is_gone, true)) return;
    close(followed);
    const Mark& mark = followed.mark;
    if (followed.file.size() <= mark.bytes && (mark.finished || mark.bytes == 0)) return;
    warn_is_gone(followed);
  }

  static void warn_is_gone(const Followed& followed) {
    log_line(LogLevel::kWarning,
             fmt::format("{} is gone, and whatever it had after line {} was not trained on",
                         followed.file.path(), followed.mark.offset));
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
  std::optional<Clock::time_point> waits_since_;  // for the old content of a replaced file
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
