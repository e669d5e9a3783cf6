// Reads TLS files and checks them first. gRPC would only fail to bind or to
// connect, without saying which file is wrong.
#ifndef SHARDPLAN_CLIENT_TLS_PEM_FILES_H_
#define SHARDPLAN_CLIENT_TLS_PEM_FILES_H_

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace shardplan::tls {

struct PemFile {
  // The flag or option that names the file. Errors begin with it.
  absl::string_view setting;
  std::optional<std::string> path;
};

// PEM text. What was not asked for is empty.
struct Pems {
  std::string authorities;
  std::string chain;
  std::string key;
};

// Reads those files that have a path. `chain` and `key` go together: the
// chain's first certificate must be the key's, and must not have expired.
absl::StatusOr<Pems> ReadPems(const PemFile& authorities, const PemFile& chain,
                              const PemFile& key);

}  // namespace shardplan::tls

#endif  // SHARDPLAN_CLIENT_TLS_PEM_FILES_H_
