#ifndef SHARDPLAN_SERVER_CODEC_SHA256_H_
#define SHARDPLAN_SERVER_CODEC_SHA256_H_

#include <openssl/evp.h>
#include <openssl/sha.h>

#include <cstdlib>
#include <memory>
#include <string>

#include "absl/strings/string_view.h"

namespace shardplan::server {

// The digest of pieces put end to end.
class Sha256Stream {
 public:
  Sha256Stream() { EVP_DigestInit(context_.get(), EVP_sha256()); }

  void Add(absl::string_view piece) {
    EVP_DigestUpdate(context_.get(), piece.data(), piece.size());
  }

  std::string Finish() {
    std::string digest(SHA256_DIGEST_LENGTH, '\0');
    auto* const out = reinterpret_cast<unsigned char*>(digest.data());
    // Were a failure ignored, all requests would have one digest and one plan.
    if (EVP_DigestFinal(context_.get(), out, nullptr) != 1) std::abort();
    return digest;
  }

 private:
  std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context_ = {
      EVP_MD_CTX_new(), EVP_MD_CTX_free};
};

inline std::string Sha256(absl::string_view bytes) {
  Sha256Stream stream;
  stream.Add(bytes);
  return stream.Finish();
}

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_CODEC_SHA256_H_
