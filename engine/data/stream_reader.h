#pragma once

#include <functional>
#include <memory>
#include <stop_token>
#include <string>

#include "engine/data/batch_source.h"
#include "engine/data/source_samples.h"

// What each kind of stream provides.
namespace cleave::data {

// The samples of the parts of a stream that are one trainer's, from their marks on.
class StreamReader {
 public:
  virtual ~StreamReader() = default;

  // False if there is none for now. The bytes last until the next call.
  virtual bool next(SampleView& sample) = 0;
  // Of the samples since the last call.
  virtual StreamStep end_batch() = 0;
};

// The reading must outlive the reader.
std::unique_ptr<StreamReader> read_files(const Reading& reading, const Pass& pass,
                                         std::stop_token stop);
std::unique_ptr<StreamReader> read_topic(const Reading& reading, const Pass& pass,
                                         const std::stop_token& stop);

// What a stream holds so far.
struct FirstEvents {
  // It need not count further than the events that are wanted.
  using Look = std::function<FirstEvents(int64_t wanted)>;

  Sources sources;
  int64_t count = 0;
  std::string trouble;  // with something that is left out for now
};

// The stream must outlive the result.
FirstEvents::Look look_at_files(const Stream& stream);
FirstEvents::Look look_at_topic(const Stream& stream);

// With no "..", and no slash at its end. Links stay, so that one can keep a moved folder's name.
std::string plain_path(const std::string& path);

}  // namespace cleave::data
