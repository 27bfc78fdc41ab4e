#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "engine/data/schema.h"
#include "framework/runtime/value.h"

namespace cleave::data {

// What such columns are usually called, as column_key gives it.
inline const Names kUserNames{"user",       "userid",    "uid",     "customer", "customerid",
                              "reviewerid", "visitorid", "session", "sessionid"};
inline const Names kItemNames{"item",      "itemid", "iid",   "movie",   "movieid", "product",
                              "productid", "asin",   "items", "itemids", "history"};

// The columns of a log of events, by name or by place from 1.
struct LogColumns {
  std::string user;
  std::string item;               // one item, or a list of them in order
  std::string time;               // without it, events are in the order of the files
  std::optional<bool> has_lists;  // of items, where a name such as a|b leaves that open
};

struct Log {
  Schema schema;
  // If the user and the item are one column, its first entry is the user.
  LogColumns columns;
};

// Finds the columns that are not named by their usual names. Text that has a user and then that
// user's items on each line needs none. With `is_lenient`, the names are only tried first, and
// there need be no item.
Log infer_log(const Sources& sources, LogColumns named, ReadOptions read, bool is_lenient = false);

// Categories in the order in which they first came.
struct Vocabulary {
  std::vector<int64_t> ids;
  Value names;  // ragged bytes, as each was first written
};

// What each user has had, in memory.
struct Histories {
  Vocabulary users;
  Vocabulary items;
  std::vector<int64_t> events;   // places among the items: user by user, and oldest first
  std::vector<int64_t> offsets;  // of each user's events, and of their end
  int64_t skipped = 0;           // bad lines
};

// With no user's column, each list of items is a user that is named by its number, and single items
// are only listed. Events of one time keep the order of the files, and equal ones count once.
// Unless `keeps_missing`, an event with no user or no item is a bad line.
Histories read_histories(const Sources& sources, const Log& log, bool keeps_missing = false);

}  // namespace cleave::data
