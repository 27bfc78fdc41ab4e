#include "engine/data/windows.h"

#include <algorithm>
#include <vector>

#include "framework/base/error.h"

namespace cleave::data {
namespace {

struct Window {
  int64_t first;      // among the ids
  int64_t size;       // without the 0 before them
  bool starts_run;    // so that the 0 has a label
  int64_t place = 0;  // of that 0, among the places of all rows
};

// Each row takes the longest windows that still fit. Gives the rows.
int64_t place_in_rows(std::vector<Window>& windows, int64_t width) {
  std::vector<std::vector<Window*>> by_size(width);
  for (Window& window : windows) by_size[window.size].push_back(&window);
  int64_t rows = 0;
  for (size_t left = windows.size(); left > 0; ++rows) {
    for (int64_t used = 0, size = width - 1; size >= 0;) {
      if (by_size[size].empty()) {
        --size;
        continue;
      }
      by_size[size].back()->place = (rows * width) + used;
      by_size[size].pop_back();
      --left;
      used += size + 1;
      size = std::min(size, width - used - 1);
    }
  }
  return rows;
}

Tensor zeros(int64_t rows, int64_t width) {
  Tensor tensor;
  std::ranges::fill(tensor.reset<int64_t>({rows, width}), 0);
  return tensor;
}

Tensor history_of(std::vector<Window>& windows, const Runs& runs, int64_t width) {
  Tensor history = zeros(place_in_rows(windows, width), width);
  const std::span<int64_t> places = history.write<int64_t>();
  for (const Window& window : windows) {
    std::ranges::copy(runs.ids.subspan(window.first, window.size),
                      places.begin() + window.place + 1);
  }
  return history;
}

void check(const Runs& runs, int64_t width) {
  if (width < 2) fail("a history must have at least 2 places, got {}", width);
  runs.check();
}

}  // namespace

void Runs::check() const {
  if (starts.size() != ends.size()) fail("each run needs a start and an end");
  for (size_t i = 0; i < starts.size(); ++i) {
    if (starts[i] < 0 || starts[i] > ends[i] || ends[i] > std::ssize(ids)) {
      fail("run {} does not lie within the ids", i);
    }
  }
}

Feed windows_to_learn(const Runs& runs, int64_t width) {
  check(runs, width);
  std::vector<Window> windows;
  for (size_t i = 0; i < runs.starts.size(); ++i) {
    // From the end, so that the latest events have the most before them.
    for (int64_t last = runs.ends[i] - 1; last >= runs.starts[i];) {
      const int64_t first = std::max(runs.starts[i], last - width + 1);
      windows.push_back({first, last - first, first == runs.starts[i]});
      last = windows.back().starts_run ? -1 : first;
    }
  }
  Tensor history = history_of(windows, runs, width);
  Tensor label = zeros(history.rows(), width);
  const std::span<int64_t> places = label.write<int64_t>();
  for (const Window& window : windows) {
    std::ranges::copy(runs.ids.subspan(window.first, window.size + 1),
                      places.begin() + window.place);
    if (!window.starts_run) places[window.place] = 0;
  }
  return {{"history", std::move(history)}, {"label", std::move(label)}};
}

Feed latest_windows(const Runs& runs, int64_t width) {
  check(runs, width);
  std::vector<Window> windows;
  for (size_t i = 0; i < runs.starts.size(); ++i) {
    const int64_t size = std::min(runs.ends[i] - runs.starts[i], width - 1);
    windows.push_back({runs.ends[i] - size, size, false});
  }
  Tensor history = history_of(windows, runs, width);
  Tensor ends;
  std::ranges::transform(windows, ends.reset<int64_t>({std::ssize(windows)}).begin(),
                         [](const Window& window) { return window.place + window.size; });
  return {{"history", std::move(history)}, {"ends", std::move(ends)}};
}

}  // namespace cleave::data
