#include "rpc/transport/certificate.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/sha.h>
#include <openssl/ssl.h>

#include <memory>

#include "framework/base/error.h"
#include "framework/base/owned.h"

namespace cleave {
namespace {

using Bio = Owned<BIO, BIO_free>;
using Key = Owned<EVP_PKEY, EVP_PKEY_free>;
using Certificate = Owned<X509, X509_free>;

void require(bool succeeded, std::string_view failure) {
  if (succeeded) return;
  const char* reason = ERR_reason_error_string(ERR_peek_last_error());
  ERR_clear_error();
  fail("{}: {}", failure, reason == nullptr ? "OpenSSL gives no reason" : reason);
}

Bio reader_of(std::string_view text) {
  return Bio(BIO_new_mem_buf(text.data(), static_cast<int>(text.size())));
}

// OpenSSL would otherwise ask for one at the terminal.
int no_passphrase(char* /*buffer*/, int /*size*/, int /*writing*/, void* /*data*/) { return -1; }

Certificate read_certificate(std::string_view text, const char* what) {
  Certificate read(PEM_read_bio_X509_AUX(reader_of(text).get(), nullptr, no_passphrase, nullptr));
  require(read != nullptr, fmt::format("{} is not valid", what));
  return read;
}

std::string text_of(const Bio& written) {
  char* text = nullptr;
  const auto size = static_cast<size_t>(BIO_get_mem_data(written.get(), &text));
  return {text, size};
}

}  // namespace

Identity draw_identity() {
  constexpr const char* kFailure = "cannot make a key for TLS";
  const Key key(EVP_PKEY_Q_keygen(nullptr, nullptr, "EC", "P-256"));
  const Certificate made(X509_new());
  require(key && made, kFailure);
  X509* certificate = made.get();
  X509_NAME* name = X509_get_subject_name(certificate);
  const auto* cleave = reinterpret_cast<const unsigned char*>(kNameInDrawnCertificates);
  const Bio certificate_text(BIO_new(BIO_s_mem()));
  const Bio key_text(BIO_new(BIO_s_mem()));
  require(X509_set_version(certificate, X509_VERSION_3) == 1 &&
              ASN1_INTEGER_set(X509_get_serialNumber(certificate), 1) == 1 &&
              ASN1_TIME_set_string(X509_getm_notBefore(certificate), "700101000000Z") == 1 &&
              ASN1_TIME_set_string(X509_getm_notAfter(certificate), "99991231235959Z") == 1 &&
              X509_NAME_add_entry_by_txt(name, "CN", MBSTRING_ASC, cleave, -1, -1, 0) == 1 &&
              X509_set_issuer_name(certificate, name) == 1 &&
              X509_set_pubkey(certificate, key.get()) == 1 &&
              X509_sign(certificate, key.get(), EVP_sha256()) > 0 &&
              PEM_write_bio_X509(certificate_text.get(), certificate) == 1 &&
              PEM_write_bio_PrivateKey(key_text.get(), key.get(), nullptr, nullptr, 0, nullptr,
                                       nullptr) == 1,
          kFailure);
  return {text_of(certificate_text), text_of(key_text)};
}

void check_identity(const Identity& identity) {
  const Certificate certificate = read_certificate(identity.certificate, "the TLS certificate");
  const Key key(
      PEM_read_bio_PrivateKey(reader_of(identity.key).get(), nullptr, no_passphrase, nullptr));
  const Owned<SSL_CTX, SSL_CTX_free> context(SSL_CTX_new(TLS_method()));
  require(key && context && SSL_CTX_use_certificate(context.get(), certificate.get()) == 1 &&
              X509_check_private_key(certificate.get(), key.get()) == 1,
          "the TLS certificate or key is not valid");
}

std::string fingerprint_of(std::string_view certificates, const char* what) {
  std::string digest(SHA256_DIGEST_LENGTH, '\0');
  require(X509_digest(read_certificate(certificates, what).get(), EVP_sha256(),
                      reinterpret_cast<unsigned char*>(digest.data()), nullptr) == 1,
          "cannot hash a certificate");
  return digest;
}

}  // namespace cleave
