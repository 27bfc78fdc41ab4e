#include "framework/base/s3/bucket.h"

#include <absl/strings/numbers.h>
#include <absl/time/time.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <pugixml.hpp>
#include <random>
#include <sstream>
#include <thread>

#include "framework/base/hash.h"
#include "framework/base/interrupt.h"
#include "framework/base/log.h"

namespace cleave::s3 {
namespace {

enum Status : uint16_t {
  kOk = 200,
  kPartial = 206,
  kForbidden = 403,
  kNotFound = 404,
  kConditionFailed = 412,
  kOutOfRange = 416,
};

constexpr double kHasteSeconds = 2;

double seconds_now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// What a reply says of a failure. The rest of its body can repeat the session token.
struct Fault {
  explicit Fault(const Reply& reply) {
    pugi::xml_document document;
    document.load_buffer(reply.body.data(), reply.body.size());
    code = document.child("Error").child_value("Code");
    message = document.child("Error").child_value("Message");
  }

  std::string code;
  std::string message;
};

bool is_success(const Request& request, const Reply& reply) {
  if (reply.status / 100 != 2) return false;
  // Joining parts takes so long that the status is sent before the outcome is known.
  const bool joins = request.method == "POST" && request.query.contains("uploadId");
  return !joins || reply.body.find("CompleteMultipartUploadResult") != std::string::npos;
}

bool is_worth_repeating(const Reply& reply) {
  constexpr std::array kStatuses{200, 408, 429, 500, 502, 503, 504};
  constexpr std::array<std::string_view, 7> kCodes{"BadDigest",
                                                   "ConditionalRequestConflict",
                                                   "ExpiredToken",
                                                   "IncompleteBody",
                                                   "OperationAborted",
                                                   "RequestTimeout",
                                                   "XAmzContentSHA256Mismatch"};
  return reply.is_transient || std::ranges::count(kStatuses, reply.status) > 0 ||
         std::ranges::count(kCodes, Fault(reply).code) > 0;
}

std::string cause_of(const Reply& reply, const Settings& settings, const Keys& keys) {
  constexpr size_t kMostCharacters = 300;
  if (reply.status == 0) return reply.failure;
  const Fault fault(reply);
  std::string cause = fmt::format("the store answers {}", reply.status);
  if (!fault.code.empty())
    cause += fmt::format(" {} ({})", fault.code, fault.message.substr(0, kMostCharacters));
  const std::string region = reply.header("x-amz-bucket-region");
  if (!region.empty() && region != settings.region)
    return fmt::format("{}; the bucket is in {}, so set AWS_REGION to that", cause, region);
  if (reply.status == kForbidden && keys.id.empty())
    return cause + "; no key was found, so set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY";
  return cause;
}

// The root of a reply's XML.
class Result {
 public:
  Result(const Reply& reply, const char* name, const std::string& path) {
    if (!document_.load_buffer(reply.body.data(), reply.body.size()) || !document_.child(name))
      fail("the reply about {} is not S3's {}: see AWS_ENDPOINT_URL", path, name);
  }

  [[nodiscard]] auto all(const char* name) const { return root().children(name); }
  [[nodiscard]] std::string text(const char* name) const { return root().child_value(name); }

  // Sets the query's markers for the next page, if there is one.
  bool turn_page(Fields& query, const Fields& markers, const std::string& path) const {
    if (text("IsTruncated") != "true") return false;
    const Fields before = query;
    for (const auto& [field, element] : markers) query[field] = text(element.c_str());
    if (query == before) fail("the store's listing of {} does not go on to its next page", path);
    return true;
  }

 private:
  [[nodiscard]] pugi::xml_node root() const { return document_.document_element(); }

  pugi::xml_document document_;
};

// 0 if the store does not say, so that nothing is taken for older than it is.
double age_of(const std::string& modified, const Reply& reply) {
  absl::Time then;
  absl::Time now;
  if (!absl::ParseTime(absl::RFC3339_full, modified, &then, nullptr) ||
      !absl::ParseTime("%a, %d %b %Y %H:%M:%S GMT", reply.header("date"), &now, nullptr)) {
    return 0;
  }
  return absl::ToDoubleSeconds(now - then);
}

}  // namespace

void check_interrupt_on_main_thread() {
  InterruptOnStop::check();
  if (::gettid() == ::getpid()) check_interrupt();
}

std::string Bucket::path_of(const std::string& key) const {
  return key.empty() ? "s3://" + name_ : fmt::format("s3://{}/{}", name_, key);
}

std::string Bucket::subject_of(const Request& request) const {
  return path_of(request.query.contains("prefix") ? request.query.at("prefix") : request.key);
}

Bucket Bucket::until(std::stop_token stop) const {
  Bucket bucket = *this;
  bucket.stop_ = std::move(stop);
  return bucket;
}

Bucket Bucket::in_haste() const {
  Bucket bucket = until({});
  bucket.settings_.patience_seconds = std::min(settings_.patience_seconds, kHasteSeconds);
  bucket.is_interruptible_ = false;  // destructors use it
  return bucket;
}

Reply Bucket::send(const Request& request, std::string_view action,
                   std::initializer_list<int> expected) const {
  // The clearing up that follows a failure would wait as long again for each of its requests.
  thread_local std::pair<uint64_t, double> given_up;
  const uint64_t store = hash_bytes(settings_.url_of(name_));
  const double start = seconds_now();
  const bool is_down = given_up.first == store && start < given_up.second;
  const double stall = is_down ? kHasteSeconds : std::max(1.0, settings_.patience_seconds / 4);
  const auto poll = [&] {
    if (stop_.stop_requested()) fail("the request for {} was cancelled", subject_of(request));
    if (is_interruptible_ && seconds_now() > start + 0.5) check_interrupt_on_main_thread();
  };
  bool has_warned = false;
  double pause = 0.05;
  for (int tries = 1;; ++tries, pause = std::min(2 * pause, 5.0)) {
    const Keys keys = settings_.keys();
    Reply reply = exchange(settings_, keys, name_, request, stall, poll);
    if (is_success(request, reply) ||
        (std::ranges::count(expected, reply.status) > 0 && Fault(reply).code != "NoSuchBucket")) {
      given_up = {};
      return reply;
    }
    const std::string failure = fmt::format("could not {} {}: {}", action, subject_of(request),
                                            cause_of(reply, settings_, keys));
    if (reply.status == kForbidden) throw Denied(failure);
    if (!is_worth_repeating(reply)) throw Error(failure);
    const double waited = seconds_now() - start;
    if (is_down || waited >= settings_.patience_seconds) {
      given_up = {store, seconds_now() + 0.1};
      fail("{}. It was tried {} time{} in {:.0f} s (CLEAVE_STORE_SECONDS)", failure, tries,
           tries == 1 ? "" : "s", waited);
    }
    if (waited > kHasteSeconds && !std::exchange(has_warned, true)) {
      log_line(LogLevel::kWarning, fmt::format("process {} {}; trying again for up to {:g} s",
                                               ::getpid(), failure, settings_.patience_seconds));
    }
    // At random, so that a job's processes do not all come back at once.
    std::random_device random;
    const double delay = std::uniform_real_distribution(pause / 2, pause)(random);
    const double again = start + std::min(waited + delay, settings_.patience_seconds);
    for (; seconds_now() < again; poll())
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

std::optional<Range> Bucket::get(const std::string& key, int64_t offset, int64_t count,
                                 const std::string& etag) const {
  Request request{.key = key};
  request.headers["range"] = fmt::format("bytes={}-{}", offset, offset + count - 1);
  if (!etag.empty()) request.headers["if-match"] = etag;
  Reply reply = send(request, "read", {kNotFound, kConditionFailed, kOutOfRange});
  if (reply.status == kOutOfRange && offset == 0) {  // an empty object has no first byte
    request.headers.erase("range");
    reply = send(request, "read", {kNotFound, kConditionFailed});
  }
  if (reply.status != kOk && reply.status != kPartial) return std::nullopt;
  Range range{.object_bytes = std::ssize(reply.body), .etag = reply.header("etag")};
  if (!etag.empty() && range.etag != etag) return std::nullopt;
  const std::string span = reply.header("content-range");  // "bytes 0-9/100"
  const bool is_in_place =
      reply.status == kOk
          ? offset == 0
          : span.starts_with(fmt::format("bytes {}-", offset)) &&
                absl::SimpleAtoi(span.substr(span.find('/') + 1), &range.object_bytes);
  const int64_t due = std::min(count, range.object_bytes - offset);
  if (!is_in_place || due < 0 || std::ssize(reply.body) < due)
    fail("could not read {}: the store sent other bytes than were asked for", path_of(key));
  range.bytes = std::move(reply.body);
  range.bytes.resize(due);
  return range;
}

void Bucket::put(const std::string& key, std::string_view bytes) const {
  send({.method = "PUT", .key = key, .body = bytes}, "write");
}

bool Bucket::put_if(const std::string& key, std::string_view bytes, const std::string& etag) const {
  Request request{.method = "PUT", .key = key, .body = bytes};
  request.headers[etag.empty() ? "if-none-match" : "if-match"] = etag.empty() ? "*" : etag;
  if (is_success(request, send(request, "write", {kNotFound, kConditionFailed}))) return true;
  // If a reply was lost, it is the first try that has made the repeat fail.
  const std::optional<Range> now = get(key, 0, std::ssize(bytes) + 1);
  return now && now->bytes == bytes;
}

void Bucket::remove(const std::string& key) const {
  send({.method = "DELETE", .key = key}, "remove", {kNotFound});
}

Listing Bucket::list(const std::string& prefix) const {
  Request request{.query = {{"delimiter", "/"}, {"list-type", "2"}, {"prefix", prefix}}};
  const std::string path = path_of(prefix);
  Listing listing;
  while (true) {
    const Reply reply = send(request, "list");
    const Result page(reply, "ListBucketResult", path);
    for (const pugi::xml_node& object : page.all("Contents")) {
      listing.objects.push_back({object.child_value("Key"), object.child_value("ETag"),
                                 age_of(object.child_value("LastModified"), reply)});
    }
    for (const pugi::xml_node& folder : page.all("CommonPrefixes"))
      listing.folders.emplace_back(folder.child_value("Prefix"));
    if (!page.turn_page(request.query, {{"continuation-token", "NextContinuationToken"}}, path))
      return listing;
  }
}

bool Bucket::has_any(const std::string& prefix) const {
  const Request request{.query = {{"list-type", "2"}, {"max-keys", "1"}, {"prefix", prefix}}};
  const Result page(send(request, "list"), "ListBucketResult", path_of(prefix));
  return page.text("IsTruncated") == "true" || !page.all("Contents").empty();
}

Upload Bucket::start_upload(const std::string& key) const {
  const Reply reply = send({.method = "POST", .key = key, .query = {{"uploads", ""}}}, "write");
  return {key, Result(reply, "InitiateMultipartUploadResult", path_of(key)).text("UploadId")};
}

std::string Bucket::put_part(const Upload& upload, int64_t number, std::string_view bytes) const {
  const Fields query{{"partNumber", std::to_string(number)}, {"uploadId", upload.id}};
  return send({.method = "PUT", .key = upload.key, .query = query, .body = bytes}, "write")
      .header("etag");
}

void Bucket::finish_upload(const Upload& upload, const std::vector<std::string>& etags,
                           int64_t bytes) const {
  pugi::xml_document document;
  pugi::xml_node parts = document.append_child("CompleteMultipartUpload");
  for (int number = 1; const std::string& etag : etags) {
    pugi::xml_node part = parts.append_child("Part");
    part.append_child("PartNumber").text() = number++;
    part.append_child("ETag").text() = etag.c_str();
  }
  std::ostringstream xml;
  document.save(xml, "", pugi::format_raw);
  const std::string body = xml.str();
  const Request request{"POST", upload.key, {{"uploadId", upload.id}}, {}, body};
  if (send(request, "write", {kNotFound}).status != kNotFound) return;
  // If a reply was lost, it is the first try that has ended the upload.
  const std::optional<Range> written = get(upload.key, 0, 1);
  if (!written || written->object_bytes != bytes)
    fail("could not write {}: the store has dropped its parts", path_of(upload.key));
}

void Bucket::abort_upload(const Upload& upload) const {
  send({"DELETE", upload.key, {{"uploadId", upload.id}}}, "drop the parts of", {kNotFound});
}

std::vector<Upload> Bucket::uploads(const std::string& prefix) const {
  Request request{.query = {{"prefix", prefix}, {"uploads", ""}}};
  const Fields markers{{"key-marker", "NextKeyMarker"}, {"upload-id-marker", "NextUploadIdMarker"}};
  const std::string path = path_of(prefix);
  std::vector<Upload> uploads;
  while (true) {
    const Result page(send(request, "list the uploads of"), "ListMultipartUploadsResult", path);
    for (const pugi::xml_node& upload : page.all("Upload"))
      uploads.push_back({upload.child_value("Key"), upload.child_value("UploadId")});
    if (!page.turn_page(request.query, markers, path)) return uploads;
  }
}

}  // namespace cleave::s3
