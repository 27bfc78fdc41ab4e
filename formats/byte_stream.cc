#include "formats/byte_stream.h"

#include <iconv.h>
#include <isa-l/igzip_lib.h>
#include <zstd.h>

#include <algorithm>
#include <cerrno>

#include "framework/base/error.h"

namespace cleave::data {
namespace {

constexpr size_t kChunkBytes = 1 << 16;

class StoredStream final : public ByteStream {
 public:
  explicit StoredStream(ReadAt read_at) : read_at_(std::move(read_at)) {}

  size_t read(std::span<char> buffer) override {
    const size_t count = read_at_(offset_, buffer);
    offset_ += static_cast<int64_t>(count);
    return count;
  }

  [[nodiscard]] int64_t stored_bytes_read() const override { return offset_; }

 private:
  ReadAt read_at_;
  int64_t offset_ = 0;
};

// Any number of compressed frames, one after another.
class Frames : public ByteStream {
 public:
  Frames(std::unique_ptr<ByteStream> stream, std::string name, std::string_view codec)
      : stream_(std::move(stream)), name_(std::move(name)), codec_(codec) {}

  size_t read(std::span<char> buffer) final {
    std::span<char> room = buffer;
    while (room.size() == buffer.size()) {
      if (unread_.empty()) unread_ = std::span(chunk_).first(stream_->read(chunk_));
      const bool at_end = unread_.empty();
      if (at_end && is_between_frames_) break;
      is_between_frames_ = expand(unread_, room, is_between_frames_);
      if (at_end && !is_between_frames_ && room.size() == buffer.size()) {
        fail("{} is cut short: its {} data ends too early", name_, codec_);
      }
    }
    return buffer.size() - room.size();
  }

  [[nodiscard]] int64_t stored_bytes_read() const final {
    return stream_->stored_bytes_read() - std::ssize(unread_);
  }

 protected:
  // Takes from the front of both, and tells whether that ends a frame.
  virtual bool expand(std::span<char>& in, std::span<char>& out, bool is_between_frames) = 0;
  [[noreturn]] void fail_with(const char* cause) const { fail("cannot read {}: {}", name_, cause); }

 private:
  std::unique_ptr<ByteStream> stream_;
  std::string name_;
  std::string_view codec_;
  std::string chunk_ = std::string(kChunkBytes, '\0');
  std::span<char> unread_;
  bool is_between_frames_ = true;
};

// ISA-L inflates over twice as fast as zlib, and one thread has to do all of it.
class GzipStream final : public Frames {
 public:
  GzipStream(std::unique_ptr<ByteStream> stream, std::string name)
      : Frames(std::move(stream), std::move(name), "gzip") {}

 private:
  bool expand(std::span<char>& in, std::span<char>& out, bool is_between_frames) override {
    if (is_between_frames) {
      // Some tools fill a file up with zeros.
      in = {std::ranges::find_if(in, [](char c) { return c != 0; }), in.end()};
      if (in.empty()) return true;
      isal_inflate_init(&state_);
      isal_gzip_header_init(&header_);
      state_.crc_flag = ISAL_GZIP_NO_HDR_VER;
      is_in_header_ = true;
    }
    state_.next_in = reinterpret_cast<uint8_t*>(in.data());
    state_.avail_in = in.size();
    state_.next_out = reinterpret_cast<uint8_t*>(out.data());
    state_.avail_out = out.size();
    int result = is_in_header_ ? isal_read_gzip_header(&state_, &header_) : ISAL_DECOMP_OK;
    is_in_header_ = result != ISAL_DECOMP_OK;
    if (!is_in_header_) result = isal_inflate(&state_);
    if (result < 0) fail_with("its gzip data is damaged");
    in = in.last(state_.avail_in);
    out = out.last(state_.avail_out);
    return state_.block_state == ISAL_BLOCK_FINISH;
  }

  inflate_state state_{};
  isal_gzip_header header_{};
  bool is_in_header_ = false;
};

class ZstdStream final : public Frames {
 public:
  ZstdStream(std::unique_ptr<ByteStream> stream, std::string name)
      : Frames(std::move(stream), std::move(name), "zstd") {}

 private:
  bool expand(std::span<char>& in, std::span<char>& out, bool /*is_between_frames*/) override {
    ZSTD_inBuffer from{in.data(), in.size(), 0};
    ZSTD_outBuffer to{out.data(), out.size(), 0};
    const size_t result = ZSTD_decompressStream(context_.get(), &to, &from);
    if (ZSTD_isError(result) != 0) fail_with(ZSTD_getErrorName(result));
    in = in.subspan(from.pos);
    out = out.subspan(to.pos);
    return result == 0;
  }

  std::unique_ptr<ZSTD_DCtx, size_t (*)(ZSTD_DCtx*)> context_{ZSTD_createDCtx(), ZSTD_freeDCtx};
};

class DecodedStream final : public ByteStream {
 public:
  DecodedStream(std::unique_ptr<ByteStream> stream, std::string encoding, std::string name)
      : stream_(std::move(stream)), encoding_(std::move(encoding)), name_(std::move(name)) {
    iconv_t converter = iconv_open("UTF-8", encoding_.c_str());
    if (reinterpret_cast<intptr_t>(converter) == -1) fail("unknown encoding '{}'", encoding_);
    converter_.reset(converter);
  }

  size_t read(std::span<char> buffer) override {
    char* out = buffer.data();
    size_t room = buffer.size();
    while (true) {
      char* in = pending_.data();
      size_t left = pending_.size();
      const bool invalid =
          iconv(converter_.get(), &in, &left, &out, &room) == SIZE_MAX && errno == EILSEQ;
      pending_.erase(0, pending_.size() - left);
      if (room < buffer.size()) return buffer.size() - room;
      pending_.resize(left + kChunkBytes);
      pending_.resize(left + stream_->read(std::span(pending_).subspan(left)));
      if (pending_.empty()) return 0;
      if (invalid || pending_.size() == left) fail("{} is not {} text", name_, encoding_);
    }
  }

  [[nodiscard]] int64_t stored_bytes_read() const override { return stream_->stored_bytes_read(); }

 private:
  std::unique_ptr<ByteStream> stream_;
  std::string encoding_;
  std::string name_;
  std::string pending_;
  std::unique_ptr<void, int (*)(iconv_t)> converter_{nullptr, iconv_close};
};

bool is_gzip(std::string_view start) { return start.starts_with("\x1F\x8B"); }

// The second is a skippable frame, with which pzstd starts.
bool is_zstd(std::string_view start) {
  return start.starts_with("\x28\xB5\x2F\xFD") || start.starts_with("\x50\x2A\x4D\x18");
}

}  // namespace

std::unique_ptr<ByteStream> stored(ReadAt read_at) {
  return std::make_unique<StoredStream>(std::move(read_at));
}

std::string read_up_to(ByteStream& stream, size_t most) {
  std::string bytes;
  for (size_t count = 1; count > 0 && bytes.size() < most;) {
    const size_t size = bytes.size();
    bytes.resize(size + std::min(most - size, kChunkBytes));
    count = stream.read(std::span(bytes).subspan(size));
    bytes.resize(size + count);
  }
  return bytes;
}

bool is_compressed(std::string_view start) { return is_gzip(start) || is_zstd(start); }

std::unique_ptr<ByteStream> decompressed(std::unique_ptr<ByteStream> stream, std::string_view start,
                                         const std::string& name) {
  if (is_gzip(start)) return std::make_unique<GzipStream>(std::move(stream), name);
  if (is_zstd(start)) return std::make_unique<ZstdStream>(std::move(stream), name);
  return stream;
}

std::unique_ptr<ByteStream> decoded(std::unique_ptr<ByteStream> stream, const std::string& encoding,
                                    const std::string& name) {
  return std::make_unique<DecodedStream>(std::move(stream), encoding, name);
}

}  // namespace cleave::data
