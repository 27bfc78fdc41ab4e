#include "framework/base/s3/http.h"

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>
#include <curl/curl.h>
#include <fcntl.h>
#include <fmt/format.h>
#include <openssl/evp.h>
#include <pthread.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <exception>
#include <memory>
#include <mutex>
#include <vector>

#include "framework/base/error.h"

namespace cleave::s3 {
namespace {

// Each of curl's handles keeps its connection open. A forked child must not use its parent's.
class Connections {
 public:
  struct GiveBack {
    void operator()(CURL* curl) const {
      curl_easy_reset(curl);
      const std::scoped_lock lock(all().mutex_);
      all().idle_.push_back(curl);
    }
  };

  static std::unique_ptr<CURL, GiveBack> take() {
    const std::scoped_lock lock(all().mutex_);
    std::vector<CURL*>& idle = all().idle_;
    CURL* curl = idle.empty() ? curl_easy_init() : idle.back();
    if (!idle.empty()) idle.pop_back();
    if (curl == nullptr) fail("libcurl could not start");
    return std::unique_ptr<CURL, GiveBack>(curl);
  }

 private:
  Connections() {
    curl_global_init(CURL_GLOBAL_DEFAULT);
    ::pthread_atfork([] { all().mutex_.lock(); }, [] { all().mutex_.unlock(); },
                     [] {
                       all().idle_.clear();
                       all().mutex_.unlock();
                     });
  }
  static Connections& all() {
    static auto* const connections = new Connections;  // outlives the objects that end at exit
    return *connections;
  }

  std::mutex mutex_;
  std::vector<CURL*> idle_;
};

// What curl's callbacks share.
struct Transfer {
  using Clock = std::chrono::steady_clock;

  static size_t take_body(char* bytes, size_t /*one*/, size_t count, void* transfer) {
    constexpr size_t kMostBytes = size_t{64} << 20U;
    std::string& body = static_cast<Transfer*>(transfer)->reply.body;
    if (body.size() + count > kMostBytes) return 0;
    body.append(bytes, count);
    return count;
  }

  static size_t take_header(char* bytes, size_t /*one*/, size_t count, void* transfer) {
    const std::string line(bytes, count);
    if (const size_t colon = line.find(':'); colon != std::string::npos) {
      static_cast<Transfer*>(transfer)
          ->reply.headers[absl::AsciiStrToLower(line.substr(0, colon))] =
          std::string(absl::StripAsciiWhitespace(line.substr(colon + 1)));
    }
    return count;
  }

  static int watch(void* transfer, curl_off_t /*to_receive*/, curl_off_t received,
                   curl_off_t /*to_send*/, curl_off_t sent) {
    Transfer& own = *static_cast<Transfer*>(transfer);
    try {
      own.poll();
    } catch (...) {
      own.thrown = std::current_exception();
      return 1;
    }
    if (std::exchange(own.moved, received + sent) != received + sent) own.moved_at = Clock::now();
    return Clock::now() - own.moved_at > std::chrono::duration<double>(own.stall_seconds) ? 1 : 0;
  }

  static int keep_from_children(void* /*unused*/, curl_socket_t socket, curlsocktype /*kind*/) {
    ::fcntl(socket, F_SETFD, FD_CLOEXEC);
    return CURL_SOCKOPT_OK;
  }

  double stall_seconds;
  absl::FunctionRef<void()> poll;
  Reply reply;
  std::exception_ptr thrown;
  curl_off_t moved = 0;
  Clock::time_point moved_at = Clock::now();
};

std::string percent_encoded(std::string_view text, std::string_view plain) {
  std::string encoded;
  for (const char c : text) {
    const bool stays = absl::ascii_isalnum(c) || plain.find(c) != std::string_view::npos;
    encoded += stays ? std::string(1, c) : fmt::format("%{:02X}", static_cast<uint8_t>(c));
  }
  return encoded;
}

// Debian 12's curl signs the path and the query as they stand, so they are given in the form in
// which S3 signs them: fully encoded, in sorted order, and with a '=' after every name.
std::string url_to_sign(const std::string& bucket_url, const Request& request) {
  std::string url = bucket_url;
  if (!request.key.empty()) url += "/" + percent_encoded(request.key, "-._~/");
  for (char separator = '?'; const auto& [name, value] : request.query) {
    url +=
        fmt::format("{}{}={}", std::exchange(separator, '&'), name, percent_encoded(value, "-._~"));
  }
  return url;
}

// Empty if OpenSSL refuses that kind, as it does MD5 in FIPS mode.
std::string digest_of(std::string_view bytes, const EVP_MD* kind) {
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  unsigned size = 0;
  if (EVP_Digest(bytes.data(), bytes.size(), digest.data(), &size, kind, nullptr) != 1) return {};
  return {digest.begin(), digest.begin() + size};
}

auto header_list(Fields headers, const Keys& keys, std::string_view body) {
  // That curl does not add the first. Some stores check the body only against the second.
  headers["x-amz-content-sha256"] = absl::BytesToHexString(digest_of(body, EVP_sha256()));
  if (const std::string md5 = digest_of(body, EVP_md5()); !body.empty() && !md5.empty())
    headers["content-md5"] = absl::Base64Escape(md5);
  if (!keys.token.empty()) headers["x-amz-security-token"] = keys.token;
  curl_slist* list = nullptr;
  for (const auto& [name, value] : headers)
    list = curl_slist_append(list, fmt::format("{}: {}", name, value).c_str());
  return std::unique_ptr<curl_slist, void (*)(curl_slist*)>(list, curl_slist_free_all);
}

bool may_pass(CURLcode code) {
  return std::ranges::count(
             std::array{CURLE_UNSUPPORTED_PROTOCOL, CURLE_URL_MALFORMAT, CURLE_WRITE_ERROR,
                        CURLE_PEER_FAILED_VERIFICATION, CURLE_SSL_CACERT_BADFILE},
             code) == 0;
}

}  // namespace

std::string Reply::header(const std::string& name) const {
  const auto at = headers.find(name);
  return at == headers.end() ? "" : at->second;
}

Reply exchange(const Settings& settings, const Keys& keys, const std::string& bucket,
               const Request& request, double stall_seconds, absl::FunctionRef<void()> poll) {
  Transfer transfer{stall_seconds, poll};
  std::array<char, CURL_ERROR_SIZE> cause{};
  const bool has_body = request.method == "PUT" || request.method == "POST";
  Fields fields = request.headers;
  if (has_body) fields["content-type"] = "application/octet-stream";
  const auto headers = header_list(std::move(fields), keys, request.body);
  const auto curl = Connections::take();
  const auto set = [&](CURLoption option, auto value) {
    if (const CURLcode code = curl_easy_setopt(curl.get(), option, value); code != CURLE_OK)
      fail("libcurl refuses option {}: {}", static_cast<int>(option), curl_easy_strerror(code));
  };
  set(CURLOPT_URL, url_to_sign(settings.url_of(bucket), request).c_str());
  set(CURLOPT_CUSTOMREQUEST, request.method.c_str());
  set(CURLOPT_HTTPHEADER, headers.get());
  if (has_body) {
    set(CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(request.body.size()));
    set(CURLOPT_POSTFIELDS, request.body.empty() ? "" : request.body.data());
  }
  if (!keys.id.empty()) {
    set(CURLOPT_AWS_SIGV4, fmt::format("aws:amz:{}:s3", settings.region).c_str());
    set(CURLOPT_USERNAME, keys.id.c_str());
    set(CURLOPT_PASSWORD, keys.secret.c_str());
  }
  if (!settings.ca_bundle.empty()) set(CURLOPT_CAINFO, settings.ca_bundle.c_str());
  set(CURLOPT_USERAGENT, "cleave");
  set(CURLOPT_NOSIGNAL, 1L);
  set(CURLOPT_BUFFERSIZE, 1L << 18U);
  set(CURLOPT_ERRORBUFFER, cause.data());
  set(CURLOPT_SOCKOPTFUNCTION, &Transfer::keep_from_children);
  set(CURLOPT_WRITEFUNCTION, &Transfer::take_body);
  set(CURLOPT_HEADERFUNCTION, &Transfer::take_header);
  set(CURLOPT_XFERINFOFUNCTION, &Transfer::watch);
  for (const CURLoption option : {CURLOPT_WRITEDATA, CURLOPT_HEADERDATA, CURLOPT_XFERINFODATA})
    set(option, &transfer);
  set(CURLOPT_NOPROGRESS, 0L);

  const CURLcode code = curl_easy_perform(curl.get());
  if (transfer.thrown) std::rethrow_exception(transfer.thrown);
  if (code == CURLE_ABORTED_BY_CALLBACK)
    return {.failure = fmt::format("no answer for {:g} s", stall_seconds), .is_transient = true};
  if (code == CURLE_WRITE_ERROR) return {.failure = "the reply is larger than was asked for"};
  if (code != CURLE_OK) {
    return {.failure = cause[0] != '\0' ? cause.data() : curl_easy_strerror(code),
            .is_transient = may_pass(code)};
  }
  long status = 0;
  curl_easy_getinfo(curl.get(), CURLINFO_RESPONSE_CODE, &status);
  transfer.reply.status = static_cast<int>(status);
  return std::move(transfer.reply);
}

}  // namespace cleave::s3
