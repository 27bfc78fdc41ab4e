#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

namespace cleave::data {

class ByteStream {
 public:
  virtual ~ByteStream() = default;

  // Fills the start of the buffer. Gives 0 only at the true end: a stream that is cut short throws.
  virtual size_t read(std::span<char> buffer) = 0;
  // How much of the source, as it is stored, has been used so far.
  [[nodiscard]] virtual int64_t stored_bytes_read() const = 0;
};

// Bytes as they are stored. The function fills the start of a buffer with those from an offset on.
using ReadAt = std::function<size_t(int64_t offset, std::span<char> buffer)>;
std::unique_ptr<ByteStream> stored(ReadAt read_at);

// So many bytes, or all that are left if those are fewer.
std::string read_up_to(ByteStream& stream, size_t most);

bool is_compressed(std::string_view start);
// What gzip or zstd data holds; other data stays as it is. `start` is the stream's first bytes.
std::unique_ptr<ByteStream> decompressed(std::unique_ptr<ByteStream> stream, std::string_view start,
                                         const std::string& name);

// The same text as UTF-8. `encoding` is a name that iconv knows.
std::unique_ptr<ByteStream> decoded(std::unique_ptr<ByteStream> stream, const std::string& encoding,
                                    const std::string& name);

}  // namespace cleave::data
