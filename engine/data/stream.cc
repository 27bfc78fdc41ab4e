#include "engine/data/stream.h"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <thread>

#include "engine/data/stream_reader.h"
#include "formats/kafka.h"
#include "formats/pipe.h"
#include "formats/row_reader.h"
#include "framework/base/file.h"
#include "framework/base/log.h"
#include "framework/runtime/interrupt.h"

namespace cleave::data {
namespace {

// The look at files counts lines, and so their headers too.
int64_t without_headers(const FirstEvents& found) {
  int64_t count = 0;
  try {
    for (const Source& source : found.sources) {
      RowReader reader(source, {}, {});
      while (reader.skip()) ++count;
    }
  } catch (const Error&) {
    return found.count;  // they may need the user's options to be read
  }
  return count;
}

}  // namespace

std::string plain_path(const std::string& path) {
  std::string absolute =
      is_remote(path) ? absolute_path(path) : absolute_path(path).lexically_normal();
  if (absolute.size() > 1 && absolute.ends_with('/')) absolute.pop_back();
  return absolute;
}

Stream::Stream(Names paths, TableOpener open_table)
    : paths_(std::move(paths)), open_table_(std::move(open_table)) {
  if (paths_.empty()) fail("no folder or topic was given");
  if (std::ranges::any_of(paths_, TopicAddress::is_one)) {
    if (paths_.size() > 1) fail("a topic cannot be read together with other data");
    name_ = "kafka:" + TopicAddress(paths_[0]).topic;
    return;
  }
  Names absolute;
  for (std::string& path : paths_) {
    if (path.empty() || is_pipe(path) || (path.find("://") != kNone && !is_remote(path))) {
      fail("cannot follow '{}': give a folder, a file, a glob or a kafka:// address", path);
    }
    absolute.push_back(plain_path(path));
    // A glob stays as it is, since the working folder's name may hold a * or a [.
    if (is_remote(path) || is_there(path)) path = absolute.back();
  }
  std::ranges::sort(absolute);
  name_ = fmt::to_string(fmt::join(absolute, ", "));
}

bool Stream::is_topic() const { return TopicAddress::is_one(paths_[0]); }

std::vector<FolderEntry> Stream::files() const {
  std::vector<FolderEntry> found;
  for (const std::string& path : paths_) {
    std::ranges::move(files_so_far(path), std::back_inserter(found));
  }
  for (const FolderEntry& file : found) {
    if (!is_utf8(file.path.native()))
      fail("the name of {:?} is not UTF-8; rename it", file.path.native());
  }
  return found;
}

std::chrono::milliseconds Stream::time_between_scans() const {
  // A store charges for each listing.
  return std::chrono::milliseconds(std::ranges::any_of(paths_, is_remote) ? 1000 : 50);
}

Source Stream::decoded(Source stored) const {
  return open_table_ && !table_format(stored).empty() ? open_table_(std::move(stored)) : stored;
}

Sources Stream::first_events(int64_t wanted) const {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::seconds kForTheRest(5);
  constexpr std::chrono::seconds kSilence(1);
  const std::string name = fmt::to_string(fmt::join(paths_, ", "));
  const FirstEvents::Look look = is_topic() ? look_at_topic(*this) : look_at_files(*this);
  const Clock::time_point began = Clock::now();
  Clock::time_point empty_at = began;
  std::optional<std::string> told;
  while (true) {
    FirstEvents found = look(wanted);
    for (Source& source : found.sources) source.starts_a_stream = true;
    if (found.count >= wanted) return std::move(found.sources);
    if (found.count == 0) empty_at = Clock::now();
    if (Clock::now() > empty_at + kForTheRest) {
      log_line(LogLevel::kWarning,
               fmt::format("{} has only {} events so far, so check what is inferred from them",
                           name, is_topic() ? found.count : without_headers(found)));
      return std::move(found.sources);
    }
    if (found.count == 0 && Clock::now() > began + kSilence && told != found.trouble) {
      told = found.trouble;
      log_line(LogLevel::kInfo, fmt::format("waiting for the first events of {}{}{}", name,
                                            told->empty() ? "" : ". So far, ", *told));
    }
    check_interrupt();
    std::this_thread::sleep_for(2 * time_between_scans());
  }
}

}  // namespace cleave::data
