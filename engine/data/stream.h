#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <string>

#include "formats/source.h"

namespace cleave::data {

// Samples without end: those of the files that appear and grow in some folders, or the messages of
// a Kafka topic. A Dataset reads it. See docs/streams.md.
//
//   const Stream stream({"logs"});
//   const Schema schema = infer_schema(stream.first_events(), {.label = "click"});
//   Dataset dataset(stream, schema, schema.inputs(), {.batch_size = 512});
class Stream {
 public:
  // Turns a Parquet or Arrow file into a table. It is called on any thread.
  using TableOpener = std::function<Source(Source stored)>;
  static constexpr int64_t kEventsForRoles = 1000;

  // Folders, files and globs, or one kafka://BROKERS/TOPIC.
  explicit Stream(Names paths, TableOpener open_table = {});

  [[nodiscard]] const Names& paths() const { return paths_; }
  [[nodiscard]] bool is_topic() const;
  // What checkpoints know it by: the absolute paths, or the topic without its brokers.
  [[nodiscard]] const std::string& name() const { return name_; }
  // Those that it has now, without any that a writer is yet to rename.
  [[nodiscard]] std::vector<FolderEntry> files() const;
  [[nodiscard]] std::chrono::milliseconds time_between_scans() const;
  // The source itself, unless it is a table.
  [[nodiscard]] Source decoded(Source stored) const;

  // Its oldest events, to infer columns from. It waits for the first, and then a few seconds for as
  // many as are wanted.
  [[nodiscard]] Sources first_events(int64_t wanted = kEventsForRoles) const;

 private:
  Names paths_;
  TableOpener open_table_;
  std::string name_;
};

}  // namespace cleave::data
