#include "fuzz/round_trip.h"

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  cleave::Program program;
  if (cleave::accepts([&] { program = cleave::parse_text(cleave::as_text(data, size)); })) {
    cleave::require_round_trips(program);
  }
  return 0;
}
