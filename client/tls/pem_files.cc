#include "client/tls/pem_files.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"

namespace shardplan::tls {
namespace {

template <typename T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

// Twenty times a system's whole bundle of authorities.
constexpr size_t kMaxFileBytes = 4 << 20;

template <typename... Pieces>
absl::Status Refuse(const PemFile& file, const Pieces&... cause) {
  ERR_clear_error();
  return absl::InvalidArgumentError(
      absl::StrCat(file.setting, ": '", absl::Utf8SafeCHexEscape(*file.path),
                   "' ", cause...));
}

absl::string_view OpenSslReason() {
  return absl::NullSafeStringView(
      ERR_reason_error_string(ERR_peek_last_error()));
}

Owned<BIO> Reader(const std::string& text) {
  return {BIO_new_mem_buf(text.data(), static_cast<int>(text.size())),
          BIO_free_all};
}

// Notes that a passphrase was wanted. OpenSSL's default asks on the terminal.
int DeclinePassphrase(char* /*buffer*/, int /*size*/, int /*writing*/,
                      void* wanted) {
  if (wanted != nullptr) *static_cast<bool*>(wanted) = true;
  return -1;
}

absl::Status ReadText(const PemFile& file, std::string& text) {
  if (file.path->empty()) return Refuse(file, "is not a file's name");
  const Owned<FILE> stream(std::fopen(file.path->c_str(), "rb"),
                           [](FILE* open) { std::fclose(open); });
  std::string bytes(kMaxFileBytes + 1, '\0');
  if (stream != nullptr) {
    bytes.resize(std::fread(bytes.data(), 1, bytes.size(), stream.get()));
  }
  if (stream == nullptr || std::ferror(stream.get()) != 0) {
    return Refuse(file, "cannot be read: ", std::strerror(errno));
  }
  if (bytes.empty()) return Refuse(file, "is empty");
  if (bytes.size() > kMaxFileBytes) {
    return Refuse(file, "is longer than ", kMaxFileBytes, " bytes");
  }
  if (bytes.find('\0') != std::string::npos) {
    return Refuse(file, "is binary (DER or UTF-16?), but must be PEM text");
  }
  // Where files were joined, a byte order mark would hide a certificate.
  text = absl::StrReplaceAll(bytes, {{"\xEF\xBB\xBF", ""}});
  return absl::OkStatus();
}

// Checks every certificate, and returns the first.
absl::StatusOr<Owned<X509>> ReadCertificates(const PemFile& file,
                                             std::string& text) {
  if (absl::Status read = ReadText(file, text); !read.ok()) return read;
  const Owned<BIO> reader = Reader(text);
  const auto next = [&reader] {
    return Owned<X509>(
        PEM_read_bio_X509(reader.get(), nullptr, DeclinePassphrase, nullptr),
        X509_free);
  };
  Owned<X509> first = next();
  while (first != nullptr && next() != nullptr) {
  }
  if (ERR_GET_REASON(ERR_peek_last_error()) != PEM_R_NO_START_LINE) {
    return Refuse(file, "holds a malformed certificate: ", OpenSslReason());
  }
  if (first == nullptr) return Refuse(file, "holds no PEM certificate");
  ERR_clear_error();
  return first;
}

absl::StatusOr<Owned<EVP_PKEY>> ReadKey(const PemFile& file,
                                        std::string& text) {
  if (absl::Status read = ReadText(file, text); !read.ok()) return read;
  bool encrypted = false;
  Owned<EVP_PKEY> key(PEM_read_bio_PrivateKey(Reader(text).get(), nullptr,
                                              DeclinePassphrase, &encrypted),
                      EVP_PKEY_free);
  if (encrypted) {
    return Refuse(file, "is encrypted, but the key must have no passphrase");
  }
  if (key == nullptr) {
    return Refuse(file, "holds no well-formed PEM private key");
  }
  return key;
}

absl::Status ReadIdentity(const PemFile& chain, const PemFile& key,
                          Pems& pems) {
  const auto certificate = ReadCertificates(chain, pems.chain);
  if (!certificate.ok()) return certificate.status();
  const auto private_key = ReadKey(key, pems.key);
  if (!private_key.ok()) return private_key.status();

  if (X509_check_private_key(certificate->get(), private_key->get()) != 1) {
    return Refuse(key, "does not match the first certificate in ",
                  chain.setting);
  }
  if (X509_cmp_current_time(X509_get0_notAfter(certificate->get())) < 0) {
    return Refuse(chain, "holds a certificate that has expired");
  }
  // Applies the system's policy, such as its least key size.
  const Owned<SSL_CTX> context(SSL_CTX_new(TLS_method()), SSL_CTX_free);
  if (SSL_CTX_use_certificate(context.get(), certificate->get()) != 1) {
    return Refuse(chain, "is not fit for TLS: ", OpenSslReason());
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Pems> ReadPems(const PemFile& authorities, const PemFile& chain,
                              const PemFile& key) {
  if (chain.path.has_value() != key.path.has_value()) {
    return chain.path.has_value()
               ? Refuse(chain, "needs ", key.setting, " too")
               : Refuse(key, "needs ", chain.setting, " too");
  }
  Pems pems;
  absl::Status status;
  if (chain.path.has_value()) status = ReadIdentity(chain, key, pems);
  if (authorities.path.has_value()) {
    status.Update(ReadCertificates(authorities, pems.authorities).status());
  }
  if (!status.ok()) return status;
  return pems;
}

}  // namespace shardplan::tls
