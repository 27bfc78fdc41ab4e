#include "rpc/wire/scattered_bytes.h"

#include <algorithm>

namespace cleave {

void ScatteredBytes::append(std::span<const std::byte> run, std::shared_ptr<const void> owner) {
  runs_.push_back({(runs_.empty() ? 0 : runs_.back().end) + run.size(), run, std::move(owner)});
}

const std::byte* ScatteredBytes::host_copy() {
  std::call_once(joining_, [&] {
    joined_ = Buffer(runs_.back().end);
    for (const Run& run : runs_) std::ranges::copy_backward(run.bytes, joined_.data() + run.end);
  });
  return joined_.data();
}

std::span<const std::byte> ScatteredBytes::run_from(size_t offset) const {
  const Run& run = *std::ranges::upper_bound(runs_, offset, {}, &Run::end);
  return run.bytes.last(run.end - offset);
}

std::span<const std::byte> run_from(const Tensor& tensor, size_t offset) {
  const auto* runs = dynamic_cast<const ScatteredBytes*>(tensor.buffer().deferred());
  return runs == nullptr ? tensor.bytes().subspan(offset)
                         : runs->run_from(tensor.offset_bytes() + offset);
}

void copy_bytes(const Tensor& tensor, size_t offset, std::span<std::byte> to, Stores stores) {
  for (size_t done = 0; done < to.size();) {
    const std::span<const std::byte> run = run_from(tensor, offset + done);
    const size_t count = std::min(run.size(), to.size() - done);
    copy_memory(run.first(count), to.data() + done, stores);
    done += count;
  }
}

}  // namespace cleave
