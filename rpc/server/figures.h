#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "rpc/wire/limits.h"

// What a pserver tells its monitoring. None of it takes a pass over a table.
namespace cleave {

struct TableFigures {
  std::string name;
  int64_t rows = 0;  // expired ones too, until their memory is taken back
  int64_t bytes = 0;
};

struct PlanFigures {
  uint64_t number = 0;
  int64_t steps = 0;
  int64_t samples = 0;
  int64_t saved_step = 0;
  int64_t waiting = 0;
  std::vector<TableFigures> tables;
  std::optional<int> pserver;  // where a process can be the primary of several
};

struct ViewFigures {
  uint64_t number = 0;
  int processes = 0;
  int64_t failovers = 0;
  int unprotected = 0;                // places with no backup
  std::map<std::string, int> copies;  // in this process, by role
};

struct PserverFigures {
  std::optional<int> index;
  std::string address;
  Seconds idle = 0;
  std::map<std::string, int> trainers;  // by state
  std::vector<PlanFigures> plans;
  std::optional<ViewFigures> view;
};

}  // namespace cleave
