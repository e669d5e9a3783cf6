// What the server's flags ask for.
#ifndef SHARDPLAN_SERVER_OPTIONS_OPTIONS_H_
#define SHARDPLAN_SERVER_OPTIONS_OPTIONS_H_

#include <optional>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/tls/pem_files.h"
#include "server/capacity/capacity.h"
#include "server/options/address.h"

namespace shardplan::server {

struct Options {
  // The parent process, if the server is for it alone. There are then no ports.
  std::optional<int> private_to;
  Address listen;
  Address metrics_listen;
  std::optional<Address> health_listen;
  // Unset for plaintext. With authorities, clients need a certificate.
  std::optional<tls::Pems> tls;

  Capacity::Options capacity;

  absl::Duration max_connection_age;
  absl::Duration drain_delay;
  absl::Duration drain_timeout;
  absl::Duration slow_call_threshold;
};

// Checks the parsed flags, and reads the files that they name.
absl::StatusOr<Options> OptionsFromFlags();

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_OPTIONS_OPTIONS_H_
