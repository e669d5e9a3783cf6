// The flags that say which server to call, and how.
#ifndef SHARDPLAN_CLIENT_CLI_CONNECT_H_
#define SHARDPLAN_CLIENT_CLI_CONNECT_H_

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "shardplan/client.h"

namespace shardplan::cli {

inline constexpr absl::string_view kConnectionFlags[] = {
    "server",  "timeout",        "tls", "tls_ca", "tls_cert",
    "tls_key", "tls_server_name"};

// What to do if no flag names a server, and none is on the default port.
enum class Fallback { kPrivateServer, kNone };

// Runs `work` with the client that the flags describe. If no server answers,
// the error says which was called.
absl::Status WithClient(absl::FunctionRef<absl::Status(const Client&)> work,
                        Fallback fallback = Fallback::kPrivateServer);

}  // namespace shardplan::cli

#endif  // SHARDPLAN_CLIENT_CLI_CONNECT_H_
