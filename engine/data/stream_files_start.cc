// What the files of a stream hold so far. Their layout is left to inference, which knows the roles.

#include <map>
#include <optional>
#include <utility>

#include "engine/data/stream_reader.h"
#include "formats/growing_file.h"
#include "formats/row_reader.h"
#include "framework/base/file.h"

namespace cleave::data {
namespace {

class FirstFiles {
 public:
  explicit FirstFiles(const Stream& stream) : stream_(&stream) {}

  FirstEvents operator()(int64_t wanted) {
    constexpr size_t kEnoughFiles = 16;
    FirstEvents found;
    has_event_ = false;
    header_.reset();
    for (const FolderEntry& listed : stream_->files()) {
      const std::string& path = listed.path.native();
      if (has_event_ && found.count >= wanted && found.sources.size() >= kEnoughFiles) break;
      GrowingFile& file = files_.try_emplace(path, path).first->second;
      if (file.look(listed.version) == GrowingFile::Change::kGone) continue;
      try {
        const Source source =
            stream_->decoded(file.source(std::make_shared<int64_t>(file.readable_bytes())));
        // Inference must not be the first to find that a file is cut short.
        const int64_t most = source.grows || file.has_rested() ? wanted : INT64_MAX;
        const int64_t count =
            source.is_table() ? count_rows(source, most) : count_lines(source, most);
        found.count += count;
        if (count > 0) found.sources.push_back(source);
      } catch (const Error& error) {
        if (!file.may_explain_an_error()) throw;
        found.trouble = error.what();
      }
    }
    if (!has_event_) found.count = 0;
    return found;
  }

 private:
  int64_t count_rows(const Source& table, int64_t most) {
    RowReader reader(table, {}, {});
    while (reader.rows() < most && reader.skip()) has_event_ = true;
    return reader.rows();
  }

  // Without blank ones.
  int64_t count_lines(const Source& source, int64_t most) {
    constexpr size_t kPieceBytes = 1 << 16;
    const std::unique_ptr<ByteStream> text = open_text(source, {});
    int64_t lines = 0;
    bool is_in_line = false;
    std::string first;
    for (std::string piece; lines <= most && !(piece = read_up_to(*text, kPieceBytes)).empty();) {
      for (const char c : piece) {
        const bool was_in_line = std::exchange(is_in_line, c != '\n' && c != '\r');
        if (is_in_line && !was_in_line) ++lines;
        if (is_in_line && lines == 1 && first.size() < kPieceBytes) first += c;
      }
    }
    if (lines == 0) return 0;
    if (!header_) header_ = first;
    has_event_ |= lines > 1 || first != header_ || first.find('{') != kNone;
    return lines;
  }

  const Stream* stream_;
  std::map<std::string, GrowingFile> files_;
  // The first line of all may be a header, which is no event however many files start with it.
  std::optional<std::string> header_;
  bool has_event_ = false;
};

}  // namespace

FirstEvents::Look look_at_files(const Stream& stream) { return FirstFiles(stream); }

}  // namespace cleave::data
