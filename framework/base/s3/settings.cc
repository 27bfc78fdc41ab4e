#include "framework/base/s3/settings.h"

#include <absl/strings/ascii.h>
#include <absl/time/clock.h>
#include <absl/time/time.h>
#include <sys/wait.h>

#include <algorithm>
#include <cstdio>
#include <fstream>
#include <mutex>
#include <nlohmann/json.hpp>

#include "framework/base/environment.h"
#include "framework/base/error.h"

namespace cleave::s3 {
namespace {

using Profile = std::map<std::string, std::string>;

std::string first_given(std::initializer_list<std::string> values) {
  const auto* given = std::ranges::find_if(values, [](auto& value) { return !value.empty(); });
  return given == values.end() ? "" : *given;
}

std::string stripped(const std::string& text) {
  return std::string(absl::StripAsciiWhitespace(text));
}

// False if the file has no such section.
bool read_section(const std::string& path, const std::string& name, Profile& profile) {
  std::ifstream file(path);
  bool is_found = false;
  bool is_inside = false;
  bool is_nested = false;  // as under "s3 =", which holds the settings of one service
  for (std::string raw; std::getline(file, raw);) {
    const std::string line = stripped(raw);
    const size_t sign = line.find('=');
    if (line.starts_with('[')) {
      is_inside = stripped(line.substr(1, line.find(']') - 1)) == name;
      is_found |= is_inside;
      is_nested = false;
    } else if (is_inside && sign != std::string::npos && line[0] != '#' && line[0] != ';') {
      if (is_nested && raw[0] != line[0]) continue;
      is_nested = sign + 1 == line.size();
      profile[absl::AsciiStrToLower(stripped(line.substr(0, sign)))] =
          stripped(line.substr(sign + 1));
    }
  }
  return is_found;
}

// Errors quote neither the command nor its output, since either may hold a secret.
std::string output_of_key_command(const std::string& command, double seconds) {
  constexpr int kTimedOut = 124;
  std::string quoted;
  for (const char c : command) quoted += c == '\'' ? std::string("'\\''") : std::string(1, c);
  const std::string bounded = fmt::format("timeout -k 1 {} sh -c '{}' </dev/null", seconds, quoted);
  // NOLINTNEXTLINE(bugprone-command-processor): the setting is a command for a shell.
  FILE* pipe = ::popen(bounded.c_str(), "re");
  if (pipe == nullptr) fail("could not start the AWS profile's credential_process");
  std::string output(size_t{1} << 16U, '\0');
  output.resize(std::fread(output.data(), 1, output.size(), pipe));
  const int status = ::pclose(pipe);
  if (WIFEXITED(status) && WEXITSTATUS(status) == kTimedOut)
    fail("the AWS profile's credential_process did not end within {} s", seconds);
  if (status != 0) fail("the AWS profile's credential_process failed");
  return output;
}

struct TemporaryKeys {
  Keys keys;
  absl::Time renew_at = absl::InfinitePast();
};

TemporaryKeys parse_keys(const std::string& output) {
  const auto json = nlohmann::json::parse(output, nullptr, false);
  const auto field = [&](const char* name) {
    return json.contains(name) && json[name].is_string() ? json[name].get<std::string>() : "";
  };
  Keys keys{field("AccessKeyId"), field("SecretAccessKey"), field("SessionToken")};
  if (keys.id.empty() || keys.secret.empty()) {
    fail("the AWS profile's credential_process gave no JSON with AccessKeyId and SecretAccessKey");
  }
  absl::Time end = absl::InfiniteFuture();
  const std::string expiration = field("Expiration");
  if (!expiration.empty() && !absl::ParseTime(absl::RFC3339_full, expiration, &end, nullptr))
    fail("the AWS profile's credential_process gave an Expiration that is not a time");
  return {std::move(keys), end - std::min(absl::Minutes(5), (end - absl::Now()) / 2)};
}

Keys keys_from_command(const std::string& command, double seconds) {
  struct Known {
    std::mutex mutex;
    std::map<std::string, TemporaryKeys> by_command;
  };
  static auto* const known = new Known;  // outlives the objects that end at exit
  if (const std::scoped_lock lock(known->mutex); absl::Now() < known->by_command[command].renew_at)
    return known->by_command[command].keys;
  const TemporaryKeys fresh = parse_keys(output_of_key_command(command, seconds));
  const std::scoped_lock lock(known->mutex);
  known->by_command[command] = fresh;
  return fresh.keys;
}

void read_seconds(const char* name, double& seconds) {
  constexpr double kMost = 1e6;
  environment::read_number(name, seconds);
  if (seconds > 0) {
    seconds = std::min(seconds, kMost);
    return;
  }
  fail("{} must be more than 0, not {}", name, seconds);
}

}  // namespace

Settings::Settings() {
  using environment::variable;
  given_keys_ = {variable("AWS_ACCESS_KEY_ID"), variable("AWS_SECRET_ACCESS_KEY"),
                 variable("AWS_SESSION_TOKEN")};
  profile_ = first_given({variable("AWS_PROFILE"), "default"});
  const std::string home = variable("HOME");
  config_file_ = first_given({variable("AWS_CONFIG_FILE"), home + "/.aws/config"});
  credentials_file_ =
      first_given({variable("AWS_SHARED_CREDENTIALS_FILE"), home + "/.aws/credentials"});
  Profile profile = read_profile();
  region = first_given(
      {variable("AWS_REGION"), variable("AWS_DEFAULT_REGION"), profile["region"], "us-east-1"});
  endpoint = first_given(
      {variable("AWS_ENDPOINT_URL_S3"), variable("AWS_ENDPOINT_URL"), profile["endpoint_url"]});
  ca_bundle = first_given({variable("AWS_CA_BUNDLE"), profile["ca_bundle"]});
  read_seconds("CLEAVE_STORE_SECONDS", patience_seconds);
  read_seconds("CLEAVE_DEAD_SECONDS", lease_seconds);

  if (!std::ranges::all_of(region,
                           [](char c) { return absl::ascii_isalnum(c) || c == '-' || c == '_'; }))
    fail("'{}' is not a region: see AWS_REGION", region);
  if (endpoint.empty()) return;
  // It is not quoted, since what is wrong with it may be a password.
  if ((!endpoint.starts_with("https://") && !endpoint.starts_with("http://")) ||
      endpoint.find_first_of("@?# ") != std::string::npos) {
    fail("AWS_ENDPOINT_URL must be like https://host or http://host:port, with no user or query");
  }
  while (endpoint.ends_with('/')) endpoint.pop_back();
}

Profile Settings::read_profile() const {
  Profile profile;
  const bool is_default = profile_ == "default";
  if (is_default) read_section(config_file_, profile_, profile);
  const bool is_configured = read_section(config_file_, "profile " + profile_, profile);
  if (!read_section(credentials_file_, profile_, profile) && !is_configured && !is_default) {
    fail("AWS_PROFILE is '{}', which neither {} nor {} has", profile_, config_file_,
         credentials_file_);
  }
  return profile;
}

Keys Settings::keys() const {
  Keys keys = given_keys_;
  if (keys.id.empty() && keys.secret.empty()) {
    Profile profile = read_profile();
    keys = {profile["aws_access_key_id"], profile["aws_secret_access_key"],
            profile["aws_session_token"]};
    if (keys.id.empty() && profile.contains("credential_process"))
      keys = keys_from_command(profile["credential_process"], patience_seconds);
  }
  if (keys.id.empty() != keys.secret.empty())
    fail("a key needs both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, but only one is set");
  if (!std::ranges::all_of(keys.id + keys.token, absl::ascii_isgraph))
    fail("the AWS key's id or session token holds a space or a control character");
  return keys;
}

std::string Settings::url_of(const std::string& bucket) const {
  if (!endpoint.empty()) return fmt::format("{}/{}", endpoint, bucket);
  const std::string host =
      fmt::format("s3.{}.amazonaws.com{}", region, region.starts_with("cn-") ? ".cn" : "");
  // The certificate covers no name with a further dot.
  const bool fits_host = bucket.find_first_of("._") == std::string::npos;
  return fits_host ? fmt::format("https://{}.{}", bucket, host)
                   : fmt::format("https://{}/{}", host, bucket);
}

}  // namespace cleave::s3
