#include "engine/data/name_hints.h"

#include <algorithm>
#include <cctype>
#include <set>

#include "formats/column_names.h"
#include "formats/text.h"

namespace cleave::data {
namespace {

using WordSet = std::set<std::string_view>;

const WordSet kIdWords{"id",   "ids",  "uid", "idx", "key",      "no",  "hash",
                       "code", "type", "zip", "cat", "category", "sku", "token"};
const WordSet kThings{"user",     "customer",   "visitor", "session",   "item",      "movie",
                      "product",  "shop",       "store",   "brand",     "ad",        "campaign",
                      "creative", "advertiser", "site",    "publisher", "placement", "app",
                      "device",   "country",    "region",  "city",      "channel"};
const WordSet kAmountWords{"age",    "amount",   "count",  "cnt",    "cost",  "duration",
                           "length", "n",        "num",    "price",  "score", "size",
                           "total",  "views",    "clicks", "days",   "ms",    "years",
                           "visits", "quantity", "qty",    "seconds"};
const WordSet kTimeWords{"date", "datetime", "day", "dt", "hour", "time", "timestamp", "ts", "at"};
const WordSet kEvents{"",       "event", "request", "req",         "impression", "imp",
                      "trace",  "span",  "log",     "message",     "msg",        "row",
                      "record", "click", "auction", "transaction", "correlation"};

// In lower case, from snake_case or camelCase, and without numbers.
Names words_of(std::string_view name) {
  Names words;
  unsigned char before = ' ';
  for (const unsigned char c : name) {
    const bool starts = isalpha(before) == 0 || (isupper(c) != 0 && islower(before) != 0);
    if (isalpha(c) != 0 && starts) words.emplace_back();
    if (isalpha(c) != 0) words.back() += static_cast<char>(tolower(c));
    before = c;
  }
  return words;
}

bool ends_with_any(std::string_view text, std::initializer_list<std::string_view> endings) {
  return std::ranges::any_of(endings, [&](auto ending) { return text.ends_with(ending); });
}

}  // namespace

NameHint hint_of(std::string_view header) {
  const std::string_view name = name_and_type(header).first;
  const Names words = words_of(name);
  if (words.empty()) return NameHint::kNone;
  const std::string key = column_key(name);
  const bool is_numbered = key[0] == 'c' && parse_integer(key.substr(1));  // as in C14
  const bool is_joined =
      ends_with_any(key, {"id", "ids", "code", "type", "category"}) &&
      !ends_with_any(key, {"bid", "bids", "paid", "valid", "acid", "grid", "liquid", "kids"});
  if (is_numbered || is_joined || kIdWords.contains(words.back()) || words[0] == "id" ||
      (words.size() == 1 && kThings.contains(words[0]))) {
    return NameHint::kId;
  }
  if (kTimeWords.contains(words.back()) || ends_with_any(key, {"date", "time", "timestamp"})) {
    return NameHint::kTime;
  }
  const auto names_an_amount = [](const std::string& word) { return kAmountWords.contains(word); };
  return std::ranges::any_of(words, names_an_amount) ? NameHint::kAmount : NameHint::kNone;
}

bool names_an_event(std::string_view header) {
  const std::string key = column_key(name_and_type(header).first);
  const auto is_with = [&](std::string_view ending) {
    return key.ends_with(ending) && kEvents.contains(key.substr(0, key.size() - ending.size()));
  };
  return is_with("") || is_with("id") || is_with("uuid") || is_with("guid");
}

}  // namespace cleave::data
