#include "client/cli/connect.h"

#include <grpc/support/log.h>

#include <iostream>
#include <memory>
#include <optional>
#include <string>

#include "absl/flags/flag.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/time/time.h"
#include "client/cli/private_server.h"
#include "client/cli/terminal.h"
#include "client/tls/text_flag.h"
#include "core/base/status_macros.h"

using shardplan::tls::TextFlag;

ABSL_FLAG(TextFlag, server, {},
          "the server's HOST:PORT (default 127.0.0.1:50051, or else a private "
          "server)");
ABSL_FLAG(std::optional<absl::Duration>, timeout, std::nullopt,
          "how long each call may take (default 30s, and 10m for a plan)");
ABSL_FLAG(bool, tls, false, "use TLS; each flag below implies this");
ABSL_FLAG(TextFlag, tls_ca, {},
          "a PEM file of authorities to trust, in place of the system's");
ABSL_FLAG(TextFlag, tls_cert, {}, "a PEM file with this client's certificate");
ABSL_FLAG(TextFlag, tls_key, {}, "a PEM file with that certificate's key");
ABSL_FLAG(TextFlag, tls_server_name, {},
          "the name in the server's certificate, if it is not HOST");

namespace shardplan::cli {
namespace {

constexpr uint16_t kDefaultPort = 50051;

// Someone is waiting at a terminal.
constexpr absl::Duration kConnectTimeout = absl::Seconds(2);
constexpr absl::Duration kReconnectTimeout = absl::Seconds(10);

// gRPC logs an error at each failed handshake, which the call's status repeats.
// Its other lines come only if GRPC_VERBOSITY asks for them.
void LogAllButErrors(gpr_log_func_args* entry) {
  if (entry->severity != GPR_LOG_SEVERITY_ERROR) {
    std::cerr << absl::StrCat(entry->message, "\n");
  }
}

std::optional<TlsOptions> TlsFromFlags() {
  TlsOptions tls = {.ca_file = absl::GetFlag(FLAGS_tls_ca).text,
                    .cert_file = absl::GetFlag(FLAGS_tls_cert).text,
                    .key_file = absl::GetFlag(FLAGS_tls_key).text,
                    .server_name = absl::GetFlag(FLAGS_tls_server_name).text};
  if (absl::GetFlag(FLAGS_tls) || tls.ca_file || tls.cert_file ||
      tls.key_file || tls.server_name) {
    return tls;
  }
  return std::nullopt;
}

absl::StatusOr<Client> ClientFromFlags(const std::string& server) {
  if (server.empty()) {
    return absl::InvalidArgumentError("--server needs HOST:PORT");
  }
  const std::optional<absl::Duration> timeout = absl::GetFlag(FLAGS_timeout);
  if (timeout.has_value() && *timeout <= absl::ZeroDuration()) {
    return absl::InvalidArgumentError("--timeout must be positive");
  }
  Client client(server, {.timeout = timeout,
                         .connect_timeout = kConnectTimeout,
                         .tls = TlsFromFlags(),
                         .reconnect_timeout = kReconnectTimeout});
  if (client.status().ok()) return client;
  return absl::InvalidArgumentError(absl::StrReplaceAll(
      client.status().message(), {{"target: got", "--server: got"},
                                  {"tls.ca_file", "--tls_ca"},
                                  {"tls.cert_file", "--tls_cert"},
                                  {"tls.key_file", "--tls_key"},
                                  {"tls.server_name", "--tls_server_name"}}));
}

absl::Status CallServer(const std::string& target, absl::string_view name,
                        absl::FunctionRef<absl::Status(const Client&)> work) {
  ASSIGN_OR_RETURN(const Client client, ClientFromFlags(target));
  absl::Status status = work(client);
  if (!absl::IsUnavailable(status) && !absl::IsDeadlineExceeded(status)) {
    return status;
  }
  return At(absl::StrCat("no answer from ", name), status);
}

}  // namespace

absl::Status WithClient(absl::FunctionRef<absl::Status(const Client&)> work,
                        Fallback fallback) {
  gpr_set_log_function(LogAllButErrors);
  const std::optional<std::string> given = absl::GetFlag(FLAGS_server).text;
  const std::string target =
      given.value_or(absl::StrCat("127.0.0.1:", kDefaultPort));
  const std::string name = absl::StrCat("--server=", target);
  if (fallback == Fallback::kNone || given.has_value() ||
      TlsFromFlags().has_value() || IsListening(kDefaultPort)) {
    return CallServer(target, name, work);
  }

  const auto server = PrivateServer::Start();
  if (absl::IsNotFound(server.status())) {
    // One may yet come up on the default port.
    return CallServer(
        target, absl::StrCat(name, ", and no shardplan-server to start"), work);
  }
  if (!server.ok()) return At("cannot start a private server", server.status());
  std::cerr << "shardplan: no server is on " << target
            << ", so this command uses a private one\n";
  absl::Status status =
      CallServer((*server)->target(), "the private server", work);
  if (absl::IsUnavailable(status)) RETURN_IF_ERROR((*server)->CheckRunning());
  return status;
}

}  // namespace shardplan::cli
