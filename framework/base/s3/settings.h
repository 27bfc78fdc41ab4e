#pragma once

#include <map>
#include <string>

namespace cleave::s3 {

// With no id, requests go unsigned.
struct Keys {
  std::string id;
  std::string secret;
  std::string token;
};

// How to reach the store, from the variables and files that AWS's own tools read. See
// docs/storage.md.
class Settings {
 public:
  Settings();

  // They are looked up for each request, since they may be replaced while a job runs.
  [[nodiscard]] Keys keys() const;
  [[nodiscard]] std::string url_of(const std::string& bucket) const;

  std::string region;
  std::string endpoint;  // empty for AWS
  std::string ca_bundle;
  double patience_seconds = 60;  // for one request, with its repeats
  double lease_seconds = 30;

 private:
  [[nodiscard]] std::map<std::string, std::string> read_profile() const;

  Keys given_keys_;
  std::string profile_;
  std::string config_file_;
  std::string credentials_file_;
};

}  // namespace cleave::s3
